"""One OpenVINO device, in its worker."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from cotile_proto.errors import InvalidModel, NotFound
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Device, Record
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.drivers.base import Driver, Engine, MemoryInfo
from cotiled.drivers.memory import Memory
from cotiled.drivers.openvino import library
from cotiled.drivers.openvino.engine import OpenVinoEngine, is_out_of_memory
from cotiled.drivers.openvino.gpu_engine import GpuEngine
from cotiled.drivers.openvino.memory import GpuContext


def open_driver(device: Device, settings: Settings) -> Driver:
    # Listing the devices opens every plugin, which the CPU's worker has no need of.
    if device.type != "cpu" and device.selector["device"] not in (names := library.core().available_devices):
        raise NotFound(f"{device.name} has gone; OpenVINO now finds {listed(names)}. Check its driver")
    return {"cpu": OpenVinoDriver, "gpu": _GpuDriver, "npu": _NpuDriver}[device.type](device)


class OpenVinoDriver(Driver):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._core, self._name = library.core(), device.selector["device"]
        # On an accelerator, the next request is set up and queued while one runs.
        self.slots = host.usable_cores() if device.type == "cpu" else 2
        self.slots_are_cores = device.type == "cpu" and self.slots > 1

    def load(self, folder: Path, record: Record, seed: int | None = None) -> Engine:
        device = self.device
        if record.kind != Record.OPENVINO_BLOB:
            raise InvalidModel(f"{device.name} runs only what it compiled itself; load the source ONNX model")
        # An imported model reads its weights from this mapping but does not keep it alive: `open_model` does.
        blob = library.module().Tensor(np.memmap(folder / record.main, np.uint8, "c"), shared_memory=True)

        def open_model(contended: bool) -> Any:
            chosen = {} if device.type == "npu" else library.properties(device, record.options, record.precision)
            if device.type == "cpu":
                # A stream runs one request at a time, on its share of the threads.
                chosen["NUM_STREAMS"] = str(self.slots) if contended or record.batch.contended else "1"
                chosen["INFERENCE_NUM_THREADS"] = str(self.slots)
                chosen["ENABLE_CPU_PINNING"] = "NO"
            try:
                return self._core.import_model(blob, self._name, chosen)
            except RuntimeError as error:
                reason = library.plain_message(error)
                if is_out_of_memory(reason):
                    raise MemoryError(reason) from None
                raise InvalidModel(f"{device.name} cannot load the compiled model: {reason}") from None

        return self._engine(open_model, record)

    def _engine(self, open_model: Callable[[bool], Any], record: Record) -> Engine:
        transfers = None if self.device.type == "cpu" else self.transfers
        has_streams = self.slots_are_cores and not record.HasField("batch")  # A variant is loaded for one way to run.
        return OpenVinoEngine(open_model, record, transfers, has_streams=has_streams)


class _GpuDriver(OpenVinoDriver):
    has_memory = True
    # Its kernels read and write whole cache lines.
    alignment = 64

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._gpu = GpuContext(self._name)

    def _engine(self, open_model: Callable[[bool], Any], record: Record) -> Engine:
        return GpuEngine(open_model, record, self.transfers, self._gpu)

    def allocate(self, size: int) -> Memory:
        return self._gpu.allocate(size)

    def memory_info(self) -> MemoryInfo:
        held = self._core.get_property(self._name, "GPU_MEMORY_STATISTICS")
        used = sum(size for kind, size in held.items() if kind != "usm_host")
        return MemoryInfo(self._core.get_property(self._name, "GPU_DEVICE_TOTAL_MEM_SIZE"), used)

    def is_alive(self) -> bool:
        with suppress(Exception):
            self._gpu.zeros.read(0, seen := np.ones(4, np.uint8))
            return not seen.any()
        return False


class _NpuDriver(OpenVinoDriver):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        ov, self._probe = library.module(), None
        with suppress(RuntimeError):  # Without a compiler there is no probe.
            x = ov.opset13.parameter([4], ov.Type.f16)
            self._probe = self._core.compile_model(ov.Model([ov.opset13.add(x, x)], [x]), self._name)

    def memory_info(self) -> MemoryInfo | None:
        with suppress(RuntimeError):
            return MemoryInfo(
                *(self._core.get_property(self._name, f"NPU_DEVICE_{key}_MEM_SIZE") for key in ("TOTAL", "ALLOC"))
            )
        return None

    def is_alive(self) -> bool:
        with suppress(RuntimeError):
            return not self._probe or bool((self._probe.create_infer_request().infer(np.ones(4, "f2"))[0] == 2).all())
        return False
