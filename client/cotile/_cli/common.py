"""What the commands share: options, connecting, and printing text that others chose."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import cotile
from cotile_proto import options
from cotile_proto.errors import InvalidArgument
from cotile_proto.text import printable

if TYPE_CHECKING:
    from rich.table import Table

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
    print("cotile: " + printable(text, keep="\n\t"), file=sys.stderr)


def running(address: str | None) -> cotile.Client:
    """Connects to a daemon that is running. It starts none, and opens no tile."""
    return cotile.connect(address, "", autostart=False, reconnect=0, lts=False, tile=0)


def pairs(flag: str, items: Iterable[str] | None) -> dict[str, str]:
    result: dict[str, str] = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not (key and equals) or key in result:
            raise InvalidArgument(f"{flag} takes NAME=VALUE, each name once, not {item!r}")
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


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, fold: bool = True) -> "Table":
    """A column whose heading ends in ">" is aligned right. No cell is read as markup.

    A cell that does not fit takes more lines, or without `fold` is cut.
    """
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        right = column.endswith(">")
        result.add_column(column.rstrip(">"), justify="right" if right else "left", no_wrap=right)
    for row in rows:
        texts = [printable("-" if cell in (None, "") else str(cell)) for cell in row]
        result.add_row(*(Text(text, overflow="fold" if fold else "ellipsis", no_wrap=not fold) for text in texts))
    return result


def show(*parts: "str | Table") -> None:
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as capture:
        for part in parts:
            console.print(printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
