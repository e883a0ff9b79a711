import subprocess
import sys

import pytest

from cotile_proto.errors import InvalidArgument, NotFound, Unsupported
from cotile_proto.v1.model_pb2 import CompileOptions, Device
from cotiled.drivers.common.targets import select, taints_job


def device(name, kind, **fields):
    return Device(name=name, target=name, type=kind, **fields)


DEVICES = [
    device("ort:cpu", "cpu"),
    device("ort:qnn", "npu", provider="QNNExecutionProvider"),
    device("ort:cuda.0", "gpu"),
    device("ort:openvino.cpu", "cpu"),
    device("ort:openvino.npu", "npu", device_id=0xB03E, npu_platform="5010"),
    device("ort:openvino.npu.5010", "npu", device_id=0xB03E, npu_platform="5010", virtual=True),
    device("ort:openvino.npu.4000", "npu", device_id=0x643E, npu_platform="4000", virtual=True),
    device("openvino:gpu.0", "gpu", device_id=0x4905),
    device("openvino:gpu.1", "gpu", device_id=4905),
]


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("cpu", "ort:cpu"),
        ("ort:cuda", "ort:cuda.0"),
        (" ORT:OpenVINO , type = CPU ", "ort:openvino.cpu"),
        ("ort:openvino.npu", "ort:openvino.npu"),
        ("ort:openvino,npu_platform=4000", "ort:openvino.npu.4000"),
        ("openvino:gpu,id=4905", "openvino:gpu.0"),
    ],
)
def test_a_spec_selects_its_device(spec, name):
    assert select(spec, DEVICES, compiling=True).name == name


@pytest.mark.parametrize("spelling", ["B03E", "0xb03e", "0x00B03E", str(0xB03E)])
def test_an_id_runs_on_the_physical_device_and_compiles_for_the_virtual(spelling):
    spec = f"ort:openvino,id={spelling}"
    assert select(spec, DEVICES, compiling=False).name == "ort:openvino.npu"
    assert select(spec, DEVICES, compiling=True).name == "ort:openvino.npu.5010"


def test_every_target_selects_its_own_device():
    for each in DEVICES:
        assert select(each.target, DEVICES, compiling=True) == each


def test_a_virtual_device_cannot_run():
    with pytest.raises(Unsupported, match="virtual"):
        select("ort:openvino,id=643E", DEVICES, compiling=False)


def test_an_ambiguous_spec_lists_the_candidates():
    with pytest.raises(InvalidArgument, match=r"npu\.5010.*npu\.4000 \(virtual, id=643E") as raised:
        select("ort:openvino,type=npu", DEVICES, compiling=True)
    assert "ort:qnn" not in str(raised.value)


@pytest.mark.parametrize("spec", ["", "ort:cp", "ort:cuda.1", "ort:qnn,type=gpu", "ort:openvino,id=1234"])
def test_no_match_lists_the_devices(spec):
    with pytest.raises(NotFound, match=r"ort:cpu, ort:qnn"):
        select(spec, DEVICES, compiling=True)


def test_an_htp_target_is_a_copy_with_one_spelling():
    target = select("qnn,soc_model=043,htp_arch=73", DEVICES, compiling=True)
    assert target.target == "ort:qnn,htp_arch=73,soc_model=43"
    assert dict(target.selector) == {"htp_arch": "73", "soc_model": "43"}
    assert select(target.target, DEVICES, compiling=True) == target
    assert not DEVICES[1].selector


@pytest.mark.parametrize(
    "spec", ["qnn,", "qnn,arch=73", "qnn,htp_arch=v73", "qnn,id=1,id=2", "qnn,id=x", "qnn,type=tpu", "cpu,htp_arch=73"]
)
def test_a_malformed_spec_is_refused(spec):
    with pytest.raises(InvalidArgument):
        select(spec, DEVICES, compiling=True)


def test_only_a_compile_for_named_qualcomm_hardware_spoils_its_job():
    assert not taints_job(DEVICES, CompileOptions())
    assert taints_job([select("qnn,soc_model=43", DEVICES, compiling=True)], CompileOptions())
    assert taints_job([DEVICES[1]], CompileOptions(provider_options={"htp_arch": "73"}))


def test_selecting_imports_no_vendor_library():
    code = "import sys, cotiled.drivers.common.targets; sys.exit(bool({'onnx', 'onnxruntime'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
