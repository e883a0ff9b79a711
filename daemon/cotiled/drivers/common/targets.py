"""Picks a device, or a target to compile for. The front imports this, so it imports no vendor library."""

import re
from collections.abc import Sequence

from cotile_proto.errors import InvalidArgument, NotFound, Unsupported
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import CompileOptions, Device
from cotiled import drivers

_TYPES = ("cpu", "gpu", "npu")
_FILTERS = ("type", "id", "npu_platform")
_KEYS = (
    *_FILTERS,
    *(key for name in drivers.NAMES for keys in drivers.spec(name).cross_compiling.values() for key in keys),
)


def select(spec: str, devices: Sequence[Device], *, compiling: bool) -> Device:
    """Returns a copy of the one device that `spec` names. The syntax is NAME[,KEY=VALUE]...

        ort:qnn,htp_arch=73,soc_model=43
        ort:openvino,type=npu,id=B03E

    NAME is a device's name, or its start up to a dot: `ort:openvino` covers `ort:openvino.npu`.
    `ort:` may be left out. Without keys, a whole name means that device alone. The keys are:

        type          cpu, gpu or npu
        id            the PCI device id, in hexadecimal: B03E, 0xb03e and 0x00B03E are one. So is 45118:
                      plain digits that match nothing as hexadecimal are read as decimal
        npu_platform  an Intel NPU generation, such as 5010
        htp_arch      with soc_model, the Qualcomm hardware to compile for

    Where a physical and a virtual device both match, running takes the physical one and `compiling`
    the virtual one. Any other ambiguity is an error. The result's `target` selects it again.
    """
    name, keys = _parse(spec)
    found = [device for device in devices if f"{device.name}.".startswith(f"{name}.")]
    if not any(key in keys for key in _FILTERS):
        found = [device for device in found if device.name == name] or found
    if "type" in keys:
        found = [device for device in found if device.type == keys["type"]]
    if "npu_platform" in keys:
        found = [device for device in found if device.npu_platform.lower() == keys["npu_platform"]]
    if "id" in keys:
        readings = ([device for device in found if device.device_id == id_] for id_ in _ids(keys["id"]))
        found = next(filter(None, readings), [])
    if not found:
        raise NotFound(f"no device matches {spec!r}; the devices are {_listing(devices)}")
    if not compiling and all(device.virtual for device in found):
        raise Unsupported(
            f"{spec!r} matches only virtual devices, which can be compiled for and cannot run; "
            f"those that run are {_listing([device for device in devices if not device.virtual])}"
        )
    if not compiling or len({(device.type, device.device_id) for device in found}) == 1:
        found = [device for device in found if device.virtual == compiling] or found
    if len(found) > 1:
        raise InvalidArgument(f"{spec!r} matches several devices; name one of {_listing(found)}")
    return _aimed(found[0], {key: value for key, value in keys.items() if key not in _FILTERS})


def taints_job(targets: Sequence[Device], options: CompileOptions) -> bool:
    """Whether the process that compiled for these must be replaced before it takes another job.

    QNN's library remembers the hardware that it last compiled for, and takes it for its default.
    """
    return any(
        key in target.selector or key in options.provider_options
        for target in targets
        for key in _cross_compiling(target)
    )


def _cross_compiling(device: Device) -> Sequence[str]:
    return drivers.spec_of(device).cross_compiling.get(device.provider, ())


def _parse(spec: str) -> tuple[str, dict[str, str]]:
    name, *pairs = (part.strip() for part in spec.lower().split(","))
    keys: dict[str, str] = {}
    for pair in pairs:
        key, _, value = (part.strip() for part in pair.partition("="))
        if key not in _KEYS or key in keys or not value:
            raise InvalidArgument(
                f"cannot read {pair!r} in {spec!r}: after the name comes KEY=VALUE, "
                f"once at most for each of {listed(_KEYS)}"
            )
        keys[key] = value
    if keys.get("type", "cpu") not in _TYPES:
        raise InvalidArgument(f"type: {keys['type']!r} is not one of {listed(_TYPES)}")
    return drivers.full_name(name), keys


def _ids(text: str) -> list[int]:
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,16}", text):
        raise InvalidArgument(f"id: {text!r} is not a device id such as B03E or 0xb03e")
    return [int(text, 16), *([int(text)] if text.isdigit() else [])]


def _aimed(device: Device, keys: dict[str, str]) -> Device:
    aimed = Device()
    aimed.CopyFrom(device)
    for key, value in sorted(keys.items()):
        if key not in _cross_compiling(device):
            raise InvalidArgument(f"{device.name} has no {key}; leave it out")
        if not re.fullmatch(r"[0-9]{1,9}", value):
            raise InvalidArgument(f"{key}: {value!r} is not a whole number")
        aimed.selector[key] = str(int(value))
        aimed.target += f",{key}={int(value)}"
    return aimed


def _listing(devices: Sequence[Device]) -> str:
    def show(device: Device) -> str:
        facts = (
            "virtual" if device.virtual else "",
            f"id={device.device_id:04X}" if device.device_id else "",
            f"npu_platform={device.npu_platform}" if device.npu_platform else "",
        )
        return f"{device.name} ({', '.join(filter(None, facts))})" if any(facts) else device.name

    return ", ".join(map(show, devices)) or "none"
