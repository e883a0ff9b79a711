"""A session's errors are cotile's, and also onnxruntime's where the program has imported that."""

import sys
from functools import cache
from typing import Any

from cotile_proto import errors
from cotile_proto.errors import Error

#: Every class that onnxruntime raises for such a cause, so that a handler for any of them catches it.
_TWINS: dict[type[Error], tuple[str, ...]] = {
    errors.InvalidArgument: ("InvalidArgument",),
    errors.NotFound: ("NoSuchFile",),
    errors.InvalidModel: ("InvalidProtobuf", "InvalidGraph", "InvalidArgument", "Fail"),
    errors.CompileError: ("InvalidGraph", "InvalidArgument", "NotImplemented", "RuntimeException", "Fail"),
    errors.Unsupported: ("NotImplemented", "Fail"),
    errors.RunFailed: ("InvalidArgument", "RuntimeException", "Fail"),
}


@cache
def _twin(kind: Any, module: Any) -> type[Error]:
    bases = [getattr(module, name) for name in _TWINS.get(kind, ("Fail",))]
    members = {
        "__module__": "cotile",
        "__reduce__": lambda self: (translated, (kind(*self.args),)),
        "_translated": True,
    }
    return type(kind.__name__, (kind, *bases), members)


def translated(error: Error) -> Error:
    module = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    if module is None or hasattr(error, "_translated"):
        return error
    kind: Any = type(error)
    return _twin(kind, module)(*error.args).with_traceback(error.__traceback__)
