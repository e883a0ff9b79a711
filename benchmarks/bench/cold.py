"""Times one in-process load, in a process whose runtime is imported and ready: `DEVICE MODEL`."""

import sys
import time
from collections.abc import Callable


def _loader(device: str, path: str) -> Callable[[], object]:
    if device == "openvino:cpu":
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # It would send telemetry.
        import openvino

        core = openvino.Core()
        core.get_property("CPU", "FULL_DEVICE_NAME")
        return lambda: core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    import onnxruntime as ort

    options = ort.SessionOptions()
    if device == "ort:qnn":
        import onnxruntime_qnn as qnn

        ort.register_execution_provider_library("QNNExecutionProvider", qnn.get_library_path())
        devices = [device for device in ort.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
        options.add_provider_for_devices(devices[:1], {"backend_path": qnn.get_qnn_htp_path()})
    return lambda: ort.InferenceSession(path, options)


if __name__ == "__main__":
    load, began = _loader(*sys.argv[1:]), time.monotonic()
    loaded = load()
    print(f"\n{time.monotonic() - began}")
