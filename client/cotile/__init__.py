"""cotile: many processes, one accelerator tile.

session = cotile.InferenceSession("model.onnx")    # in place of onnxruntime's

with cotile.connect() as client:
    outputs = client.load("model.onnx").run({"x": x})
"""

import typing

from cotile._binding import IOBinding
from cotile._buffer import Buffer
from cotile._client import Client, connect
from cotile._compile import CompileResult
from cotile._event import Event
from cotile._metadata import ModelMetadata, NodeArg
from cotile._model import Model
from cotile._ort_options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from cotile._program import Kernel, LocalMemory, Program
from cotile._queue import Queue
from cotile._session import InferenceSession
from cotile_proto import __version__
from cotile_proto.errors import (
    Cancelled,
    CompileError,
    DependencyFailed,
    DeviceLost,
    Error,
    InvalidArgument,
    InvalidModel,
    LimitExceeded,
    NotFound,
    PermissionDenied,
    PolicyError,
    RunFailed,
    StorageError,
    Timeout,
    Unavailable,
    Unsupported,
)

__all__ = [
    "Buffer",
    "Cancelled",
    "Client",
    "CompileError",
    "CompileResult",
    "DependencyFailed",
    "DeviceLost",
    "Error",
    "Event",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "Kernel",
    "LimitExceeded",
    "LocalMemory",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "NotFound",
    "PermissionDenied",
    "PolicyError",
    "Program",
    "Queue",
    "RunFailed",
    "RunOptions",
    "SessionOptions",
    "StorageError",
    "Timeout",
    "Unavailable",
    "Unsupported",
    "__version__",
    "connect",
]

if not typing.TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        """`cotile.aio` is imported at its first use, so that other programs do not pay for asyncio."""
        if name != "aio":
            raise AttributeError(f"module 'cotile' has no attribute {name!r}")
        import importlib

        return importlib.import_module("cotile.aio")
