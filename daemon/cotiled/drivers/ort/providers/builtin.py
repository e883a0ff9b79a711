"""The providers that are built into the installed onnxruntime, such as CUDA's."""

from typing import Any

from cotile_proto.v1.model_pb2 import Device
from cotiled.drivers.common.reference import ort
from cotiled.drivers.ort import allowed
from cotiled.drivers.ort.providers.base import Provider, short_name

_CUDA_ALLOWS: dict[str, allowed.Kind] = {
    "arena_extend_strategy": allowed.choice("kNextPowerOfTwo", "kSameAsRequested"),
    "cudnn_conv1d_pad_to_nc1d": allowed.flag,
    "cudnn_conv_algo_search": allowed.choice("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "cudnn_conv_use_max_workspace": allowed.flag,
    "gpu_mem_limit": allowed.number,
    "prefer_nhwc": allowed.flag,
    "use_tf32": allowed.flag,
}


class BuiltIn(Provider):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.allows = _CUDA_ALLOWS if name == "CUDAExecutionProvider" else {}

    def devices(self) -> list[Device]:
        devices = []
        for index, found in enumerate(each for each in ort.get_ep_devices() if each.ep_name == self.name):
            ordinal = found.ep_options.get("device_id", str(index))
            devices.append(device := self.describe(f".{ordinal}", found))
            device.selector["device_id"] = ordinal
        if devices:
            return devices
        # Most cannot list their hardware. Their default device is tried when a model is compiled for it.
        name = f"ort:{short_name(self.name)}.0"
        kind = "gpu" if short_name(self.name) in ("cuda", "tensorrt", "migraphx", "webgpu") else "cpu"
        runtime = {"onnxruntime": ort.__version__}
        return [Device(name=name, target=name, type=kind, provider=self.name, runtime=runtime)]

    def attach(self, session_options: Any, device: Device, options: dict[str, str]) -> None:
        session_options.add_provider(self.name, {**options, **device.selector})
