"""Runs a model on a GPU, with its ports bound to device memory.

The plugin remembers the tensors that it has had. After a tensor on the device, it copies a host input into that one,
so a port is always bound on the device. A model of dynamic shapes needs more care: see `_DynamicOutputs`.
"""

import math
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cotile_proto.errors import RunFailed
from cotile_proto.tensors import dtypes
from cotile_proto.v1.model_pb2 import Record
from cotiled.drivers.base import Call, Place, Target, Value
from cotiled.drivers.memory import AnyTensor, TensorRef
from cotiled.drivers.openvino import ports
from cotiled.drivers.openvino.engine import OpenVinoCall, OpenVinoEngine
from cotiled.drivers.openvino.memory import GpuContext, GpuMemory
from cotiled.drivers.openvino.requests import Request
from cotiled.drivers.transfers import Transfers

#: More than the plugin adds to a small output when it foresees growth. To a large one it adds a tenth.
_SPARE = 256 << 10


class _DynamicOutputs:
    """The tensors that a model of dynamic shapes writes its outputs to, for one run at a time.

    The plugin leaves an output unwritten if it cannot have changed, so these stay the same from run to run. It also
    takes each to be as large as the largest that it has ever made room for, so they keep ahead of that.
    """

    def __init__(self, gpu: GpuContext) -> None:
        self._gpu, self.lock = gpu, threading.Lock()
        self._tensors: dict[int, tuple[Any, int]] = {}

    def tensor(self, port: ports.Port) -> Any:
        return (self._tensors.get(port.position) or self._make(port, _SPARE))[0]

    def keep_ahead(self, port: ports.Port, size: int) -> None:
        """Notes the size of a result."""
        if size * 5 // 4 + _SPARE // 4 * 3 > self._tensors[port.position][1]:
            self._make(port, size * 3 // 2 + _SPARE)

    def _make(self, port: ports.Port, size: int) -> tuple[Any, int]:
        tensor = self._gpu.new_tensor(port.element_type, port.roomy(size))
        can_grow = any(most < 0 for _, most in port.extents)
        made = self._tensors[port.position] = tensor, size if can_grow else sys.maxsize
        return made


class GpuEngine(OpenVinoEngine):
    transfers: Transfers

    def __init__(
        self, open_model: Callable[[bool], Any], record: Record, transfers: Transfers, gpu: GpuContext
    ) -> None:
        super().__init__(open_model, record, transfers, has_streams=False)
        self.gpu, self.dynamic = gpu, None if self.is_static else _DynamicOutputs(gpu)

    def drop_import(self) -> object:
        """Has the next run import the model again, and returns the old import. A run that fails spoils the next."""
        return self._pools.pop(False, None)

    def _call(self, inputs: Mapping[str, AnyTensor], outputs: Mapping[str, Target]) -> Call:
        return _GpuCall(self, inputs, outputs)


def _is_remote(port: ports.Port) -> bool:
    """Whether it is bound on the device. Any other always goes through the host."""
    return bool(port.name) and port.kind.bits >= 8


class _GpuCall(OpenVinoCall):
    _engine: GpuEngine

    def __init__(self, engine: GpuEngine, inputs: Mapping[str, AnyTensor], outputs: Mapping[str, Target]) -> None:
        super().__init__(engine, inputs, outputs)
        self._copies, self._gpu, self._transfers = True, engine.gpu, engine.transfers
        #: What must last as long as the run's results: bound arrays, and the results' own blocks.
        self._held: list[object] = []
        #: The tensors of the outputs that are not written in place, by position.
        self._made: dict[int, Any] = {}

    def run(self, contended: bool) -> list[Value]:
        if not (dynamic := self._engine.dynamic):
            return super().run(False)
        with dynamic.lock:
            try:
                return super().run(False)
            except (RunFailed, MemoryError):
                self._held.append(self._engine.drop_import())
                raise

    def _takes(self, port: ports.Port, target: Target) -> bool:
        return self._engine.is_static and isinstance(target, TensorRef) and _is_remote(port)

    def _bind(self, request: Request) -> None:
        native, dynamic, self._held = request.native, self._engine.dynamic, []
        for port, tensor in self._inputs:
            if _is_remote(port):
                native.set_tensor(port.name, self._remote(port, self._on_device(request, port, tensor)))
            else:
                self._held.append(array := self._transfers.fetch(tensor))
                native.set_input_tensor(port.position, ports.tensor_of(array))
                self._transfers.count(to_device=array.nbytes)
        for port in filter(_is_remote, self._engine.outputs.values()):
            if port.position in self._targets:
                output = self._remote(port, self._targets[port.position])
            elif dynamic:
                output = self._made[port.position] = dynamic.tensor(port)
            elif (output := self._made.get(port.position)) is None:
                output = self._made[port.position] = self._gpu.new_tensor(port.element_type, port.blank)
            native.set_tensor(port.name, output)

    def _on_device(self, request: Request, port: ports.Port, tensor: AnyTensor) -> TensorRef:
        if isinstance(tensor, TensorRef):
            return tensor
        if not (block := request.blocks.get(port.position)) or block.size < tensor.nbytes:
            self._held.append(block)
            block = request.blocks[port.position] = self._gpu.allocate(max(tensor.nbytes * 9 // 8, 4096))
        self._transfers.copy(copy := TensorRef(block, 0, tensor.dtype, tensor.shape), tensor)
        return copy

    def _remote(self, port: ports.Port, tensor: TensorRef) -> Any:
        return self._gpu.tensor_at(tensor.memory.address + tensor.offset, port.element_type, tensor.shape)

    def _results(self, request: Request) -> list[Value]:
        try:
            return [self._result(request, port, target) for port, target in self._outputs]
        finally:
            if dynamic := self._engine.dynamic:
                for port in filter(_is_remote, self._engine.outputs.values()):
                    dynamic.keep_ahead(port, self._made[port.position].get_byte_size())

    def _result(self, request: Request, port: ports.Port, target: Target) -> Value:
        if port.position in self._targets:
            return target  # type: ignore[return-value]
        if not _is_remote(port):
            array = ports.array_of(request.native.get_output_tensor(port.position), port.kind)
            self._transfers.count(from_device=array.nbytes)
            return array
        made, dtype = self._made[port.position], dtypes.to_numpy(port.kind.number)
        if not math.prod(shape := tuple(made.get_shape())):
            return np.empty(shape, dtype)
        result = TensorRef(GpuMemory(self._gpu, made), 0, dtype, shape)
        if target is None or isinstance(target, Place) or target.shape != shape:
            if not isinstance(target, Place | TensorRef):
                return self._transfers.fetch(result)
            self._held.append(block := self._gpu.allocate(result.nbytes))
            target = result._replace(memory=block)
        self._transfers.copy(target, result)
        return target
