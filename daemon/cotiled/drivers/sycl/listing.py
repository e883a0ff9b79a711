"""Which devices the runtime is shown, and what cotile calls them. Nothing here touches the runtime."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from cotile_proto.hardware import AMD, INTEL, NVIDIA
from cotile_proto.v1.model_pb2 import Device
from cotiled.drivers.spec import DEVICE_MEMORY, KERNELS, MODELS
from cotiled.drivers.sycl.selector import VARIABLE, Selector

#: Precedes the probe's answer.
MARK = "cotile-devices:"

_MASK, _HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"
# The runtime takes v2 if either of these asks for it.
_USE_V2 = ("SYCL_UR_USE_LEVEL_ZERO_V2", "UR_LOADER_USE_LEVEL_ZERO_V2")
#: Level Zero is given no driver to load, so that one that crashes spares the CPU.
CPU_ONLY = {VARIABLE: "*:cpu", "ZE_ENABLE_ALT_DRIVERS": os.devnull}
# The back-ends that load SPIR-V, the better last.
_BACKENDS = ("opencl", "level_zero")
_VENDORS = {"Intel": INTEL, "Advanced Micro Devices": AMD, "NVIDIA": NVIDIA}


@dataclass(frozen=True)
class Found:
    """A root device, as one platform of the runtime shows it."""

    platform: int
    backend: str
    type: str
    name: str = ""
    vendor: str = ""
    driver_version: str = ""
    device_id: int = 0
    pci_address: str = ""
    #: How many tiles it divides into; 0 if it is one itself.
    tiles: int = 0
    limits: Mapping[str, int] = field(default_factory=dict)
    details: Mapping[str, str] = field(default_factory=dict)
    #: Why it could not be described. It keeps its place, since masks go by position.
    failure: str = ""


def environment(inherited: Mapping[str, str], adapter: str, cpu_runtime: str) -> dict[str, str]:
    """The environment in which the runtime shows every device that the daemon may use."""
    result = dict(inherited)
    # A narrower selector would renumber the GPUs, and no mask could then be told from a position.
    # `devices` applies the inherited one.
    result[VARIABLE] = "*:*"
    # dpctl says why a call failed nowhere but on standard error, and only when asked to.
    result.setdefault("DPCTL_VERBOSITY", "warning")
    if adapter != "auto":
        result.update(dict.fromkeys(_USE_V2, "1" if adapter == "v2" else "0"))
    # A site's own copy of the CPU runtime would share our libraries, whatever its version.
    theirs = inherited.get("OCL_ICD_FILENAMES", "").split(":")
    libraries = [*(each for each in theirs if PurePath(each).name != PurePath(cpu_runtime).name), cpu_runtime]
    result["OCL_ICD_FILENAMES"] = ":".join(dict.fromkeys(filter(None, libraries)))
    if entries := _mask_entries(inherited):
        # A mask means what it does under the hierarchy that it was written for. Its order is not promised
        # to be that of the devices, so it is put in theirs.
        result[_MASK] = ",".join(".".join(map(str, entry)) for entry in entries)
        result.setdefault(_HIERARCHY, "COMPOSITE" if "." in result[_MASK] else "FLAT")
    else:
        result[_HIERARCHY] = "FLAT"
    return result


def pinned(environment: Mapping[str, str], device: Device) -> dict[str, str]:
    """The environment in which the runtime shows this device alone."""
    if device.type == "cpu":
        return {**environment, **CPU_ONLY}
    return {**environment, VARIABLE: "*:gpu", _MASK: device.selector["mask"], _HIERARCHY: device.selector["hierarchy"]}


def devices(
    found: Sequence[Found], environment: Mapping[str, str], versions: Mapping[str, str], selector: str = ""
) -> list[Device]:
    """The CPU, then each GPU tile, of those that the runtime showed in `environment` and that `selector` selects."""
    selection = Selector(selector)

    def wanted(root: Found, tile: int = 0) -> bool:
        peers = (each for each in found if each.backend == root.backend)
        index = next(position for position, each in enumerate(peers) if each is root)
        return not root.failure and selection.selects(root.backend, root.type, index, tile)

    def describe(name: str, root: Found) -> Device:
        return Device(
            name=name,
            target=name,
            type=root.type,
            capabilities=[MODELS, KERNELS, DEVICE_MEMORY],
            description=root.name.strip(),
            vendor_id=next((number for word, number in _VENDORS.items() if word in root.vendor), 0),
            device_id=root.device_id,
            runtime={**versions, root.backend: root.driver_version},
            selector={"backend": root.backend},
            limits=root.limits,
            details=root.details,
        )

    listed = [describe("sycl:cpu", cpu) for cpu in _best_platform(found, "cpu", wanted)[:1]]
    tiles = _tiles(_best_platform(found, "gpu", wanted), environment)
    chosen = ((root, mask, tile) for root, mask, tile in tiles if wanted(root, int(mask.partition(".")[2] or 0)))
    for number, (root, mask, tile) in enumerate(chosen):
        device = describe(f"sycl:gpu.{number}", root)
        device.selector.update(mask=mask, hierarchy=environment[_HIERARCHY])
        if root.pci_address:
            device.location = root.pci_address if tile is None else f"{root.pci_address}/{tile}"
        listed.append(device)
    return listed


def _mask_entries(environment: Mapping[str, str]) -> list[tuple[int, ...]]:
    """Each is (root,) or (root, tile)."""
    entries = re.findall(r"-?\d+(?:\.\d+)*", environment.get(_MASK, ""))
    return sorted({tuple(map(int, entry.split("."))) for entry in entries})


def _best_platform(found: Sequence[Found], kind: str, wanted: Callable[[Found, int], bool]) -> list[Found]:
    """Picks the one platform to list devices from: each back-end and adapter shows the same hardware again."""
    platforms: dict[int, list[Found]] = {}
    for each in found:
        if each.type == kind and each.backend in _BACKENDS:
            platforms.setdefault(each.platform, []).append(each)
    useful = (
        roots
        for roots in platforms.values()
        if any(wanted(each, tile) for each in roots for tile in range(each.tiles or 1))
    )
    return max(useful, key=lambda roots: (_BACKENDS.index(roots[0].backend), len(roots)), default=[])


def _tiles(roots: Sequence[Found], environment: Mapping[str, str]) -> Iterator[tuple[Found, str, int | None]]:
    """Each tile's root, the mask that shows it alone, and its number on its card where that can be told."""
    entries = _mask_entries(environment) or [(index,) for index in range(len(roots))]
    indices = sorted({entry[0] for entry in entries if entry[0] >= 0})
    for position, (index, root) in enumerate(zip(indices, roots, strict=False)):
        named = sorted({entry[1] for entry in entries if entry[0] == index and len(entry) > 1})
        tiles = range(root.tiles) if (index,) in entries else named
        if environment[_HIERARCHY] == "COMPOSITE" and tiles:
            yield from ((root, f"{index}.{tile}", tile) for tile in tiles)
        else:
            card = [other for other, each in enumerate(roots) if each.pci_address == root.pci_address]
            yield root, str(index), card.index(position) if len(card) > 1 else None
