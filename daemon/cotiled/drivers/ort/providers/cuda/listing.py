"""Lists NVIDIA's GPUs through their driver, since onnxruntime's wheel does not. Nothing here makes a context."""

import os
from contextlib import suppress
from ctypes import c_int, c_size_t
from pathlib import Path
from typing import NamedTuple

from cotile_proto.errors import Unsupported
from cotile_proto.hardware import NVIDIA, accelerator_vendors
from cotiled.drivers.ort.providers.cuda import api

_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 20, 75, 76
_PROHIBITED = 2
_DEVICE_FILES = "if the host has one, its device files may be missing or closed to the daemon; run `cotile doctor`"
#: The ways out of cuInit's errors.
_ADVICE = {
    34: "the libcuda.so.1 that was found is the toolkit's stub; take its folder out of LD_LIBRARY_PATH",
    802: "start nvidia-fabricmanager",
    803: "the driver's library and its kernel module differ, as they do after an upgrade; restart the host",
    999: "/dev/nvidia-uvm may be missing or closed to the daemon; run `cotile doctor`",
}


class Gpu(NamedTuple):
    #: Its `device_id` in onnxruntime: its place among those that CUDA_VISIBLE_DEVICES shows.
    ordinal: int
    name: str
    address: str
    memory_bytes: int
    capability: tuple[int, int]
    prohibited: bool

    @property
    def pci_device_id(self) -> int:
        """0 where sysfs is hidden. CUDA's attribute of this name is the slot's number."""
        with suppress(OSError, ValueError):
            return int(Path("/sys/bus/pci/devices", self.address, "device").read_text(), 16)
        return 0


def gpus() -> list[Gpu]:
    """At least one. Otherwise it raises Unsupported, with the cause."""
    try:
        api.call("cuInit", 0)
        if count := api.get(c_int, "cuDeviceGetCount"):
            return list(map(_gpu, range(count)))
    except OSError as error:
        if NVIDIA not in accelerator_vendors():
            raise Unsupported("this host has no NVIDIA GPU") from None
        raise Unsupported(f"NVIDIA's driver is not installed, or not passed into this container: {error}") from None
    except api.CudaError as error:
        if error.code != api.NO_DEVICE:
            advice = _ADVICE.get(error.code, "see what nvidia-smi says")
            raise Unsupported(f"NVIDIA's driver does not start: {error}; {advice}") from None
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    cause = _DEVICE_FILES if mask is None else f"the daemon's CUDA_VISIBLE_DEVICES is {mask!r}"
    raise Unsupported(f"NVIDIA's driver finds no GPU; {cause}")


def _gpu(ordinal: int) -> Gpu:
    device = api.get(c_int, "cuDeviceGet", ordinal)
    mode, major, minor = (
        api.get(c_int, "cuDeviceGetAttribute", attribute, device)
        for attribute in (_COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR)
    )
    return Gpu(
        ordinal=ordinal,
        name=api.get_text("cuDeviceGetName", device),
        address=api.get_text("cuDeviceGetPCIBusId", device).lower(),
        memory_bytes=api.get(c_size_t, "cuDeviceTotalMem_v2", device),
        capability=(major, minor),
        prohibited=mode == _PROHIBITED,
    )


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = api.get(c_int, "cuDriverGetVersion")
    return number // 1000, number % 1000 // 10


def driver_release() -> str:
    """As nvidia-smi gives it, such as "580.65.06". It is empty where the kernel module does not say."""
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return ""
