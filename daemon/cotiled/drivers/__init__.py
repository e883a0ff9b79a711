"""The registry of drivers.

A driver is a folder here, and a name in `NAMES`. The rest of the daemon reaches it through this module and `loader`:

    __init__.py   SPEC, a DriverSpec                            in the front: no vendor library
    discovery     discover(settings) -> Devices                 in a compile job
    compiler      compile_models(units, job) -> Record          in a compile job, if it runs models
    runtime       open_driver(device, settings) -> Driver       once, in the device's worker
"""

from importlib import import_module

from cotile_proto.v1.model_pb2 import Device
from cotiled.drivers.spec import DriverSpec

NAMES = ("ort", "openvino", "sycl")
#: The device of a client that names none. A device's name without a driver means this one's driver.
DEFAULT_DEVICE = "ort:cpu"


def driver_of(device: str) -> str:
    return full_name(device).partition(":")[0]


def full_name(device: str) -> str:
    """A device's name in its normal form, DRIVER:DEVICE."""
    name = device.strip().lower()
    return name if ":" in name or not name else f"{DEFAULT_DEVICE.partition(':')[0]}:{name}"


def spec(driver: str) -> DriverSpec:
    found: DriverSpec = import_module(f"{__name__}.{driver}").SPEC
    return found


def spec_of(device: Device) -> DriverSpec:
    return spec(driver_of(device.name))
