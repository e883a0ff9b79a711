"""onnxruntime's OrtValue and IOBinding, for host memory."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from cotile._ort.errors import translated
from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.tensors import codec, dtypes


def _require_host(device_type: str) -> None:
    if device_type != "cpu":
        raise translated(
            Unsupported(
                f"memory on {device_type!r} belongs to this process, and the daemon cannot reach it; bind host "
                "arrays, or keep tensors on the daemon's device with Client.alloc and Model.run(keep=...)"
            )
        )


def _at(address: int, element_type: Any, shape: Sequence[int]) -> codec.Array:
    dtype = dtypes.to_numpy(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if dtypes.from_numpy(dtype).bits < 8:  # Strings, and the types that onnxruntime packs.
        raise translated(Unsupported(f"{dtype} cannot be bound by address; pass an array to run or bind_cpu_input"))
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise translated(InvalidArgument("buffer_ptr is null"))
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


def array_of(value: Any) -> codec.Array:
    """An OrtValue's own memory, which lives as long as the OrtValue does."""
    if not hasattr(value, "is_tensor") or not value.is_tensor():
        raise translated(Unsupported(f"this {type(value).__name__} is no OrtValue of a dense tensor; use run"))
    _require_host(value.device_name())
    return _at(value.data_ptr(), value.element_type(), value.shape())


def ort_value(result: Any) -> Any:
    if "onnxruntime" not in sys.modules:
        raise Unsupported("OrtValues are onnxruntime's: import it, or take arrays from run or copy_outputs_to_cpu")
    if not isinstance(result, np.ndarray) or result.dtype.kind == "O":
        raise translated(Unsupported("an output that is no numeric tensor cannot be made an OrtValue; use run"))
    number = dtypes.from_numpy(result.dtype).number
    value = sys.modules["onnxruntime"].OrtValue.ortvalue_from_shape_and_type(result.shape, number)
    array_of(value)[...] = result
    return value


class IOBinding:
    """Bound inputs are read at each run, and bound outputs filled by it, each with a copy."""

    def __init__(self, session: object) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        #: None for an output that the run allocates.
        self._targets: dict[str, codec.Array | None] = {}
        #: The bound OrtValues, which own the memory that the arrays above lie in.
        self._input_owners: dict[str, Any] = {}
        self._output_owners: dict[str, Any] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_host(device_type)
        self._inputs[name] = _at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name], self._input_owners[name] = array_of(ortvalue), ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_host(device_type)
        if buffer_ptr is None:
            self._targets[name] = None
        elif element_type is None or shape is None:
            raise translated(InvalidArgument("an output that is bound to memory needs element_type and shape"))
        else:
            self._targets[name] = _at(buffer_ptr, element_type, shape)
        self._output_owners.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._targets[name], self._output_owners[name] = array_of(ortvalue), ortvalue

    def get_outputs(self) -> list[Any]:
        return [self._output_owners.get(name) or ort_value(result) for name, result in self._results.items()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() if isinstance(result, np.ndarray) else result for result in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._input_owners = {}, {}

    def clear_binding_outputs(self) -> None:
        self._targets, self._output_owners, self._results = {}, {}, {}

    def synchronize_inputs(self) -> None:
        """Does nothing: host memory needs no synchronisation."""

    synchronize_outputs = synchronize_inputs

    def _fill(self, results: list[Any]) -> None:
        self._results = dict(zip(self._targets, results, strict=True))
        for name, target in self._targets.items():
            if target is not None:
                result = np.asarray(self._results[name])
                if (result.dtype, result.shape) != (target.dtype, target.shape):
                    sizes = (f"{array.dtype}{list(array.shape)}" for array in (result, target))
                    raise translated(InvalidArgument(f"output {name!r} is " + ", and is bound to ".join(sizes)))
                target[...] = result
