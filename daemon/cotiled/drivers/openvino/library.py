"""OpenVINO itself: its import, its element types, its properties and its errors."""

import functools
import re
import sys
from typing import Any

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import dtypes
from cotile_proto.text import listed, parse_bool
from cotile_proto.v1.model_pb2 import CompileOptions, Device

#: OpenVINO's names for ONNX's element types. Strings are missing: its CPU plugin corrupts the heap on them.
TYPE_NAMES = {
    dtypes.BY_NAME[onnx_name].number: name
    for onnx_name, name in (
        *((f"{sign}int{bits}", f"{sign or 'i'}{bits}") for sign in ("", "u") for bits in (4, 8, 16, 32, 64)),
        ("bool", "boolean"),
        ("double", "f64"),
        ("float", "f32"),
        ("float16", "f16"),
        ("bfloat16", "bf16"),
        ("float8e4m3fn", "f8e4m3"),
        ("float8e5m2", "f8e5m2"),
        ("float8e8m0", "f8e8m0"),
        ("float4e2m1", "f4e2m1"),
    )
}

_FLAG, _NUMBER = "YES|NO", r"\d{1,9}"
#: What a client may set, by type of device, with the values. None names a path or takes threads.
_ALLOWED = {
    "cpu": {"CPU_DENORMALS_OPTIMIZATION": _FLAG, "DYNAMIC_QUANTIZATION_GROUP_SIZE": _NUMBER},
    "gpu": {
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": _NUMBER,
        "GPU_DISABLE_WINOGRAD_CONVOLUTION": _FLAG,
        "GPU_ENABLE_LOOP_UNROLLING": _FLAG,
        "GPU_ENABLE_SDPA_OPTIMIZATION": _FLAG,
    },
    "npu": {"NPU_COMPILER_DYNAMIC_QUANTIZATION": _FLAG, "NPU_QDQ_OPTIMIZATION": _FLAG, "NPU_TILES": _NUMBER},
}
_NOISE = re.compile(r"(?:Exception from|Check '.*' failed at) \S+:\d+:")


@functools.cache
def module() -> Any:
    """Imports OpenVINO. Raises ImportError where it is not installed."""
    # Importing the model converter, as `import openvino` does, sends a telemetry event.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    return openvino


@functools.cache
def core() -> Any:
    return module().Core()


def element_type(number: int) -> Any:
    return getattr(module().Type, TYPE_NAMES[number])


def properties(device: Device, options: CompileOptions, precision: str) -> dict[str, str]:
    """What decides a model's arithmetic. A CPU blob does not keep it, so it is given again at import."""
    chosen = {"INFERENCE_PRECISION_HINT": precision}
    if device.type != "npu":
        # Otherwise OpenVINO quantises activations and attention caches as it sees fit.
        chosen["EXECUTION_MODE_HINT"] = "ACCURACY"
    allowed = _ALLOWED[device.type]
    for name, value in options.provider_options.items():
        if name not in allowed:
            raise InvalidArgument(
                f"{name!r} is not among the provider options that a client may set on {device.name}: {listed(allowed)}"
            )
        if allowed[name] == _FLAG:
            value = "YES" if parse_bool(name, value) else "NO"
        elif not re.fullmatch(_NUMBER, value, re.ASCII):
            raise InvalidArgument(f"{name}: {value!r} is not a whole number of 0 or more")
        chosen[name] = value
    return chosen


def plain_message(error: Exception) -> str:
    """OpenVINO's message on one line, without its own source locations."""
    return " ".join(_NOISE.sub("", str(error)).split()).rstrip(".")
