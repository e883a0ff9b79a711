"""Runs a compiled OpenVINO model, writing outputs in place where it can."""

import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cotile_proto.errors import Cancelled, DeviceLost, Error, RunFailed, Unsupported
from cotile_proto.tensors import dtypes
from cotile_proto.v1.model_pb2 import Port, Record
from cotiled.drivers.base import Array, Call, Engine, HostValue
from cotiled.drivers.openvino import library

_CONTEXT_GONE = re.compile(r"ZE_RESULT_ERROR_DEVICE_LOST|CL_OUT_OF_RESOURCES|CL_DEVICE_NOT_AVAILABLE")
#: OpenVINO computes on these in 32 signed bits, and says nothing of what does not fit.
_NARROWED = ("int64", "uint64", "uint32")


class _Port(NamedTuple):
    position: int
    kind: dtypes.ElementType


class OpenVinoEngine(Engine):
    """A loaded OpenVINO model. `open_model(contended)` imports it.

    With `has_streams`, contended runs get a second import, with a stream for each core, when first needed.
    """

    def __init__(self, open_model: Callable[[bool], Any], record: Record, *, has_streams: bool) -> None:
        self._model = open_model(False)
        #: A second import, or a second try, would repeat or skip random draws.
        self.stateful = record.HasField("random")
        self._streamed = None if has_streams and not self.stateful else self._model
        self._opening = threading.Lock()
        #: Requests with no output bound, for contended runs and others. Making one can wait for a whole run.
        self.spare: dict[bool, list[Any]] = {True: [], False: []}
        self.inputs = _ports(self._model.inputs, record.signature.inputs)
        self.outputs = _ports(self._model.outputs, record.signature.outputs)
        #: The outputs that are one tensor with another port, whose memory they must not be given.
        names = Counter(name for port in (*self._model.inputs, *self._model.outputs) for name in port.names)
        self.aliases = {i for i, port in enumerate(self._model.outputs) if any(names[name] > 1 for name in port.names)}
        #: On the CPU there is no context to lose, whatever a node's name in a message may say.
        self.remote = self._model.get_property("EXECUTION_DEVICES") != ["CPU"]
        # Attributes go in this order, so the blob that this holds outlives the models.
        self._open_model = open_model

    def request(self, contended: bool) -> Any:
        with suppress(IndexError):
            return self.spare[contended].pop()
        if not contended:
            return self._model.create_infer_request()
        with self._opening:
            if self._streamed is None:
                self._streamed = self._open_model(True)
        return self._streamed.create_infer_request()

    def prepare(self, inputs: Mapping[str, HostValue], outputs: Mapping[str, Array | None]) -> Call:
        arrays = {}
        for name, value in inputs.items():
            if name not in self.inputs or not isinstance(value, np.ndarray):
                raise Unsupported(
                    f"OpenVINO compiles the initializer {name!r} in, so a run cannot supply it; "
                    "leave it out, or use an ort device"
                )
            arrays[name] = value
        return _OpenVinoCall(self, arrays, outputs)


class _OpenVinoCall(Call):
    def __init__(
        self, engine: OpenVinoEngine, inputs: Mapping[str, Array], outputs: Mapping[str, Array | None]
    ) -> None:
        self._requests: dict[bool, Any] = {}
        self._engine, self._inputs = engine, inputs
        self._outputs = [(engine.outputs[name], target) for name, target in outputs.items()]
        self._targets = {
            port.position: target
            for port, target in self._outputs
            if target is not None and port.kind.bits >= 8 and target.dtype.name == port.kind.numpy
            if not engine.stateful and port.position not in engine.aliases
        }
        self._packed = [name for name in inputs if engine.inputs[name].kind.bits < 8]
        self._narrowed = [name for name, array in inputs.items() if array.size and array.dtype.name in _NARROWED]
        self._stopped = False

    def stop(self) -> None:
        self._stopped = True
        for request in list(self._requests.values()):
            request.cancel()

    def run(self, contended: bool) -> list[HostValue]:
        for name in self._narrowed:
            array = self._inputs[name]
            if not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31:
                raise Unsupported(
                    f"input {name!r} has a value beyond 32 bits, which OpenVINO would cut short; use an ort device"
                )
        try:
            if self._targets:
                with suppress(RuntimeError):
                    return self._infer(contended)
                # Either the request is bad, and fails again, or a target did not fit.
                self._targets, self._requests = {}, {}
            return self._infer(contended)
        except RuntimeError as error:
            raise self._translate(error) from None

    def _infer(self, contended: bool) -> list[HostValue]:
        request = self._requests.get(contended) or self._bind(contended)
        for name in self._packed:
            request.set_input_tensor(self._engine.inputs[name].position, _tensor(self._inputs[name]))
        if self._stopped:
            raise Cancelled("the run was stopped")
        if not contended:
            request.infer(share_outputs=True)
        else:  # `infer` ties each calling thread to one stream, so two runs could queue on it while another idles.
            request.start_async()
            request.wait()
        results: list[HostValue] = []
        for (position, kind), target in self._outputs:
            tensor = request.get_output_tensor(position)
            fits = target is not None and target is self._targets.get(position) and target.shape == tensor.data.shape
            results.append(target if fits else _array(tensor, kind))
        if not self._targets:
            del self._requests[contended]  # First, so that a `stop` that has seen it is seen here.
            if not self._stopped:
                self._engine.spare[contended].append(request)
        return results

    def _bind(self, contended: bool) -> Any:
        request = self._engine.request(contended)
        for name, array in self._inputs.items():
            request.set_input_tensor(self._engine.inputs[name].position, _tensor(array))
        for position, target in self._targets.items():
            request.set_output_tensor(position, _tensor(target))
        self._requests[contended] = request
        return request

    def _translate(self, error: RuntimeError) -> Error:
        if self._stopped:
            return Cancelled("the run was stopped")
        message = library.plain_message(error)
        return DeviceLost(message) if self._engine.remote and _CONTEXT_GONE.search(message) else RunFailed(message)


def _ports(ports: list[Any], declared: Sequence[Port]) -> dict[str, _Port]:
    """Indexes ports by the model's own names. OpenVINO keeps their order, and may change what they are called."""
    kinds = {library.element_type(number): dtypes.TYPES[number] for number in library.TYPE_NAMES}
    pairs = enumerate(zip(ports, declared, strict=True))
    return {ours.name: _Port(position, kinds[port.element_type]) for position, (port, ours) in pairs}


def _tensor(array: Array) -> Any:
    """The array's own memory; or a packed copy, low bits first, of elements narrower than a byte."""
    ov, kind = library.module(), dtypes.from_numpy(array.dtype)
    data = array.reshape(-1).view(np.uint8)
    if kind.bits < 8:
        bits = np.unpackbits(data[:, None], axis=1, count=kind.bits, bitorder="little")
        data = np.packbits(bits.reshape(-1), bitorder="little")
        packed = ov.Tensor(library.element_type(kind.number), ov.Shape(list(array.shape)))
        packed.data.reshape(-1).view(np.uint8)[:] = data
        return packed
    return ov.Tensor(data, ov.Shape(list(array.shape)), library.element_type(kind.number))


def _array(tensor: Any, kind: dtypes.ElementType) -> Array:
    """Copies a tensor to an array, because the request writes to its own tensors again."""
    shape = tuple(tensor.shape)
    data: Array = tensor.data.flatten().view(np.uint8)
    if kind.bits < 8:
        bits = np.unpackbits(data, count=math.prod(shape) * kind.bits, bitorder="little")
        data = np.packbits(bits.reshape(-1, kind.bits), axis=1, bitorder="little")
    return data.view(dtypes.to_numpy(kind.number)).reshape(shape)
