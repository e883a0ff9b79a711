"""The onnxruntime driver. Import this before onnxruntime itself: it turns the telemetry off."""

from cotiled.drivers.common import installation

installation.import_runtime()

from cotiled.drivers.ort.providers import discover  # noqa: E402
from cotiled.drivers.ort.runtime import open_driver  # noqa: E402

__all__ = ["discover", "open_driver"]
