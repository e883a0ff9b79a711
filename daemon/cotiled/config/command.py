"""The flags of the `cotiled` command."""

import argparse
import re
import sys
from functools import partial
from typing import NoReturn

from cotile_proto import __version__, terminal
from cotile_proto.text import printable
from cotiled.config import load

_METAVARS = {"size": "SIZE", "bytes": "SIZE", "seconds": "TIME", "period": "TIME", "count": "N", "percent": "N"}
_METAVARS |= {"accounts": "USER,@GROUP", "paths": "NAME=PATH,...", "models": "NAME=PATH,...", "address": "HOST:PORT"}


class _Formatter(argparse.HelpFormatter):
    """Breaks lines only at spaces, where argparse's own breaks names at their hyphens."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        return terminal.wrap(text, width)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n".join(terminal.wrap(indent + text, width, indent))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Shows the syntax of the flag at fault, in place of that of all."""
        terminal.complain(f"cotiled: {printable(message)}" + (syntax(message) or "; see `cotiled --help`"))
        sys.exit(2)


def syntax(error: str) -> str:
    """A line to add to an error, with the syntax of the flag that it is about. It is empty if there is none."""
    flag = re.match(r"(?:argument )?(--[\w-]+)", error)
    for action in parser()._actions:
        if flag and flag[1] in action.option_strings:
            return f"\nusage: {flag[1]} {action.metavar or ''}".rstrip() + f"  ({action.help})"
    return ""


def parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="cotiled",
        usage="cotiled [OPTIONS]",
        formatter_class=_Formatter,
        description="Owns the accelerator tiles of this host, and serves them to cotile's clients.",
        epilog="Each flag is also a COTILE_* variable and a key of the configuration file.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"cotiled {__version__}")
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. `cotile reload` reads it again.")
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
