"""The commands' help, and their options' errors. Typer's own help cuts descriptions, and breaks names at hyphens."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from cotile._cli.common import complain
from cotile_proto.errors import InvalidArgument
from cotile_proto.terminal import quiet_if_pipe_closes, wrap

#: The help's width at most, and that of its first column.
_WIDEST, _WIDEST_TERM = 100, 26


def _syntax(parameter: Any) -> str:
    """Such as `-o, --output DIR`, or `[INPUTS]...`."""
    if parameter.param_type_name == "argument":
        name: str = (parameter.metavar or parameter.name.upper()).removesuffix("...")
        return (name if parameter.required else f"[{name}]") + ("" if parameter.nargs == 1 else "...")
    flags = sorted([*parameter.opts, *parameter.secondary_opts], key=len)
    value = "" if parameter.is_flag else " " + (parameter.metavar or flags[-1].lstrip("-").upper())
    return ", ".join(flags) + value


def _meaning(parameter: Any) -> str:
    default = parameter.default
    shown = isinstance(default, str | int | float) and not isinstance(default, bool) and default != ""
    return f"{parameter.help or ''}{f' The default is {default}.' if shown else ''}".strip()


def _usage(command: Any, context: Any) -> str:
    arguments = [_syntax(each) for each in command.params if each.param_type_name == "argument"]
    return " ".join([context.command_path, "[OPTIONS]", *arguments, *["COMMAND ..."] * hasattr(command, "commands")])


def _paragraphs(text: str | None) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in (text or "").split("\n\n")]


def _help(command: Any, context: Any) -> Iterator[str]:
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    yield from wrap(f"Usage: {_usage(command, context)}", width, "    ")
    for paragraph in _paragraphs(command.help):
        yield from ("", *wrap(paragraph, width))
    parameters = [each for each in command.get_params(context) if not each.hidden]
    sections = {
        f"{kind.capitalize()}s": [
            (_syntax(each), _meaning(each)) for each in parameters if each.param_type_name == kind
        ]
        for kind in ("argument", "option")
    }
    commands = getattr(command, "commands", {})
    sections["Commands"] = [(name, _paragraphs(each.help)[0]) for name, each in commands.items() if not each.hidden]
    for title, entries in sections.items():
        if entries:
            yield from ("", f"{title}:")
            start = 4 + max((len(term) for term, _ in entries if len(term) <= _WIDEST_TERM), default=0)
            for term, text in entries:
                lines = [" " * start + line for line in wrap(text, width - start)]
                first = [f"  {term}"] if len(term) + 4 > start else [f"  {term}".ljust(start) + lines.pop(0).lstrip()]
                yield from (line.rstrip() for line in first + lines)


def _option_at_fault(command: Any, message: str) -> Any:
    """The option that a message names: by a flag, or at its start by the SDK's word, as `buckets:` for --bucket."""
    flags = {flag: each for each in command.params if each.param_type_name == "option" for flag in each.opts}
    named = re.findall(r"(?<![\w-])--?[a-z][\w-]*", message)
    if word := re.match(r"(\w+)[^ ]*: ", message):
        named += [flag for flag in flags if flag.startswith("--") and word[1].startswith(flag[2:])]
    return next((flags[flag] for flag in named if flag in flags), None)


class _Plain:
    """What the commands and their groups have in common. It comes before Typer's class."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write("\n".join(_help(self, ctx)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with self._explaining(ctx):
            return super().parse_args(ctx, args)  # type: ignore[misc,no-any-return]

    def invoke(self, ctx: Any) -> Any:
        with self._explaining(ctx):
            return super().invoke(ctx)  # type: ignore[misc]

    @contextmanager
    def _explaining(self, context: Any) -> Iterator[None]:
        """Adds the syntax of an option to its error."""
        try:
            with quiet_if_pipe_closes():
                yield
        except InvalidArgument as error:
            # A flag further on in such a message is a remedy, not the cause.
            if (option := _option_at_fault(self, str(error).partition(" ")[0] + " ")) and not option.is_flag:
                error.args = (f"{error}\nusage: {_syntax(option)}  ({_meaning(option)})",)
            raise
        except Exception as error:
            # Typer's errors of usage have no public base class.
            if not hasattr(error, "format_message") or type(error).__name__ == "NoArgsIsHelpError":
                raise
            message = error.format_message()
            option = None if type(error).__name__ == "NoSuchOption" else _option_at_fault(self, message)
            usage = f"{_syntax(option)}  ({_meaning(option)})" if option else _usage(self, context)
            complain(f"{message}\nusage: {usage}\nsee `{context.command_path} --help`")
            sys.exit(2)


class _Command(_Plain, TyperCommand):
    pass


class _Group(_Plain, TyperGroup):
    pass


class App(typer.Typer):
    """A group of commands."""

    def __init__(self, help: str = "") -> None:
        options: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}
        options |= {"help": help} if help else {}  # Otherwise it is the callback's docstring.
        super().__init__(cls=_Group, no_args_is_help=True, **options)

    def command(self, name: str | None = None, **options: Any) -> Callable[[Any], Any]:
        return super().command(name, cls=_Command, **options)
