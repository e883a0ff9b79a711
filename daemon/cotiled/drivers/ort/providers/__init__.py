"""Execution providers. Each is imported when a device needs it, so the CPU's worker loads none."""

from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.status_pb2 import Devices
from cotiled.drivers.ort.providers.base import Provider
from cotiled.settings import Settings


def provider_of(device: Device, settings: Settings) -> Provider:
    return Provider()


def discover(settings: Settings) -> Devices:
    return Devices()
