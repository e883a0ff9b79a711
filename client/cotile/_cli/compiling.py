"""`cotile compile`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from cotile._cli.common import (
    Address,
    Bounds,
    Device,
    Options,
    compile_options,
    complain,
    on_demand,
    pairs,
    show,
    table,
)
from cotile._cli.kernels import compile_kernels
from cotile._discovery import options
from cotile_proto.errors import InvalidArgument
from cotile_proto.text import format_size, listed


def _dimension_sets(dims: dict[str, str]) -> list[dict[str, str]]:
    """Expands --dim into shapes: {"n": "1,8", "m": "4"} gives n=1 with m=4, and n=8 with m=4."""
    sizes = {name: text.split(",") for name, text in dims.items()}
    count = max(map(len, sizes.values()), default=1)
    if any(len(several) not in (1, count) for several in sizes.values()):
        raise InvalidArgument("--dim: every dimension with several sizes must have the same number of them")
    return [{name: several[index % len(several)] for name, several in sizes.items()} for index in range(count)]


def _targets(specs: list[str], device: str | None) -> list[str]:
    """Completes a target that is only keys with the device's name: --device ort:qnn --target htp_arch=73."""
    default = device or options.resolve({"tile": 0}).device
    bare = [spec for spec in specs if "=" in spec.partition(",")[0]]
    if bare and not default:
        raise InvalidArgument(f"--target {bare[0]} names no device; add --device, or write NAME,{bare[0]}")
    if device and specs and not bare and not any(device.removeprefix("ort:") in spec for spec in specs):
        complain(f"warning: --device {device} is not used, because each --target names its own")
    return [f"{default},{spec}" if spec in bare else spec for spec in specs] or [default]


def compile(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL", help="Several share their weights. Or one .cl file.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The folder for the result, or a .spv file.")
    ] = None,
    device: Device = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SPEC", help="NAME[,KEY=VALUE]..., as `cotile devices` lists them. Several make a package."
        ),
    ] = None,
    mode: Annotated[str | None, typer.Option(metavar="aot|jit", help="How the context is made.")] = None,
    embed: Annotated[bool, typer.Option("--embed", help="Keep the context inside the ONNX file.")] = False,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SIZE[,SIZE]", help="Fix a named dimension. Several sizes share their weights."),
    ] = None,
    bound: Bounds = None,
    option: Options = None,
    address: Address = None,
    build_options: Annotated[str, typer.Option(metavar="TEXT", help="For OpenCL C: such as '-DTILE=16'.")] = "",
) -> None:
    """Compile a model for shipping, to DIR/model.onnx and its side files, or to a package. Or OpenCL C, to SPIR-V."""
    if any(model.suffix == ".cl" for model in models):
        if len(models) > 1 or any([device, target, mode, embed, dim, bound, option]):
            raise InvalidArgument(
                "OpenCL C is compiled one file at a time, for any device: it takes --output and --build-options"
            )
        compile_kernels(models[0], output, build_options, address)
        return
    if build_options:
        raise InvalidArgument("--build-options is for OpenCL C; a model takes --option")
    if not output:
        raise typer.BadParameter("a model needs a folder for the result", param_hint="--output")
    options = compile_options(option, bound)
    flags = {name: value for name, value in (("mode", mode), ("embed", embed)) if value}
    if twice := flags.keys() & options.keys():
        raise InvalidArgument(f"{listed(twice)} is given both as a flag and with --option; give it once")
    options |= flags
    sizes, targets = _dimension_sets(pairs("--dim", dim)), _targets(target or [], device)
    # On a terminal the SDK shows a progress bar.
    progress = None if sys.stderr.isatty() else lambda stage: complain(f"{stage}...")
    with on_demand(address) as client:
        result = client.compile(models, output, targets, dims=sizes, progress=progress, **options)  # type: ignore[arg-type]
    show(f"{result.kind.replace('_', ' ')} for {'; '.join(result.targets)}" + " (from the cache)" * result.cached)
    show("", table(("FILE", "SIZE>"), [(path, format_size(path.stat().st_size)) for path in result.files]))
    if result.placement:
        rows = [(provider, len(nodes), ", ".join(nodes)[:100]) for provider, nodes in result.placement.items()]
        show("", table(("PROVIDER", "NODES>", "WHICH"), rows))
    for warning in result.warnings:
        complain(f"warning: {warning}")
