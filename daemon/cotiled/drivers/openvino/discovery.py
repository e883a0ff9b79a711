"""Lists OpenVINO's devices."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from cotile_proto.hardware import INTEL
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.status_pb2 import Devices
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.drivers.common import opencl
from cotiled.drivers.openvino import library
from cotiled.drivers.spec import DEVICE_MEMORY, MODELS

#: The generation of the Data Center GPU Max, which the GPU plugin passes over.
_PONTE_VECCHIO = (12, 60)
_LIMITS = {
    "gpu": {"memory_bytes": "GPU_DEVICE_TOTAL_MEM_SIZE", "max_allocation_bytes": "GPU_DEVICE_MAX_ALLOC_MEM_SIZE"},
    "npu": {"memory_bytes": "NPU_DEVICE_TOTAL_MEM_SIZE"},
}
_DRIVER_FACTS = ("DEVICE_ARCHITECTURE", "GPU_UARCH_VERSION", "NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION")


def discover(settings: Settings) -> Devices:
    if find_spec("openvino") is None:
        return Devices()
    try:
        names = library.core().available_devices
    except (ImportError, OSError, RuntimeError) as error:
        reason = library.plain_message(error)
        return Devices(problems=[f"OpenVINO does not start ({reason}); install cotile[openvino] again"])
    devices, shown = [_describe(name) for name in names if name[:3] in ("CPU", "GPU", "NPU")], opencl.gpus()
    gpus = [device for device in devices if device.type == "gpu"]
    for gpu in gpus:
        gpu.runtime["driver"] = opencl.driver_versions(shown)
    locate_tiles(gpus)
    refused = {gpu.name for gpu in shown if gpu.generation == _PONTE_VECCHIO and not _is_listed(gpu, gpus)}
    problems = [f"openvino: OpenVINO does not support {name} (Ponte Vecchio); use sycl:gpu" for name in sorted(refused)]
    return Devices(devices=devices, problems=problems)


def _is_listed(gpu: opencl.Gpu, devices: Sequence[Device]) -> bool:
    return any(device.description.startswith(gpu.name) for device in devices)


def locate_tiles(gpus: Sequence[Device]) -> None:
    """Adds its number to the location of each tile. OpenVINO gives all of a card's tiles the card's address."""
    for address in {gpu.location for gpu in gpus} - {""}:
        card = [gpu for gpu in gpus if gpu.location == address]
        # They come as GPU.0.0 and GPU.0.1 beside the whole card, or as devices of their own.
        tiles = [gpu for gpu in card if gpu.selector["device"].count(".") == 2] or card
        for number, tile in enumerate(tiles if len(card) > 1 else ()):
            tile.location = f"{address}/{number}"


def _describe(name: str) -> Device:
    def ask(key: str) -> Any:
        with suppress(RuntimeError, TypeError):
            return library.core().get_property(name, key)
        return ""

    kind, _, index = name.lower().partition(".")
    ours = f"openvino:gpu.{index or 0}" if kind == "gpu" else f"openvino:{name.lower()}"
    device = Device(
        name=ours,
        target=ours,
        type=kind,
        capabilities=[MODELS],
        description=ask("FULL_DEVICE_NAME").strip(),
        selector={"device": name},
        runtime={"openvino": library.module().get_version()},
    )
    if kind == "cpu":
        device.runtime["cpu"] = host.cpu_identity()
        return device
    device.runtime.update({key.lower(): str(value) for key in _DRIVER_FACTS if (value := ask(key))})
    device.runtime["device"] = device.description
    device.vendor_id = INTEL if "Intel" in device.description else 0
    device.device_id = int(ask("GPU_DEVICE_ID") or "0", 16)
    if kind == "gpu":
        device.capabilities.append(DEVICE_MEMORY)
        device.runtime["outputs"] = "isolated"  # A blob from without `outputs.isolate` is not safe to bind.
    device.limits.update({limit: size for limit, key in _LIMITS[kind].items() if (size := ask(key))})
    if kind == "npu":
        device.npu_platform = ask("DEVICE_ARCHITECTURE")
    # A driver that does not know the address gives zeros.
    if (pci := ask("DEVICE_PCI_INFO")) and any((pci.domain, pci.bus, pci.device, pci.function)):
        device.location = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.{pci.function:x}"
    return device
