"""Drivers, imported by name when they are needed.

A driver is a module or package here with two functions:

    discover(settings) -> Devices            called in a compile job
    open_driver(device, settings) -> Driver  called once, in the device's worker
"""

from importlib import import_module

from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.status_pb2 import Devices
from cotiled.config.settings import Settings
from cotiled.drivers.base import Driver


def discover(driver: str, settings: Settings) -> Devices:
    found: Devices = import_module(f"{__name__}.{driver}").discover(settings)
    return found


def open_driver(device: Device, settings: Settings) -> Driver:
    driver: Driver = import_module(f"{__name__}.{device.name.partition(':')[0]}").open_driver(device, settings)
    return driver
