"""`cotile compile` for OpenCL C."""

import os
import re
from pathlib import Path

from cotile._api.compile import compile_program
from cotile._api.program import build_options
from cotile._cli.common import complain, on_demand, replacing, show
from cotile_proto.errors import InvalidArgument, NotFound
from cotile_proto.text import format_size, listed

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)


def compile_kernels(source: Path, output: Path | None, options: str, address: str | None) -> None:
    """`output` is a .spv file, or a folder for one."""
    name = source.with_suffix(".spv").name
    path = output if output and output.suffix == ".spv" else (output or Path()) / name
    text = _read(source)
    request = build_options(options, _headers(source.parent, text))
    with on_demand(address) as client:
        module, record = compile_program(client._connection, text, request)
    with replacing(path) as draft:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(module)
    kernels = listed(kernel.name for kernel in record.kernels)
    show(f"{path}: {format_size(len(module))} of SPIR-V ({record.built_by['generator']}), with {kernels}")
    for warning in record.warnings:
        complain(warning)


def _read(path: Path) -> str:
    try:
        if not path.is_file():
            raise NotFound(f"there is no file {str(path)!r}")
        return path.read_text("utf-8-sig", errors="replace")
    except PermissionError as error:
        raise InvalidArgument(f"{str(path)!r} cannot be read: {error.strerror}") from None


def _headers(folder: Path, source: str) -> dict[str, str]:
    """The files that a source includes, and those that they include, as far as they are inside its folder."""
    headers: dict[str, str] = {}
    unread = [("", source)]
    while unread:
        includer, text = unread.pop()
        for included in _INCLUDE.findall(text):
            for start in (os.path.dirname(includer), ""):
                name = os.path.normpath(os.path.join(start, included))
                if not name.startswith(("/", "..")) and name not in headers and os.path.isfile(folder / name):
                    headers[name] = _read(folder / name)
                    unread.append((name, headers[name]))
    return headers
