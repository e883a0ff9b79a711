"""Calls a driver's discovery, compiler or runtime, in a compile job or a worker. Each is imported when it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from cotile_proto.v1.model_pb2 import Device, Record
from cotile_proto.v1.status_pb2 import Devices
from cotiled.config.settings import Settings
from cotiled.drivers import driver_of
from cotiled.drivers.base import Driver

if TYPE_CHECKING:  # A worker has no need of onnx.
    from cotiled.drivers.common.job import Job, Unit


def discover(driver: str, settings: Settings) -> Devices:
    found: Devices = import_module(f"{__package__}.{driver}.discovery").discover(settings)
    return found


def compile_models(units: Sequence[Unit], job: Job) -> Record:
    record: Record = import_module(f"{__package__}.{driver_of(job.target.name)}.compiler").compile_models(units, job)
    return record


def open_driver(device: Device, settings: Settings) -> Driver:
    driver: Driver = import_module(f"{__package__}.{driver_of(device.name)}.runtime").open_driver(device, settings)
    return driver
