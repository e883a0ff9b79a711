"""Copies weights to the starts of pages, since a session reads mapped weights where they lie.

In an ONNX file they lie at any offset. A convolution's vector loads then cross cache lines, and take a third longer.
"""

import os
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx.external_data_helper import ExternalDataInfo

from cotiled.drivers.common.outline import external

PAGE = 4096


def append(file: BinaryIO, source: BinaryIO, offset: int, length: int) -> int:
    """Copies a part of `source` to the next page of an unbuffered file, and returns where it starts."""
    start = file.seek((file.tell() // PAGE + 1) * PAGE)
    while left := start + length - file.tell():
        if not os.sendfile(file.fileno(), source.fileno(), offset + length - left, left):
            raise EOFError(source.name)
    return start


def align(graph: Path, weights: Path) -> None:
    """Writes the file `weights` anew, with only the graph's tensors, and makes the graph refer to their new places."""
    model = onnx.load_model_from_string(graph.read_bytes())
    with weights.open("rb") as source:
        weights.unlink()
        with weights.open("wb", buffering=0) as file:
            for tensor in model.graph.initializer:
                if (place := ExternalDataInfo(tensor)).location == weights.name:
                    assert place.offset is not None and place.length is not None
                    start = append(file, source, place.offset, place.length)
                    tensor.ClearField("external_data")
                    tensor.MergeFrom(external(weights.name, start, place.length))
    graph.write_bytes(model.SerializeToString())
