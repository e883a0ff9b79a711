"""Gives a saved graph its packed weights, without a second copy of the weights themselves.

onnxruntime packs each weight at a load, and then maps a saved copy instead if it knows one by the same hash. It saves
those only beside the weights, but takes them from any initializer. So one small initializer carries them all.
"""

import math
from pathlib import Path

import onnx

from cotiled.drivers.common.model_file import ModelFile
from cotiled.drivers.common.outline import external
from cotiled.drivers.ort.compiler.alignment import PAGE, append

_CARRIER = "cotile.packed"
#: These operators read their weights where they lie.
_UNPACKED = ("Conv", "FusedConv", "Gather")
#: Each session may pack so many elements for itself, if they are at most this share of the model's.
_FEW, _SHARE = 1 << 21, 1 / 8


def is_worthwhile(model: ModelFile) -> bool:
    read = {name for node in model.contents.nodes if node.op_type not in _UNPACKED for name in node.input}
    sizes = [(name, math.prod(tensor.dims)) for name, tensor in model.contents.constants]
    packed = sum(size for name, size in sizes if name in read)
    return packed > min(_FEW, _SHARE * sum(size for _, size in sizes))


def attach(graph: Path, packed: ModelFile, name: str) -> None:
    """Copies the packed weights of `packed` to the file `name` beside `graph`, and makes that refer to them."""
    carrier = onnx.TensorProto(name=_CARRIER, data_type=onnx.TensorProto.UINT8, dims=[PAGE])
    carrier.MergeFrom(external(name, 0, PAGE))
    found = {
        entry.value
        for tensor in packed.contents.tensors
        for entry in tensor.external_data
        if entry.key.startswith("prepacked")
    }
    if not found:
        return
    [weights] = packed.weights
    with (packed.path.parent / weights).open("rb") as source, graph.with_name(name).open("wb", buffering=0) as file:
        for index, text in enumerate(sorted(found)):
            key, *parts = text.split("|")
            for position, (offset, length, checksum) in enumerate(part.split(";") for part in parts):
                parts[position] = f"{append(file, source, int(offset), int(length))};{length};{checksum}"
            carrier.external_data.add(key=f"prepacked_{index}", value="|".join([key, *parts]))
    model = onnx.load_model_from_string(graph.read_bytes())
    model.graph.initializer.append(carrier)
    model.graph.node.append(onnx.helper.make_node("Shape", [_CARRIER], [f"{_CARRIER}.shape"]))  # Or it is dropped.
    if model.ir_version < 4:
        model.graph.input.append(onnx.helper.make_tensor_value_info(_CARRIER, carrier.data_type, carrier.dims))
    graph.write_bytes(model.SerializeToString())
