"""The flags of the `cotiled` command."""

import argparse
from functools import partial

from cotile_proto import __version__
from cotiled.config import load

_METAVARS = {"size": "SIZE", "bytes": "SIZE", "seconds": "TIME", "period": "TIME", "count": "N", "percent": "N"}
_METAVARS |= {"accounts": "USER,@GROUP", "paths": "NAME=PATH,...", "models": "NAME=PATH,...", "address": "HOST:PORT"}


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cotiled",
        description="Owns the accelerator tiles of this host, and serves them to cotile's clients.",
        epilog="Each flag is also a COTILE_* variable and a key of the configuration file.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"cotiled {__version__}")
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. SIGHUP reads it again.")
    parser.add_argument("--check", action="store_true", help="Check the settings, print them as TOML, and exit.")
    for name, field in load.FIELDS.items():
        kind = field.metadata["kind"]
        add = partial(parser.add_argument, load.flag(name), help=field.metadata["help"])
        if kind == "bool":
            add(nargs="?", const="1", metavar="on|off")
        elif kind in ("accounts", "paths", "models"):
            add(action="extend", type=lambda items: filter(str.strip, items.split(",")), metavar=_METAVARS[kind])
        else:
            add(metavar="|".join(kind) if isinstance(kind, tuple) else _METAVARS.get(kind, kind.upper()))
    return parser
