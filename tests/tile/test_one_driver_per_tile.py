import pytest

from cotile_proto.v1.model_pb2 import Device
from cotiled.config.settings import Settings
from cotiled.policies import conflicting_devices

INTEL, NVIDIA = 0x8086, 0x10DE


def gpu(name, location="", vendor=INTEL):
    return Device(name=name, type="gpu", location=location, vendor_id=vendor)


@pytest.mark.parametrize(
    ("one", "other", "clash"),
    [
        (gpu("sycl:gpu.0", "0000:18:00.0/0"), gpu("openvino:gpu.0", "0000:18:00.0/0"), True),
        (gpu("sycl:gpu.1", "0000:18:00.0/1"), gpu("openvino:gpu.0", "0000:18:00.0"), True),
        (gpu("sycl:gpu.0", "0000:18:00.0/0"), gpu("sycl:gpu.1", "0000:18:00.0/1"), False),
        (gpu("sycl:gpu.1", "0000:18:00.0/1"), gpu("openvino:gpu.10", "0000:18:00.0/10"), False),
        (gpu("sycl:gpu.0", "0000:18:00.0/0"), gpu("openvino:gpu.1", "0000:42:00.0"), False),
        (gpu("sycl:gpu.0", "0000:18:00.0/0"), gpu("ort:webgpu", vendor=0), True),
        (gpu("sycl:gpu.0"), gpu("ort:cuda.0", vendor=NVIDIA), False),
        (gpu("openvino:gpu.0"), gpu("openvino:gpu.1"), False),
        (Device(name="ort:cpu", type="cpu"), Device(name="sycl:cpu", type="cpu"), False),
    ],
)
def test_under_either_policy_one_driver_holds_a_gpu_tile(one, other, clash):
    for settings in (Settings(lts=True), Settings(sync_each_submission=True)):
        assert conflicting_devices(settings, one, [one, other]) == [other] * clash
        assert conflicting_devices(settings, other, [one, other]) == [one] * clash
    assert not conflicting_devices(Settings(), one, [other])
