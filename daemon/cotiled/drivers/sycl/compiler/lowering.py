"""Turns a model's nodes into tinygrad's lazy tensors.

A value is an array if it is known now, and a tensor if only a run can tell it. Nothing turns a tensor into an array.
"""

import functools
import math
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cotile_proto.errors import Error
from cotiled.drivers.memory import Array
from cotiled.drivers.sycl.compiler import operators, reductions
from cotiled.drivers.sycl.compiler.dependencies import check_not_random, describe, refusal
from cotiled.drivers.sycl.compiler.library import Tensor, dtype_of, dtypes, is_tensor, numpy_type
from cotiled.drivers.sycl.compiler.source import Source
from cotiled.drivers.sycl.graph import FAULT, input_block, output_block

Value: TypeAlias = Array | Tensor
#: A node with more known elements than this runs on the device, as one that unpacks weights should.
_MOST_FOLDED = 1 << 16


class Lowering:
    def __init__(self, source: Source, *, dense: bool) -> None:
        """With `dense`, reductions read dense tensors only."""
        self._source, self._dense = source, dense
        self._versions = {each.domain: each.version for each in source.model.opset_import}
        self._tensors: dict[tuple[int, bool], tuple[Array, Tensor]] = {}
        self._faults: list[Tensor] = []
        #: What tinygrad's buffers stand for: a constant, or the block of an input or an output.
        self.buffers: dict[Any, Array | str] = {}
        #: What each guard has found if it fails, and the size of the axis that a value indexes.
        self.guards: list[str] = []
        self.index_limits: dict[str, int] = {}
        #: The relative precision of the coarsest floating-point type.
        self.epsilon = 0.0
        self.nodes: list[str] = []

        inputs = {name: self._buffer(input_block(name), *port) for name, port in source.inputs.items()}
        results = self._graph(source.model.graph, inputs)
        #: By block.
        self.outputs: dict[str, Tensor] = {}
        for value, result in zip(source.model.graph.output, results, strict=True):
            self._output(output_block(value.name), self._tensor(result), source.outputs[value.name])
        if self._faults:
            self._output(FAULT, functools.reduce(Tensor.maximum, self._faults), np.dtype(np.int32))

    def _buffer(self, meaning: Array | str, dtype: np.dtype[Any], shape: Sequence[int]) -> Tensor:
        if not math.prod(shape):
            return Tensor(0, dtype=dtype_of(dtype)).expand(tuple(shape))
        tensor = Tensor.empty(tuple(shape), dtype=dtype_of(dtype))
        self.buffers[tensor.uop.base] = meaning
        return tensor

    def _output(self, block: str, result: Tensor, dtype: np.dtype[Any]) -> None:
        buffer = self._buffer(block, dtype, result.shape)
        self.outputs[block] = buffer.assign(result.cast(buffer.dtype)) if buffer.numel() else buffer

    def _tensor(self, value: Value, *, by_columns: bool = False) -> Tensor:
        if not isinstance(value, np.ndarray):
            return value
        if value.size == 1 and np.isfinite(value).all():  # tinygrad reasons wrongly about any other literal.
            return Tensor(value.item(), dtype=dtype_of(value.dtype)).reshape(value.shape)
        if (key := (id(value), by_columns)) not in self._tensors:
            stored = value.T if by_columns else value
            tensor = self._buffer(stored, stored.dtype, stored.shape)
            self._tensors[key] = value, tensor.T if by_columns else tensor
        return self._tensors[key][1]

    def _graph(self, graph: onnx.GraphProto, outer: MutableMapping[str, Value]) -> list[Value]:
        values = ChainMap[str, Value]({each.name: numpy_helper.to_array(each) for each in graph.initializer}, outer)
        for node in graph.node:
            try:
                results = self._node(node, values)
                values.update((name, results[index]) for index, name in enumerate(node.output) if name)
            except (Error, MemoryError):
                raise
            except Exception as error:  # tinygrad raises what it likes at a form of an operator that it lacks.
                raise refusal(node, f"the compiler lacks this form of it ({str(error)[:200] or repr(error)})") from None
        return [values[value.name] for value in graph.output]

    def _node(self, node: onnx.NodeProto, values: MutableMapping[str, Value]) -> Sequence[Any]:
        check_not_random(node)
        name = node.op_type
        inputs: list[Any] = [values[each] if each else None for each in node.input]
        attributes = {each.name: _attribute(each) for each in node.attribute}
        if name == "Shape":
            return [np.array(values[node.input[0]].shape[attributes.get("start") : attributes.get("end")], np.int64)]
        if name == "Size":
            return [np.array(math.prod(values[node.input[0]].shape), np.int64)]
        if name in ("CastLike", "EyeLike") and is_tensor(inputs[-1]):
            like = inputs[-1]
            inputs[-1] = np.zeros(like.shape if name == "EyeLike" else (), numpy_type(like))
        operator = operators.find(name, node.domain, self._versions.get(node.domain, 1))
        known = {each: value for each, value in zip(node.input, inputs, strict=True) if isinstance(value, np.ndarray)}
        cheap = not operator or sum(value.size for value in known.values()) <= _MOST_FOLDED
        if cheap and name not in ("If", "Dropout") and not any(map(is_tensor, inputs)):
            results = iter(self._source.evaluate(node, known))
            return [next(results) if each else None for each in node.output]
        if not operator:
            raise refusal(node, "the compiler lacks that operator")
        arguments = [self._argument(node, position, value, attributes) for position, value in enumerate(inputs)]
        if name == "If":
            return self._graph(attributes["then_branch" if np.all(arguments[0]) else "else_branch"], values)
        if name == "Split":
            attributes["num_outputs"] = len(node.output)
        self.nodes.append(f"{name} {node.name}".strip())
        if len(inputs) > 1 and is_tensor(inputs[1]):  # onnxruntime meets a bad constant in the samples.
            self._guard(node, arguments, attributes)
        made = operator(*arguments, **attributes)
        made = made if isinstance(made, tuple) else (made,)
        if operators.SAME_TYPE.fullmatch(name):
            made = (made[0].cast(arguments[0].dtype),)
        return [self._result(node, result, arguments) for result in made[: len(node.output)]]

    def _argument(self, node: onnx.NodeProto, position: int, value: Value | None, attributes: dict[str, Any]) -> Any:
        if value is None:
            return None
        if position not in operators.VALUE_INPUTS.get(node.op_type, ()):
            # A product sums along its weights' columns, which are better made dense once than at every run.
            weights = position == 1 and node.op_type in ("MatMul", "Gemm") and not attributes.get("transB")
            return self._tensor(value, by_columns=self._dense and weights and value.ndim == 2)
        if is_tensor(value):
            raise refusal(node, f"its kernels depend on {node.input[position]!r}, which only a run can compute")
        return value.tolist() if value.size or node.op_type not in ("Resize", "Upsample") else None

    def _result(self, node: onnx.NodeProto, result: Tensor | None, arguments: Sequence[Any]) -> Tensor | None:
        if result is None:
            return None
        if result.dtype in dtypes.weaks:
            result = result.cast(dtypes.float if dtypes.is_float(result.dtype) else dtypes.long)
        if (dtype := numpy_type(result)).kind == "f":
            self.epsilon = max(self.epsilon, float(np.finfo(dtype).eps))
        if node.op_type in operators.LOOK_UPS:
            return result.contiguous()
        return self._made_dense(result, arguments)

    def _made_dense(self, result: Tensor, arguments: Sequence[Any]) -> Tensor:
        if not self._dense:
            return result
        return reductions.made_dense(result, filter(is_tensor, arguments))

    def _guard(self, node: onnx.NodeProto, arguments: Sequence[Any], attributes: dict[str, Any]) -> None:
        """Has a run fail where onnxruntime's would. The node's own kernels skip a bad index, and divide by 1 for 0."""
        found = []
        for index, size in operators.indices(node.op_type, arguments, attributes):
            self.index_limits[node.input[1]] = min(size, self.index_limits.get(node.input[1], size))
            found.append(((index < -size) | (index >= size), f"an index outside {-size} to {size - 1}"))
        if node.op_type in ("Div", "Mod") and dtypes.is_int(arguments[1].dtype):
            found.append((arguments[1] == 0, "a divisor of 0"))
        for wrong, what in found:
            if wrong.numel():
                self.guards.append(f"{describe(node)} was given {what}")
                number = wrong.cast(dtypes.int).max() * len(self.guards)
                self._faults.append(self._made_dense(number, arguments))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else tuple(value) if isinstance(value, list) else value
