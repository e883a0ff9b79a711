"""Lists the devices of onnxruntime's providers."""

from cotile_proto.errors import Error
from cotile_proto.hardware import accelerator_vendors
from cotile_proto.v1.status_pb2 import Devices
from cotiled.config.settings import Settings
from cotiled.drivers.ort import providers
from cotiled.drivers.ort.providers.base import short_name
from cotiled.drivers.spec import DEVICE_MEMORY, MODELS


def discover(settings: Settings) -> Devices:
    """All but the CPU provider's devices. A provider that fails costs only its own."""
    found, vendors = Devices(), accelerator_vendors()
    for name in providers.installed(settings):
        try:
            devices = (provider := providers.named(name, settings)).devices()
        except (Error, ImportError, OSError, RuntimeError) as error:
            found.problems.append(f"ort:{short_name(name)}: {error}")
            continue
        for device in devices:
            device.capabilities.extend([MODELS, DEVICE_MEMORY] if provider.driver else [MODELS])
        found.devices.extend(devices)
        found.problems.extend(f"ort:{short_name(name)}: {why}" for why in provider.problems)
        if (
            all(device.virtual for device in devices)
            and not provider.problems
            and vendors.intersection(provider.vendors)
        ):
            found.problems.append(f"ort:{short_name(name)}: it does not find this host's GPU or NPU; check the driver")
    return found
