"""The `cotiled` command. The base install has it but not its libraries, and is told what to install."""

import os
import signal
import sys
from functools import partial
from importlib.util import find_spec

from cotile_proto import terminal
from cotile_proto.errors import Error, InvalidArgument
from cotile_proto.paths import DAEMON_MODULES, install_hint
from cotile_proto.text import printable
from cotiled.config import command, load


@terminal.quiet_if_pipe_closes()
def main() -> None:
    if not all(map(find_spec, DAEMON_MODULES)):
        terminal.complain(f"cotiled: the daemon's libraries are not installed; run: {install_hint('daemon')}")
        sys.exit(1)
    arguments = command.parser().parse_args()
    read_settings = partial(load.read, vars(arguments), dict(os.environ), arguments.config)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # Children are spawned.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        settings = read_settings()
        if arguments.check:
            sys.stdout.buffer.write(load.show(settings).encode(errors="surrogateescape"))
        else:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
            from cotiled import logs
            from cotiled.front.service import serve

            logs.configure(settings, "front")
            sys.excepthook = lambda *failure: logs.log.critical("the daemon failed", exc_info=failure)
            serve(settings, read_settings)
    except Error as error:
        terminal.complain(f"cotiled: {printable(str(error))}{command.syntax(str(error))}")
        sys.exit(os.EX_CONFIG if isinstance(error, InvalidArgument) else 1)


if __name__ == "__main__":
    main()
