"""Runs an onnxruntime session, writing outputs in place where it can.

This goes through the session's compiled core (`_sess`): the Python wrapper's checks cost more than a
small model's whole run, and the tile has made them already.
"""

import ctypes
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidArgument, RunFailed
from cotile_proto.ipc.mappings import address_of
from cotile_proto.tensors import dtypes
from cotiled.drivers.base import Call, Engine, HostValue, Value
from cotiled.drivers.common import narrow
from cotiled.drivers.common.reference import core, ort, plain_message
from cotiled.drivers.memory import Array
from cotiled.drivers.ort.arena import Arena

HOST = core.OrtDevice(core.OrtDevice.cpu(), core.OrtDevice.default_memory(), 0)
_NO_ROOM = re.compile(
    r"Failed to allocate memory|Available memory of \d+ is smaller|out of memory|OUT_OF_DEVICE_MEMORY|_ALLOC_FAILED"
)


class OrtEngine(Engine):
    """A loaded model. Thread counts are fixed, so contended runs get a second, one-thread session when first needed.

    `open_session(contended)` makes a session. A stateful model has only the first, and no run of it is tried twice.
    """

    def __init__(self, open_session: Callable[[bool], Any], arena: Arena | None, *, stateful: bool) -> None:
        self._open_session, self.arena, self.stateful = open_session, arena, stateful
        self._session = open_session(False)
        self._single_threaded: Any = self._session if stateful else None
        self._opening = threading.Lock()
        #: The outputs that have been seen to go where they are bound. One that is an input or a constant does not.
        self.written_in_place: set[str] = set()
        self.types = {port.name: dtypes.of_tensor_type(port.type) for port in self._session.get_outputs()}
        self.on_host = self._session.get_providers() == ["CPUExecutionProvider"]

    def session(self, contended: bool) -> Any:
        if not contended:
            return self._session._sess
        with self._opening:
            if self._single_threaded is None:
                try:
                    self._single_threaded = self._open_session(True)
                except Exception:  # The entry has gone from the disk; the first session still has it mapped.
                    self._single_threaded = self._session
        return self._single_threaded._sess

    def prepare(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Call:
        return _OrtCall(self, inputs, outputs)


class _OrtCall(Call):
    def __init__(self, engine: OrtEngine, inputs: Mapping[str, HostValue], outputs: Mapping[str, Array | None]) -> None:
        self._engine, self._inputs, self._outputs = engine, inputs, outputs
        self._options = run_options()
        self._in_place = not engine.stateful and all(map(is_bindable, (*inputs.values(), *outputs.values())))
        self._results: list[Value] = list(outputs.values())
        self._bindings: dict[bool, tuple[Any, Any]] = {}

    def stop(self) -> None:
        self._options.terminate = True

    def run(self, contended: bool) -> list[Value]:
        if self._in_place:
            try:
                if bound := self._bindings.get(contended):
                    bound[0].run_with_iobinding(bound[1], self._options)
                    return self._results
                return self._bind_and_run(contended)
            except Exception as error:
                # A bound run's error has no class. Either the request is bad, and fails again, or a binding was.
                self._check_arena(error)
        results = self._run_unbound(contended)
        self._in_place = False
        return results

    def _bind_and_run(self, contended: bool) -> list[Value]:
        session = self._engine.session(contended)
        binding, addresses = core.SessionIOBinding(session), []
        for bind, arrays in ((binding.bind_input, self._inputs), (binding.bind_output, self._outputs)):
            for name, array in arrays.items():
                assert isinstance(array, np.ndarray)
                addresses.append(address := address_of(array))
                bind(name, HOST, dtypes.from_numpy(array.dtype).number, array.shape, address)
        session.run_with_iobinding(binding, self._options)
        if not self._engine.written_in_place.issuperset(self._outputs):
            written, addresses = binding.get_outputs(), addresses[len(self._inputs) :]
            if moved := {index for index, address in enumerate(addresses) if written[index].data_ptr() != address}:
                return [array_of(written[n]) if n in moved else each for n, each in enumerate(self._results)]
            self._engine.written_in_place.update(self._outputs)
        # For an input that a device wants in its own memory, binding makes the copy: such a binding
        # would show the next run this run's input.
        if self._engine.on_host:
            self._bindings[contended] = session, binding
        return self._results

    def _run_unbound(self, contended: bool) -> list[Value]:
        session, names = self._engine.session(contended), list(self._outputs)
        exotic = [name for name in names if (kind := self._engine.types[name]) and kind.exotic]
        ordinary = [name for name in names if name not in exotic]
        try:
            feeds = {name: _feed(value) for name, value in self._inputs.items()}
            if exotic and all(map(_numeric, self._inputs.values())) and all(map(self._engine.types.get, names)):
                ordinary, exotic = [], names
            results = dict(zip(ordinary, session.run(ordinary, feeds, self._options), strict=True)) if ordinary else {}
            if exotic:  # `run` cannot return these types, and only `run` returns sequences and maps.
                values = {name: _ort_value(array) for name, array in self._inputs.items() if _numeric(array)}
                fetched = session.run_with_ort_values(values, exotic, self._options)
                results.update((name, array_of(fetched[index])) for index, name in enumerate(exotic))
        except Exception as error:
            self._check_arena(error)
            raise translate(error, on_host=self._engine.on_host) from None
        return [self._own(results[name]) for name in names]

    def _check_arena(self, error: Exception) -> None:
        if (arena := self._engine.arena) and (refusal := arena.refusal(plain_message(error))):
            raise refusal from None

    def _own(self, result: HostValue) -> HostValue:
        """Copies a result that shares an input's memory, as an output that is also an input does."""
        if isinstance(result, np.ndarray):
            for given in self._inputs.values():
                if isinstance(given, np.ndarray) and np.may_share_memory(result, given):
                    return result.copy()
        return result


def run_options() -> Any:
    options = ort.RunOptions()
    options.log_severity_level = 4  # Failures go to the caller, and may quote tensor data.
    return options


def _numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype != object


def is_bindable(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size > 0 and dtypes.from_numpy(value.dtype).bits >= 8


def _feed(value: Any) -> Any:
    if isinstance(value, np.ndarray) and dtypes.from_numpy(value.dtype).exotic:
        return ort.OrtValue(_ort_value(value))
    return value


def _ort_value(array: Any) -> Any:
    """A copy in onnxruntime's layout."""
    kind, data = dtypes.from_numpy(array.dtype), narrow.packed(array)
    value = core.OrtValue.ortvalue_from_shape_and_onnx_type(array.shape, kind.number, HOST)
    if data.size:
        ctypes.memmove(value.data_ptr(), data.ctypes.data, data.size)
    return value


def array_of(value: Any) -> Array:
    kind, shape = dtypes.element_type(value.element_type()), value.shape()
    if kind.number == dtypes.STRING:
        return np.array(value.numpy(), object)
    data = np.empty(value.tensor_size_in_bytes(), np.uint8)
    if data.size:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    return narrow.unpacked(data, kind, shape)


def is_out_of_memory(message: str) -> bool:
    return bool(_NO_ROOM.search(message))


def translate(error: Exception, *, on_host: bool) -> Exception:
    message = plain_message(error)
    if isinstance(error, core.InvalidArgument):
        return InvalidArgument(message)
    return MemoryError(message) if not on_host and is_out_of_memory(message) else RunFailed(message)
