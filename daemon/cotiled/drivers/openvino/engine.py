"""Runs a compiled OpenVINO model on a pool of requests, writing outputs in place where it can."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cotile_proto.errors import Cancelled, RunFailed, Unsupported
from cotile_proto.v1.model_pb2 import Record
from cotiled.drivers.base import Call, Engine, Target, Value
from cotiled.drivers.memory import AnyTensor, Memory, TensorRef
from cotiled.drivers.openvino import library, ports
from cotiled.drivers.transfers import Transfers

_NO_ROOM = re.compile(r"ALLOCATION_FAILURE|OUT_OF_(?:HOST|DEVICE)_MEMORY|Exceeded max size of memory|Can not allocate")
#: OpenVINO computes on these in 32 signed bits, and says nothing of what does not fit.
_NARROWED = ("int64", "uint64", "uint32")


def is_out_of_memory(message: str) -> bool:
    return bool(_NO_ROOM.search(message))


class Request:
    def __init__(self, native: Any) -> None:
        self.native = native
        #: Names the last run, by which a call knows that its tensors are still bound.
        self.last_run: object = None
        #: The outputs that point to a caller's memory.
        self.lent: set[int] = set()
        #: On a GPU: the blocks that host inputs are copied to, by position.
        self.blocks: dict[int, Memory] = {}


class OpenVinoEngine(Engine):
    """A loaded OpenVINO model. `open_model(contended)` imports it. `transfers` is None on the CPU.

    With `has_streams`, contended runs get a second import, with a stream for each core, when first needed.
    """

    batches_empty_inputs = False  # A variant would flatten one into rows that are not there.

    def __init__(
        self, open_model: Callable[[bool], Any], record: Record, transfers: Transfers | None, *, has_streams: bool
    ) -> None:
        self._model, self.transfers = open_model(False), transfers
        #: A second import, or a second try, would repeat or skip random draws.
        self.stateful = record.HasField("random")
        self._streamed = None if has_streams and not self.stateful else self._model
        self._opening = threading.Lock()
        #: The requests that are not running, for contended runs and others. Making one can wait for a whole run.
        self.pools: dict[bool, list[Request]] = {True: [], False: []}
        every = [*self._model.inputs, *self._model.outputs]
        self.is_static = all(port.partial_shape.is_static for port in every)
        names = Counter(name for port in every for name in port.names)
        self.inputs = ports.by_name(self._model.inputs, record.signature.inputs, names)
        self.outputs = ports.by_name(self._model.outputs, record.signature.outputs, names)
        # Attributes go in this order, so the blob that this holds outlives the models.
        self._open_model = open_model

    def request(self, contended: bool) -> Request:
        with suppress(IndexError):
            return self.pools[contended].pop()
        if not contended:
            return Request(self._model.create_infer_request())
        with self._opening:
            if self._streamed is None:
                self._streamed = self._open_model(True)
        return Request(self._streamed.create_infer_request())

    def prepare(self, inputs: Mapping[str, Value], outputs: Mapping[str, Target]) -> Call:
        tensors = {}
        for name, value in inputs.items():
            if name not in self.inputs or not isinstance(value, np.ndarray | TensorRef):
                raise Unsupported(
                    f"OpenVINO compiles the initializer {name!r} in, so a run cannot supply it; "
                    "leave it out, or use an ort device"
                )
            tensors[name] = value
        return self._call(tensors, outputs)

    def _call(self, inputs: Mapping[str, AnyTensor], outputs: Mapping[str, Target]) -> Call:
        return OpenVinoCall(self, inputs, outputs)


class OpenVinoCall(Call):
    """A call on host memory."""

    def __init__(self, engine: OpenVinoEngine, inputs: Mapping[str, AnyTensor], outputs: Mapping[str, Target]) -> None:
        self._engine, self._last_run = engine, object()
        self._inputs = [(engine.inputs[name], tensor) for name, tensor in inputs.items()]
        self._outputs = [(engine.outputs[name], target) for name, target in outputs.items()]
        #: The outputs that are written in place, by position.
        self._targets: dict[int, Any] = {
            port.position: target for port, target in self._outputs if not engine.stateful and self._takes(port, target)
        }
        self._narrowed = {
            name: array
            for name, array in inputs.items()
            if isinstance(array, np.ndarray) and array.size and array.dtype.name in _NARROWED
        }
        #: Whether binding copies an input, and so has to be done for each run.
        self._copies = any(port.kind.bits < 8 for port, _ in self._inputs)
        self._running: Request | None = None
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        if request := self._running:
            request.native.cancel()

    def run(self, contended: bool) -> list[Value]:
        for name, array in self._narrowed.items():
            if not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31:
                raise Unsupported(
                    f"input {name!r} has a value beyond 32 bits, which OpenVINO would cut short; use an ort device"
                )
        try:
            if self._targets:
                with suppress(RuntimeError):
                    return self._infer(contended)
                self._targets = {}  # Either the request is bad, and fails again, or a target did not fit.
            return self._infer(contended)
        except RuntimeError as error:
            if self._stopped:
                raise Cancelled("the run was stopped") from None
            message = library.plain_message(error)
            full = self._engine.transfers and is_out_of_memory(message)
            raise (MemoryError if full else RunFailed)(message) from None

    def _infer(self, contended: bool) -> list[Value]:
        """Makes one attempt. A request that has failed does not go back to the pool."""
        engine, last_run, self._last_run = self._engine, self._last_run, object()
        request = self._running = engine.request(contended)
        if request.last_run is not last_run or self._copies:
            self._bind(request)
        if self._stopped:
            raise Cancelled("the run was stopped")
        if contended or engine.transfers:
            # `infer` ties each calling thread to one stream, and fails with an output on the device.
            request.native.start_async()
            request.native.wait()
        else:
            request.native.infer(share_outputs=True)
        results = self._results(request)
        request.last_run, self._running = self._last_run, None  # First, so that a `stop` that has seen it is seen here.
        if not self._stopped:
            engine.pools[contended].append(request)
        return results

    def _takes(self, port: ports.Port, target: Target) -> bool:
        """Whether an output can be written straight to this target."""
        whole_bytes = isinstance(target, np.ndarray) and port.kind.bits >= 8 and target.dtype.name == port.kind.numpy
        return whole_bytes and bool(port.name)

    def _bind(self, request: Request) -> None:
        for port, array in self._inputs:
            request.native.set_input_tensor(port.position, ports.tensor_of(array))
        for port in self._engine.outputs.values():
            if port.position in self._targets:
                request.native.set_output_tensor(port.position, ports.tensor_of(self._targets[port.position]))
            elif port.position in request.lent:
                request.native.set_output_tensor(port.position, library.module().Tensor(port.element_type, port.blank))
        request.lent = set(self._targets)

    def _results(self, request: Request) -> list[Value]:
        results: list[Value] = []
        for port, _ in self._outputs:
            tensor, target = request.native.get_output_tensor(port.position), self._targets.get(port.position)
            fits = target is not None and target.shape == tensor.data.shape
            results.append(target if fits else ports.array_of(tensor, port.kind))
        if transfers := self._engine.transfers:
            transfers.count(_size(array for _, array in self._inputs), _size(results))
        return results


def _size(arrays: Iterable[Any]) -> int:
    return sum(array.nbytes for array in arrays)
