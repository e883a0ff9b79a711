"""`cotile run`, `cotile load`, `cotile rollback` and `cotile unload`."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import cotile
from cotile._cli import arrays
from cotile._cli.common import Address, Bounds, Device, Dims, Options, compile_options, pairs, running, show, table
from cotile._ort.opening import name_in
from cotile_proto.errors import InvalidArgument

_INPUTS = "FILE.npz, NAME=FILE.npy, or .npy files in the order of the model's inputs."
_Name = Annotated[str, typer.Argument(help="A name from `cotile status`.")]


def run(
    model: Annotated[str, typer.Argument(help="A model's file, a compiled folder, or a model's name.")],
    inputs: Annotated[list[str] | None, typer.Argument(help=_INPUTS)] = None,
    more: Annotated[
        list[str] | None, typer.Option("--input", "-i", metavar="[NAME=]FILE", help="The same, as an option.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .npz or .npy file to write.")
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Compute only this output.")] = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="How long the run may take.")] = None,
    option: Options = None,
    device: Device = None,
    address: Address = None,
) -> None:
    """Run a model once, and show its outputs or write them to a file."""
    if output and output.suffix.lower() not in (".npy", ".npz"):
        raise InvalidArgument(f"--output is a .npy or .npz file, not {str(output)!r}")
    with cotile.connect(address, device) as client:
        name = name_in(model)
        is_file = not name and (os.path.exists(model) or "/" in model or model.lower().endswith((".onnx", ".ort")))
        if option and not is_file:
            raise InvalidArgument("--option is for a model's file; a named model has its options already")
        loaded = client.load(model, **compile_options(option, None)) if is_file else client.model(name or model)
        results = loaded.run(arrays.read_inputs([*(inputs or ()), *(more or ())], loaded.inputs), only, timeout)
    if output:
        arrays.write_outputs(output, results)
    rows = [
        (name, value.dtype, list(value.shape), np.array2string(value.ravel(), threshold=6, precision=5))
        if isinstance(value, np.ndarray)
        else (name, type(value).__name__, None, repr(value)[:80])
        for name, value in results.items()
    ]
    show(table(("OUTPUT", "TYPE", "SHAPE", "VALUES"), rows))


def load(
    model: Annotated[Path, typer.Argument(help="A model's file, or a compiled folder.")],
    name: Annotated[str | None, typer.Option(help="Keep it loaded under this name, also after a restart.")] = None,
    batching: Annotated[bool, typer.Option("--batching", help="Batch its clients' requests.")] = False,
    bucket: Annotated[list[str] | None, typer.Option(metavar="NAME=1,4,16", help="Pad a dimension to these.")] = None,
    pad: Annotated[list[str] | None, typer.Option(metavar="INPUT=VALUE", help="Pad an input with this.")] = None,
    bound: Bounds = None,
    dim: Dims = None,
    option: Options = None,
    device: Device = None,
    address: Address = None,
) -> None:
    """Load a model. Without --name this warms the cache, and the model is unloaded when it has been idle."""
    options = compile_options(option, bound)
    options |= {"dims": pairs("--dim", dim), "buckets": pairs("--bucket", bucket), "pad_values": pairs("--pad", pad)}
    with cotile.connect(address, device) as client:
        loaded = client.load(model, name, batching, **options)
    ports = [("input", loaded.inputs), ("output", loaded.outputs)]
    rows = [(kind, port.name, port.type, port.shape) for kind, group in ports for port in group]
    show(f"{name or model.name} is loaded on {loaded.device}", table(("", "NAME", "TYPE", "SHAPE"), rows))


def rollback(name: _Name, address: Address = None) -> None:
    """Bring back the model that a name had before. A second rollback undoes the first."""
    with running(address) as client:
        model = client.rollback(name)
    show(f"{name} is {model['label'] or 'the previous model'} ({model['digest'][:12]}) again, on {model['device']}")


def unload(name: _Name, address: Address = None) -> None:
    """Remove a model's name. Clients that hold the model keep it."""
    with running(address) as client:
        client.unload(name)
    show(f"{name} is unloaded")
