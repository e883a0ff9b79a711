"""Writes published weights as an ONNX graph, so that the benchmarks need no PyTorch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

#: By name: the element type, and the shape.
Ports = Mapping[str, tuple[int, Sequence[int | str]]]


class Graph:
    """Values are known by their names, which the methods take and return."""

    def __init__(self, repository: str) -> None:
        self.weights = load_file(hf_hub_download(repository, "model.safetensors"))
        self._graph = onnx.GraphProto(name=repository)

    def constant(self, value: ArrayLike) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def parameters(self, layer: str, *names: str) -> list[str]:
        return [self.constant(self.weights[f"{layer}.{name}"]) for name in names]

    def node(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{op}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def save(self, path: Path, inputs: Ports, outputs: Ports) -> None:
        """The file appears whole or not at all."""
        for values, ports in ((self._graph.input, inputs), (self._graph.output, outputs)):
            values.extend(helper.make_tensor_value_info(name, *port) for name, port in ports.items())
        model = helper.make_model(self._graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.part")
        partial.write_bytes(model.SerializeToString())
        partial.replace(path)
