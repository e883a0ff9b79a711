"""One OpenVINO device, in its worker."""

from pathlib import Path
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidModel, NotFound
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Device, Record
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.drivers.base import Driver, Engine
from cotiled.drivers.openvino import library
from cotiled.drivers.openvino.engine import OpenVinoEngine


def open_driver(device: Device, settings: Settings) -> Driver:
    # Listing the devices opens every plugin, which the CPU's worker has no need of.
    if device.type != "cpu" and device.selector["device"] not in (names := library.core().available_devices):
        raise NotFound(f"{device.name} has gone; OpenVINO now finds {listed(names)}. Check its driver")
    return OpenVinoDriver(device)


class OpenVinoDriver(Driver):
    def __init__(self, device: Device) -> None:
        self._device, self._core = device, library.core()
        self.slots = host.usable_cores() if device.type == "cpu" else 1
        self.slots_are_cores = self.slots > 1

    def load(self, folder: Path, record: Record, seed: int | None = None) -> Engine:
        device = self._device
        if record.kind != Record.OPENVINO_BLOB:
            raise InvalidModel(f"{device.name} runs only what it compiled itself; load the source ONNX model")
        # An imported model reads its weights from this mapping but does not keep it alive: `open_model` does.
        blob = library.module().Tensor(np.memmap(folder / record.main, np.uint8, "c"), shared_memory=True)

        def open_model(contended: bool) -> Any:
            chosen = {} if device.type == "npu" else library.properties(device, record.options, record.precision)
            if device.type == "cpu":
                # A stream runs one request at a time, on its share of the threads.
                chosen["NUM_STREAMS"] = str(self.slots) if contended else "1"
                chosen["INFERENCE_NUM_THREADS"] = str(self.slots)
                chosen["ENABLE_CPU_PINNING"] = "NO"
            try:
                return self._core.import_model(blob, device.selector["device"], chosen)
            except RuntimeError as error:
                reason = library.plain_message(error)
                raise InvalidModel(f"{device.name} cannot load the compiled model: {reason}") from None

        return OpenVinoEngine(open_model, record, has_streams=self.slots_are_cores)
