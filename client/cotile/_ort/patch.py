"""What `cotile exec` puts in onnxruntime's namespace."""

import os
import sys
from functools import cache
from typing import Any, NoReturn

from cotile._api.client import connect
from cotile._discovery.options import EXEC_BATCHING, resolve
from cotile._ort import session
from cotile._ort.binding import IOBinding
from cotile._ort.errors import translated
from cotile._ort.session import CPU
from cotile_proto.errors import Unsupported


class InferenceSession(session.InferenceSession):
    __module__ = "cotile._pickles"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if os.environ.get(EXEC_BATCHING):
            keywords.setdefault("batching", True)
        super().__init__(*arguments, **keywords)

    @classmethod
    def _from_initialized_c_session(cls, _session: object) -> NoReturn:
        """onnxruntime calls this for a session that it has made by itself, from a package."""
        raise translated(
            Unsupported("`cotile exec` cannot serve ModelPackageContext; give InferenceSession the folder")
        )


def _on_the_cpu(device: dict[str, Any]) -> bool:
    """Whether the device computes on the CPU. An NPU of no vendor is an emulator."""
    return bool(device["type"] == "cpu" or (device["type"] == "npu" and not device["vendor_id"]))


@cache
def _devices() -> list[tuple[str, str]]:
    """Providers and types, the one to prefer first. One that only emulates on the CPU comes after the CPU's."""
    with connect() as client:
        if resolve({}).device:
            device = client._worker().device
            return [(device.provider, device.type)]
        devices = [device for device in client.devices() if device["provider"] and not device["virtual"]]
    devices.sort(key=lambda device: (_on_the_cpu(device), device["provider"] != CPU))
    return [(device["provider"], device["type"]) for device in devices] or [(CPU, "cpu")]


def get_available_providers() -> list[str]:
    return list(dict.fromkeys([*(provider for provider, _ in _devices() if provider), CPU]))


def get_device() -> str:
    return _devices()[0][1].upper()


def patch(onnxruntime: Any) -> None:
    """Replaces the names in each of onnxruntime's modules that has them."""
    for ours in (InferenceSession, IOBinding, get_available_providers, get_device):
        theirs = getattr(onnxruntime, name := ours.__name__, None)
        for path, module in list(sys.modules.items()):
            if theirs and path.partition(".")[0] == "onnxruntime" and getattr(module, name, None) is theirs:
                setattr(module, name, ours)
