"""A program that prints the devices which the runtime shows in its environment."""

import ctypes
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import dpctl
from dpctl.utils import intel_device_info

from cotiled.drivers.sycl.listing import MARK, Found

_PCI_PROPERTIES_TYPE = 0x10008


class _PciProperties(ctypes.Structure):
    """Level Zero's ze_pci_ext_properties_t."""

    _fields_ = (
        ("type", ctypes.c_uint32),
        ("next", ctypes.c_void_p),
        ("address", ctypes.c_uint32 * 4),
        ("speed", ctypes.c_int64 * 2),
    )


def _roots() -> Iterator[Found]:
    for number, platform in enumerate(dpctl.get_platforms()):
        devices = platform.get_devices()
        addresses = _pci_addresses(len(devices)) if platform.backend.name == "level_zero" else {}
        for position, device in enumerate(devices):
            yield Found(
                platform=number,
                backend=device.backend.name,
                type=device.device_type.name,
                name=device.name,
                vendor=device.vendor,
                driver_version=device.driver_version,
                device_id=intel_device_info(device).get("device_id", 0) if device.is_gpu else 0,
                pci_address=addresses.get(position, ""),
                tiles=_count_tiles(device) if device.is_gpu else 0,
            )


def _count_tiles(device: Any) -> int:
    try:
        return len(device.create_sub_devices(partition="numa"))
    except dpctl.SyclSubDeviceCreationError:
        return 0


def _pci_addresses(count: int) -> dict[int, str]:
    """By position, for the one Level Zero driver that has `count` devices. dpctl does not give them."""
    try:
        loader = ctypes.CDLL("libze_loader.so.1")
        get_properties = loader.zeDevicePciGetPropertiesExt
    except (OSError, AttributeError):
        return {}
    loader.zeInit(1)  # GPUs only
    drivers = [_handles(loader.zeDeviceGet, driver) for driver in _handles(loader.zeDriverGet)]
    matching = [devices for devices in drivers if len(devices) == count]
    addresses = {}
    for position, device in enumerate(matching[0] if len(matching) == 1 else ()):
        properties = _PciProperties(_PCI_PROPERTIES_TYPE)
        if get_properties(device, ctypes.byref(properties)) == 0:
            addresses[position] = "{:04x}:{:02x}:{:02x}.{:x}".format(*properties.address)
    return addresses


def _handles(get: Any, *owner: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    """Level Zero gives a list in two calls: its length, then its items."""
    count = ctypes.c_uint32()
    get(*owner, ctypes.byref(count), None)
    handles = (ctypes.c_void_p * count.value)()
    return [] if get(*owner, ctypes.byref(count), handles) else [ctypes.c_void_p(each) for each in handles]


if __name__ == "__main__":
    print(MARK + json.dumps([asdict(root) for root in _roots()]), flush=True)
