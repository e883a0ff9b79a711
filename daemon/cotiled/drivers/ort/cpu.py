"""The CPU provider's devices. They are known without onnxruntime, so the default device needs no discovery."""

import re
from collections.abc import Mapping

from cotile_proto.errors import InvalidArgument
from cotile_proto.v1.model_pb2 import Device
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.drivers.spec import MODELS

PROVIDER = "CPUExecutionProvider"
_NAME = "ort:cpu"


def tiles(settings: Settings, installed: Mapping[str, str]) -> list[Device]:
    count, groups = settings.cpu_tiles, host.core_groups()
    if count > len(groups):
        raise InvalidArgument(f"cpu_tiles: {count} tiles need as many cores, and the daemon may use {len(groups)}")
    runtime = {name: version for name, version in installed.items() if re.fullmatch("onnxruntime(_gpu)?", name)}
    runtime["cpu"] = host.cpu_identity()
    devices = []
    for index in range(count):
        part = groups[index * len(groups) // count : (index + 1) * len(groups) // count]
        tile = Device(name=_NAME, target=_NAME, type="cpu", provider=PROVIDER, runtime=runtime, capabilities=[MODELS])
        tile.description = f"onnxruntime on {min(len(part), host.usable_cores())} of the CPU's cores"
        if count > 1:
            tile.name = f"{_NAME}.{index}"
            tile.cores.extend(cpu for group in part for cpu in group)
        devices.append(tile)
    return devices
