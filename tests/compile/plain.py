"""Runs compiled results in onnxruntime alone: plain.py PROVIDER INPUT.npy RESULT... prints each one's output."""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import onnxruntime as ort

WHEELS = {"QNNExecutionProvider": "onnxruntime_qnn", "OpenVINOExecutionProvider": "onnxruntime_ep_openvino"}

provider, feed, *results = sys.argv[1:]
settings = {}
if provider in WHEELS:
    wheel = import_module(WHEELS[provider])
    ort.register_execution_provider_library(provider, wheel.get_library_path())
    if provider == "QNNExecutionProvider":
        settings = {"backend_path": wheel.get_qnn_htp_path()}
    else:
        settings = {"load_config": '{"CPU": {"EXECUTION_MODE_HINT": "ACCURACY"}}'}
devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
devices = [device for device in devices if device.device.type.name == "CPU"] or devices

outputs = []
for result in results:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_provider_for_devices(devices[:1], settings)
    if Path(result).is_dir():
        package = ort.ModelPackageContext(result)
        session = package.select_component("model", ort.ModelPackageOptions(options)).create_session()
    else:
        session = ort.InferenceSession(result, options, enable_fallback=False)
    outputs.append(session.run(None, {"x": np.load(feed)})[0].tolist())
assert "cotile" not in sys.modules
print("\n" + json.dumps(outputs))
