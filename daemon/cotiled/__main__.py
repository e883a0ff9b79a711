"""Starts the daemon, or says what to install: the base install has this command but not its libraries."""

import sys
from importlib.util import find_spec

from cotile_proto.paths import DAEMON_MODULES, install_hint


def main() -> None:
    if not all(map(find_spec, DAEMON_MODULES)):
        sys.exit(f"cotiled: the daemon's libraries are not installed; run: {install_hint('daemon')}")
    from cotiled.config import command

    command.main()


if __name__ == "__main__":
    main()
