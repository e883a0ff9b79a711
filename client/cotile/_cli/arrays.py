"""Arrays in .npy and .npz files. Nothing is ever unpickled."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cotile import NodeArg
from cotile._cli.common import replacing
from cotile_proto.errors import InvalidArgument, NotFound
from cotile_proto.tensors import dtypes
from cotile_proto.text import listed


def _load(path: str) -> Any:
    try:
        loaded = np.load(path, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except FileNotFoundError:
        raise NotFound(f"there is no file {path!r}") from None
    except Exception as error:  # NumPy passes on whatever its zip, zlib and header parsers raise.
        reason = "it is no such file, or holds Python objects" if "pickle" in str(error) else error
        raise InvalidArgument(f"{path!r} cannot be read as .npy or .npz: {reason}") from None


def read_inputs(items: Sequence[str], ports: Sequence[NodeArg]) -> dict[str, Any]:
    """Each item is FILE.npz, NAME=FILE.npy, or a FILE.npy for the next input that has no value."""
    inputs: dict[str, Any] = {}
    unnamed = []
    for item in items:
        name, _, path = ("", "", item) if os.path.exists(item) or "=" not in item else item.partition("=")
        loaded = _load(path)
        if isinstance(loaded, dict) and name:
            raise InvalidArgument(f"{path!r} names its own arrays; give it without {name}=")
        if not (name or isinstance(loaded, dict)):
            unnamed.append(loaded)
            continue
        named = {name: loaded} if name else loaded
        if twice := named.keys() & inputs.keys():
            raise InvalidArgument(f"the input {listed(twice)} is given twice")
        inputs |= named
    open_names = [port.name for port in ports if port.name not in inputs]
    if len(unnamed) > len(open_names):
        raise InvalidArgument(f"there are more files than inputs; the model takes {listed(p.name for p in ports)}")
    inputs.update(zip(open_names, unnamed, strict=False))
    for port in ports:  # NumPy saves the types that it lacks as plain bytes.
        kind, array = dtypes.of_tensor_type(port.type), inputs.get(port.name)
        if kind and kind.exotic and array is not None and array.dtype.kind == "V" and array.itemsize == kind.itemsize:
            inputs[port.name] = array.view(dtypes.to_numpy(kind.number))
    return inputs


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    arrays = {}
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise InvalidArgument(f"output {name!r} is no tensor, and cannot be saved; choose others with --only")
        exotic = dtypes.from_numpy(value.dtype).exotic
        arrays[name] = (
            value.astype(str) if value.dtype == object else value.view(f"V{value.itemsize}") if exotic else value
        )
    single = path.suffix.lower() == ".npy"
    if single and len(arrays) != 1:
        raise InvalidArgument(f"a .npy file holds one array; write {listed(arrays)} to .npz, or choose with --only")
    with replacing(path) as draft, draft.open("wb") as file:
        if single:
            np.save(file, next(iter(arrays.values())))
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez takes some names for its own keywords.
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
