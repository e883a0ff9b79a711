"""The driver for OpenVINO's own runtime, with its CPU, GPU and NPU plugins."""

from cotiled.drivers.spec import DriverSpec, Extra

SPEC = DriverSpec(
    extras={"openvino": Extra("openvino", "openvino")},
    narrows_integers=lambda _: True,
    compiles_variants=lambda device: device.type == "cpu",
)
