"""Qualcomm's NPU (HTP). Without the hardware, its library is a compiler and an emulator."""

import ctypes
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

from cotile_proto.errors import CompileError, InvalidArgument
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Signature
from cotiled.drivers.ort.allowed import choice, flag, number
from cotiled.drivers.ort.providers.plugin import Plugin

_PRECISIONS = {CompileOptions.F16: "enable_htp_fp16_precision", CompileOptions.BF16: "htp_bf16_enable"}
#: The options that have named hardware to this process's compiler.
_aimed_by: set[str] = set()


class Qnn(Plugin):
    vendors = ()
    allows = MappingProxyType(
        {
            "backend_type": choice("htp"),
            "enable_htp_fp16_precision": flag,
            "enable_htp_spill_fill_buffer": flag,
            # It takes an architecture that it does not know for its default one, with only a warning.
            "htp_arch": choice("0", "68", "69", "73", "75", "79", "81"),
            "htp_bf16_enable": flag,
            "htp_graph_finalization_optimization_mode": choice("0", "1", "2", "3"),
            "htp_performance_mode": choice(
                "default",
                "burst",
                "sustained_high_performance",
                "high_performance",
                "balanced",
                "low_balanced",
                "high_power_saver",
                "power_saver",
                "low_power_saver",
                "extreme_power_saver",
            ),
            "offload_graph_io_quantization": flag,
            "qnn_context_priority": choice("low", "normal", "normal_high", "high"),
            "rpc_control_latency": number,
            "soc_model": number,
            "vtcm_mb": number,
        }
    )
    compiles = shares = True
    companions = "libQnn*"
    slots = 1

    def named(self, found: Sequence[Any]) -> list[tuple[Device, Any]]:
        for kind, description in (("NPU", "Qualcomm HTP"), ("CPU", "Qualcomm HTP, emulated on the CPU")):
            for each in found:
                if each.device.type.name == kind:
                    device = self.describe("", each)
                    device.type, device.description = "npu", description
                    if kind == "CPU":
                        device.vendor_id = device.device_id = 0
                    return [(device, each)]
        return []

    def honours(self, device: Device) -> set[str]:
        return {"f16", "bf16"}

    def precision(self, device: Device, options: CompileOptions) -> str:
        """The precision that it computes in. Only the emulator of no particular chip has 32-bit floats."""
        chosen = self.options(device, options, None)
        if chosen.get("htp_bf16_enable") == "1":
            return "bf16"
        return "f16" if device.vendor_id or chosen.get("soc_model", "0") != "0" else ""

    def takes(self, device: Device, options: CompileOptions, dimension: str) -> bool:
        return False

    def cannot_load_shared(self, device: Device) -> str:
        """Rules out shared contexts on the emulator, which refuses some and crashes on the others."""
        if device.vendor_id:
            return ""
        return "a shared context runs on a real HTP only; for QNN's emulator, compile each model or shape alone"

    def options(self, device: Device, options: CompileOptions, source: Signature | None) -> dict[str, str]:
        chosen = super().options(device, options, source)
        implied = {key: self.allows[key](key, value) for key, value in device.selector.items()}
        if options.precision in _PRECISIONS:
            implied[_PRECISIONS[options.precision]] = "1"
        for key, value in implied.items():
            if chosen.setdefault(key, value) != value:
                raise InvalidArgument(f"the option {key} contradicts the target or the precision; leave it out")
        if source is not None:
            _aim(chosen)
        chosen.pop("backend_type", None)
        return {**chosen, "backend_path": self._backend()}

    def _backend(self) -> str:
        backend = self.library.with_name("libQnnHtp.so")
        return str(backend) if backend.exists() else backend.name

    def why_no_nodes(self, device: Device) -> str:
        """Explains why it took no nodes. A backend that does not start shows in no other way."""
        try:
            ctypes.CDLL(self._backend())
        except OSError as error:
            reason = str(error).replace(f"{self.library.parent}/", "")
            return f"QNN's backend does not load ({reason}); put it beside the plugin, or reinstall cotile[qnn]"
        chip = "the compiler may not know this chip, or " if device.selector else ""
        return chip + super().why_no_nodes(device)

    def advice(self, message: str) -> str:
        if "Failed to finalize QNN graph" in message:
            return "the default HTP lacks some operators: name a chip, such as ort:qnn,htp_arch=73,soc_model=43"
        if "soc_model is not specified" in message:
            return "name a chip, such as ort:qnn,htp_arch=73,soc_model=43"
        return ""


def _aim(chosen: dict[str, str]) -> None:
    """Notes the hardware that a compile names, or refuses: the library keeps the last for the life of the process."""
    named = {key for key in ("htp_arch", "soc_model") if chosen.get(key, "0") != "0"}
    if "soc_model" not in named and _aimed_by - named:
        raise CompileError("QNN's compiler is still set to the hardware of an earlier compile; try again")
    _aimed_by.update(named)


PLUGIN = Qnn
