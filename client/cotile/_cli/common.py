"""What the commands share: options, connecting, writing files, and printing text that others chose."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import cotile
from cotile._cli.tables import Table
from cotile_proto import options, terminal
from cotile_proto.errors import InvalidArgument, StorageError
from cotile_proto.text import printable

Address = Annotated[
    str | None, typer.Option(help="unix:PATH or HOST:PORT. By default COTILE_ADDRESS, or the local daemon.")
]
Device = Annotated[str | None, typer.Option(help="A device from `cotile devices`. By default COTILE_DEVICE, or cpu.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Dims = Annotated[list[str] | None, typer.Option(metavar="NAME=SIZE", help="Fix a named dimension.")]
Bounds = Annotated[list[str] | None, typer.Option(metavar="NAME=LOW,HIGH", help="The range of a named dimension.")]
Options = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A compile option such as precision=f16, or one of the provider's."),
]


def complain(text: str) -> None:
    terminal.complain("cotile: " + printable(text, keep="\n\t"), "warning" if text.startswith("warning") else "error")


def running(address: str | None) -> cotile.Client:
    """Connects to a daemon that is running. It starts none, and opens no tile."""
    return cotile.connect(address, "", autostart=False, reconnect=0, lts=False, tile=0)


def on_demand(address: str | None) -> cotile.Client:
    """Connects to the daemon, and starts the user's own if none runs. It opens no tile."""
    return cotile.connect(address, "", lts=False, tile=0)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block ends well."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"{str(path)!r} cannot be written: {error.strerror}") from None


def pairs(flag: str, items: Iterable[str] | None) -> dict[str, str]:
    result: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (key and equals):
            raise InvalidArgument(f"{flag}: {item!r} lacks a name and an equals sign")
        if key in result:
            raise InvalidArgument(f"{flag}: {key!r} is given twice")
        result[key] = value
    return result


def compile_options(given: Iterable[str] | None, bounds: Iterable[str] | None) -> dict[str, Any]:
    """Sorts --option into cotile's own, onnxruntime's session configuration, and the provider's."""
    result: dict[str, Any] = {"session_config": {}, "provider_options": {}, "bounds": pairs("--bound", bounds)}
    for key, value in pairs("--option", given).items():
        if (own := key.replace("-", "_")) in options.COMPILE_OPTIONS and own not in (*result, "dims"):
            result[own] = value
        else:
            session = key.startswith(("session.", "optimization.", "mlas."))
            result["session_config" if session else "provider_options"][key] = value
    return result


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    return Table(columns, rows)


def styled(text: str, **style: Any) -> str:
    """Bold or coloured text, where standard output is a terminal that wants it."""
    wanted = sys.stdout and sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return typer.style(text, **style) if wanted else text


def render(parts: Iterable[str | Table], width: int) -> Iterator[str]:
    for part in parts:
        if isinstance(part, str):
            yield from terminal.wrap(printable(part), width, "  ")
        else:
            headings, *rows = part.lay_out(width)
            yield from (styled(line, bold=True) for line in headings)
            yield from (line for row in rows for line in row)


def show(*parts: str | Table) -> None:
    print("\n".join(render(parts, terminal.width(sys.stdout))))
