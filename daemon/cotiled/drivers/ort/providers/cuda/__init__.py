"""The CUDA provider of the onnxruntime-gpu wheel. Each GPU is one tile."""

import ctypes
import io
import re
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.hardware import NVIDIA
from cotile_proto.text import parse_bool
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Signature
from cotiled.drivers.common.reference import ort, plain_message
from cotiled.drivers.ort.allowed import choice, flag, number
from cotiled.drivers.ort.providers.base import Provider
from cotiled.drivers.ort.providers.cuda import listing

_INSTALL = f'run: pip install "onnxruntime-gpu[cuda,cudnn]=={ort.__version__}"'
#: CUDA 13 has no code for older GPUs.
_LEAST_CAPABILITY = {13: (7, 5)}


def _no_graph(name: str, value: str) -> str:
    if parse_bool(name, value):
        raise InvalidArgument(f"{name}: a CUDA graph needs the same addresses at every run; leave it out")
    return "0"


class Cuda(Provider):
    driver = "cuda"
    allows = MappingProxyType(
        {
            "arena_extend_strategy": choice("kNextPowerOfTwo", "kSameAsRequested"),
            "cudnn_conv1d_pad_to_nc1d": flag,
            "cudnn_conv_algo_search": choice("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
            "cudnn_conv_use_max_workspace": flag,
            "enable_cuda_graph": _no_graph,
            "fuse_conv_bias": flag,
            "gpu_mem_limit": number,
            "prefer_nhwc": flag,
            "sdpa_kernel": number,
            "tunable_op_enable": flag,
            "tunable_op_max_tuning_duration_ms": number,
            "tunable_op_tuning_enable": flag,
            "use_tf32": flag,
        }
    )

    def devices(self) -> list[Device]:
        gpus, supported, built_for = listing.gpus(), listing.cuda_version(), int(ort.cuda_version.partition(".")[0])
        if supported[0] < built_for:
            raise Unsupported(
                f"NVIDIA's driver supports CUDA {_dotted(supported)}, "
                f"and onnxruntime-gpu {ort.__version__} needs {built_for}; upgrade the driver"
            )
        self._add(ort.SessionOptions(), {"device_id": "0"})
        if not _cudnn_version():
            self.problems.append(f"without cuDNN, operators such as Conv will fail; {_INSTALL}")
        devices = []
        for gpu in gpus:
            if gpu.capability < (least := _LEAST_CAPABILITY.get(built_for, (0, 0))):
                self.problems.append(
                    f"GPU {gpu.ordinal} ({gpu.name}) has compute capability {_dotted(gpu.capability)}, "
                    f"and CUDA {built_for} needs {_dotted(least)}"
                )
            elif gpu.prohibited:
                self.problems.append(f"GPU {gpu.ordinal} ({gpu.name}) is in the compute mode PROHIBITED")
            else:
                devices.append(self._describe(gpu, supported))
        return devices

    def _describe(self, gpu: listing.Gpu, supported: tuple[int, int]) -> Device:
        name, release = f"ort:cuda.{gpu.ordinal}", listing.driver_release()
        return Device(
            name=name,
            target=name,
            type="gpu",
            description=gpu.name,
            provider=self.name,
            vendor_id=NVIDIA,
            device_id=gpu.pci_device_id,
            location=gpu.address,
            runtime={"onnxruntime": ort.__version__, "driver": f"{release} for CUDA {_dotted(supported)}".lstrip()},
            selector={"device_id": str(gpu.ordinal)},
            limits={"memory_bytes": gpu.memory_bytes},
            details={"compute_capability": _dotted(gpu.capability), "cudnn": _cudnn_version() or "missing"},
        )

    def honours(self, device: Device) -> set[str]:
        return {"f32"}

    def options(self, device: Device, options: CompileOptions, source: Signature | None) -> dict[str, str]:
        chosen = super().options(device, options, source)
        # Left alone, it multiplies float32 in TF32, with 10 bits of mantissa.
        if options.precision == CompileOptions.F32 and chosen.setdefault("use_tf32", "0") != "0":
            raise InvalidArgument("use_tf32 contradicts the precision f32; leave one of them out")
        return chosen

    def attach(self, session_options: Any, device: Device, options: dict[str, str]) -> None:
        self._add(session_options, {**options, **device.selector})

    def _add(self, session_options: Any, options: dict[str, str]) -> None:
        """Loads the provider and has it check its options. It makes no context before a session starts."""
        _preload()
        try:
            session_options.add_provider(self.name, options)
        except Exception as error:
            failure = re.search(r"CUDA failure .*?(?= ; GPU=)", str(error))
            cause = failure[0] if failure else _missing_library() or plain_message(error)
            raise Unsupported(f"{self.name} does not start: {cause}") from None


@cache
def _preload() -> None:
    """Loads NVIDIA's libraries from their wheels, where the system's loader does not look, or else from the system."""
    ort.set_default_logger_severity(3)  # At every session it warns that the provider is no plugin.
    with redirect_stdout(io.StringIO()):
        ort.preload_dlls()


def _missing_library() -> str:
    """Why the provider's library does not load, which onnxruntime only logs. Only call it after onnxruntime tried."""
    try:
        ctypes.CDLL(str(Path(ort.__file__).parent / "capi/libonnxruntime_providers_cuda.so"))
    except OSError as error:
        return f"{error}; {_INSTALL}"
    return ""


def _cudnn_version() -> str:
    """Empty if cuDNN is missing. The provider starts without it."""
    try:
        version = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    except OSError:
        return ""
    return f"{version // 10000}.{version % 10000 // 100}.{version % 100}"


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
