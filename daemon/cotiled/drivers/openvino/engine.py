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
from cotiled.drivers.memory import AnyTensor, TensorRef
from cotiled.drivers.openvino import library, ports
from cotiled.drivers.openvino.requests import Request, RequestPool
from cotiled.drivers.transfers import Transfers

_NO_ROOM = re.compile(r"ALLOCATION_FAILURE|OUT_OF_(?:HOST|DEVICE)_MEMORY|Exceeded max size of memory|Can not allocate")
#: OpenVINO computes on these in 32 signed bits, and says nothing of what does not fit.
_NARROWED = ("int64", "uint64", "uint32")


def is_out_of_memory(message: str) -> bool:
    return bool(_NO_ROOM.search(message))


class OpenVinoEngine(Engine):
    """A loaded OpenVINO model. `open_model(contended)` imports it. `transfers` is None on the CPU.

    With `has_streams`, contended runs get a second import, with a stream for each core, when first needed.
    """

    batches_empty_inputs = False  # A variant would flatten one into rows that are not there.

    def __init__(
        self, open_model: Callable[[bool], Any], record: Record, transfers: Transfers | None, *, has_streams: bool
    ) -> None:
        model, self.transfers = open_model(False), transfers
        #: A second import, or a second try, would repeat or skip random draws.
        self.stateful = record.HasField("random")
        self._has_streams = has_streams and not self.stateful
        self._opening = {True: threading.Lock(), False: threading.Lock()}
        #: By whether they are for contended runs.
        self._pools = {False: RequestPool(model, on_cpu=not transfers)}
        #: The positions of the outputs that have come in another shape than was foreseen.
        self.unforeseen: set[int] = set()
        every = [*model.inputs, *model.outputs]
        self.is_static = all(port.partial_shape.is_static for port in every)
        names = Counter(name for port in every for name in port.names)
        self.inputs = ports.by_name(model.inputs, record.signature.inputs, names)
        self.outputs = ports.by_name(model.outputs, record.signature.outputs, names)
        # Attributes go in this order, so the blob that this holds outlives the models.
        self._open_model = open_model

    def is_occupied(self) -> bool:
        """Whether an uncontended run would wait for another, such as one whose caller has gone."""
        return self._has_streams and (pool := self._pools.get(False)) is not None and bool(pool.running)

    def new_pool(self, contended: bool) -> RequestPool:
        return RequestPool(self._open_model(contended), on_cpu=not self.transfers)

    def pool(self, contended: bool) -> RequestPool:
        with self._opening[contended := contended and self._has_streams]:
            if contended not in self._pools or self._pools[contended].poisoned:
                self._pools.pop(contended, None)  # Its memory goes first.
                self._pools[contended] = self.new_pool(contended)
            return self._pools[contended]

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
            port.position: target
            for port, target in self._outputs
            if not engine.stateful and port.position not in engine.unforeseen and self._takes(port, target)
        }
        self._narrowed = {
            name: array
            for name, array in inputs.items()
            if isinstance(array, np.ndarray) and array.size and array.dtype.name in _NARROWED
        }
        #: Whether binding copies an input, and so has to be done for each run.
        self._copies = any(port.kind.bits < 8 for port, _ in self._inputs)
        self._stopped = False

    def stop(self) -> None:
        """Stops it only before it begins. A cancel would poison the import on the CPU, and can crash a GPU's plugin."""
        self._stopped = True

    def run(self, contended: bool) -> list[Value]:
        for name, array in self._narrowed.items():
            if not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31:
                raise Unsupported(
                    f"input {name!r} has a value beyond 32 bits, which OpenVINO would cut short; use an ort device"
                )
        contended = contended or self._engine.is_occupied()
        try:
            if self._targets or (contended and not self._engine.stateful):
                with suppress(RuntimeError):
                    return self._infer(contended)
            return self._infer_again()
        except RuntimeError as error:
            if self._stopped:
                raise Cancelled("the run was stopped") from None
            message = library.plain_message(error)
            full = self._engine.transfers and is_out_of_memory(message)
            raise (MemoryError if full else RunFailed)(message) from None

    def _infer_again(self) -> list[Value]:
        """The last attempt. A bad request fails again, but not one whose target was wrong or whose neighbour failed."""
        targets, self._targets = self._targets, {}
        own = self._engine.new_pool(False) if self._engine.is_occupied() else None
        results: list[Any] = self._infer(False, own)
        for (port, _), result in zip(self._outputs, results, strict=True):
            if port.position in targets and targets[port.position].shape != result.shape:
                self._engine.unforeseen.add(port.position)
        return results

    def _infer(self, contended: bool, own: RequestPool | None = None) -> list[Value]:
        """Makes one attempt. A request that has failed does not go back to its pool."""
        last_run, self._last_run = self._last_run, object()
        while True:
            with (pool := own or self._engine.pool(contended)).lock:
                if self._stopped:
                    raise Cancelled("the run was stopped")
                if pool.poisoned:
                    continue
                request = pool.take()
                if request.last_run is not last_run or self._copies:
                    self._bind(request)
                pool.infer(request)
                results, request.last_run = self._results(request), self._last_run
                pool.idle.append(request)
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
