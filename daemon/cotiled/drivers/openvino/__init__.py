"""OpenVINO's own runtime, for its CPU, GPU and NPU plugins."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidModel, NotFound
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Device, Record
from cotile_proto.v1.status_pb2 import Devices
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.drivers.base import Driver, Engine
from cotiled.drivers.openvino import library
from cotiled.drivers.openvino.engine import OpenVinoEngine

_INTEL = 0x8086
_DRIVER_FACTS = ("DEVICE_ARCHITECTURE", "GPU_UARCH_VERSION", "NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION")


def discover(settings: Settings) -> Devices:
    if find_spec("openvino") is None:
        return Devices()
    try:
        names = library.core().available_devices
    except (ImportError, OSError, RuntimeError) as error:
        reason = library.plain_message(error)
        return Devices(problems=[f"OpenVINO does not start ({reason}); install cotile[openvino] again"])
    return Devices(devices=[_describe(name) for name in names if name[:3] in ("CPU", "GPU", "NPU")])


def _describe(name: str) -> Device:
    def ask(key: str) -> Any:
        with suppress(RuntimeError, TypeError):
            return library.core().get_property(name, key)
        return ""

    kind, _, index = name.lower().partition(".")
    ours = f"openvino:gpu.{index or 0}" if kind == "gpu" else f"openvino:{name.lower()}"
    device = Device(
        name=ours,
        target=ours,
        type=kind,
        description=ask("FULL_DEVICE_NAME").strip(),
        selector={"device": name},
        runtime={"openvino": library.library().get_version()},
    )
    if kind == "cpu":
        device.runtime["cpu"] = host.cpu_identity()
        return device
    device.runtime.update({key.lower(): str(value) for key in _DRIVER_FACTS if (value := ask(key))})
    device.runtime["device"] = device.description
    device.vendor_id = _INTEL if "Intel" in device.description else 0
    device.device_id = int(ask("GPU_DEVICE_ID") or "0", 16)
    if kind == "npu":
        device.npu_platform = ask("DEVICE_ARCHITECTURE")
    if pci := ask("DEVICE_PCI_INFO"):
        device.location = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.{pci.function:x}"
    return device


def open_driver(device: Device, settings: Settings) -> Driver:
    # Listing the devices opens every plugin, which the CPU's worker has no need of.
    if device.type != "cpu" and device.selector["device"] not in (names := library.core().available_devices):
        raise NotFound(f"{device.name} has gone; OpenVINO now finds {listed(names)}. Check its driver")
    return OpenVinoDriver(device)


class OpenVinoDriver(Driver):
    def __init__(self, device: Device) -> None:
        self._device, self._core = device, library.core()
        self.lanes = host.usable_cores() if device.type == "cpu" else 1
        self.widens = self.lanes > 1

    def load(self, folder: Path, record: Record) -> Engine:
        device = self._device
        if record.kind != Record.OPENVINO_BLOB:
            raise InvalidModel(f"{device.name} runs only what it compiled itself; load the source ONNX model")
        # An imported model reads its weights from this mapping but does not keep it alive: `open_model` does.
        blob = library.library().Tensor(np.memmap(folder / record.main, np.uint8, "c"), shared_memory=True)

        def open_model(wide: bool) -> Any:
            chosen = {} if device.type == "npu" else library.properties(device, record.options, record.precision)
            if device.type == "cpu":
                # A stream runs one request at a time, on its share of the threads.
                chosen["NUM_STREAMS"] = "1" if wide else str(self.lanes)
                chosen["INFERENCE_NUM_THREADS"] = str(self.lanes)
                chosen["ENABLE_CPU_PINNING"] = "NO"
            try:
                return self._core.import_model(blob, device.selector["device"], chosen)
            except RuntimeError as error:
                reason = library.plain_message(error)
                raise InvalidModel(f"{device.name} cannot load the compiled model: {reason}") from None

        return OpenVinoEngine(open_model, widens=self.widens)
