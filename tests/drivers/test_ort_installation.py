import subprocess
import sys

import pytest

from cotile_proto.errors import Unsupported
from cotiled.drivers.common import installation


def install(site, wheel, package):
    (folder := site / f"{wheel}-1.0.dist-info").mkdir()
    (folder / "RECORD").write_text(f"{package}/__init__.py,,\n")


def test_two_wheels_of_onnxruntime_are_refused_and_a_plugin_is_not_one(tmp_path):
    install(tmp_path, "onnxruntime", "onnxruntime")
    install(tmp_path, "onnxruntime_qnn", "onnxruntime_qnn")
    installation.check_wheels(installation.wheels(tmp_path))
    install(tmp_path, "onnxruntime_gpu", "onnxruntime")
    with pytest.raises(Unsupported, match="pip uninstall onnxruntime onnxruntime-gpu,"):
        installation.check_wheels(installation.wheels(tmp_path))


def test_an_old_onnxruntime_is_refused():
    installation.check_version("1.31.0.dev20260101")
    with pytest.raises(Unsupported, match="too old"):
        installation.check_version("1.9.0")


def test_the_cpu_driver_imports_neither_onnx_nor_a_plugin():
    code = """
import sys
from cotile_proto.v1.model_pb2 import Device
from cotiled.drivers.loader import open_driver
from cotiled.config.settings import Settings
open_driver(Device(name="ort:cpu", provider="CPUExecutionProvider"), Settings())
sys.exit([name for name in sys.modules if name == "onnx" or name.startswith("onnxruntime_")] or 0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
