"""Under `cotile exec`, this is the module `onnxruntime` in an environment that has only the client."""

from cotile._api.client import connect
from cotile._api.metadata import ModelMetadata, NodeArg
from cotile._ort.binding import IOBinding
from cotile._ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_seed,
)
from cotile._ort.patch import InferenceSession, get_available_providers, get_device
from cotile._warnings import print_from_now_on

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_seed",
]


print_from_now_on()


def set_default_logger_severity(_level: int) -> None:
    """Does nothing: the daemon decides what is logged."""


def disable_telemetry_events() -> None:
    """Does nothing: the daemon sends no telemetry."""


def __getattr__(name: str) -> object:
    if name == "__version__":
        with connect(device="", tile=0) as client:
            for device in client.devices():
                if version := device["runtime"].get("onnxruntime") or device["runtime"].get("onnxruntime_gpu"):
                    return version
    raise AttributeError(f"onnxruntime is not installed, and cotile's stand-in has no {name}; pip install onnxruntime")
