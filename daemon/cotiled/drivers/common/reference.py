"""onnxruntime, which is the reference for what a model means on every driver.

Only this module imports it, so that its telemetry is off and its installation checked first.
"""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from cotiled.drivers.common import installation

installation.import_runtime()
ort: Any = import_module("onnxruntime")
#: Its compiled core, which is a private interface.
core: Any = import_module("onnxruntime.capi._pybind_state")

_NOISE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h|cpp):\d+ (?:[^(]*\(.*?\)(?: const)? )?")


def plain_message(error: Exception) -> str:
    """onnxruntime's message without its status prefix and its own source locations."""
    return _NOISE.sub("", str(error)).strip()


def model_format(path: Path) -> str:
    with path.open("rb") as file:
        return "ORT" if file.read(8)[4:] == b"ORTM" else "ONNX"


def parse(path: Path) -> Any:
    """The core of a session that has read and checked the model, and has optimised and placed nothing."""
    made = ort.SessionOptions()
    made.intra_op_num_threads = 1
    made.log_severity_level = 4
    made.add_session_config_entry("session.load_model_format", model_format(path))
    return core.InferenceSession(made, str(path), True, False)
