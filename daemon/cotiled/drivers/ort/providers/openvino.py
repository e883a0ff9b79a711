"""OpenVINO as an onnxruntime plugin: Intel's CPUs, GPUs and NPUs, and virtual NPUs to compile for."""

import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.hardware import INTEL
from cotile_proto.text import parse_bool
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Port, Range, Signature
from cotiled import host
from cotiled.drivers.common import npu, opencl
from cotiled.drivers.ort.allowed import checked, choice, number
from cotiled.drivers.ort.providers.plugin import Plugin

_PRECISIONS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16"}
#: What OpenVINO takes for no upper bound. The plugin has no other way to spell one.
_UNBOUNDED = 2**63 - 1


def _switch(name: str, value: str) -> str:
    return "YES" if parse_bool(name, value) else "NO"


class OpenVino(Plugin):
    #: OpenVINO's properties. Each may be given by itself, or inside the JSON of `load_config`.
    allows = MappingProxyType(
        {
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": number,
            "EXECUTION_MODE_HINT": choice("ACCURACY", "PERFORMANCE"),
            "INFERENCE_PRECISION_HINT": choice("f32", "f16", "bf16"),
            "MODEL_PRIORITY": choice("LOW", "MEDIUM", "HIGH"),
            "NPU_COMPILER_DYNAMIC_QUANTIZATION": _switch,
            "NPU_COMPILER_TYPE": choice("PLUGIN", "DRIVER", "PREFER_PLUGIN"),
            "NPU_QDQ_OPTIMIZATION": _switch,
            "NPU_TILES": number,
            "NPU_TURBO": _switch,
            "NUM_STREAMS": number,
            "PERFORMANCE_HINT": choice("LATENCY", "THROUGHPUT"),
        }
    )
    compiles = has_virtual = True
    companions = "libopenvino*"
    vendors = (INTEL,)
    # It does better with the graph as it was exported.
    optimization = CompileOptions.DISABLE

    def named(self, found: Sequence[Any]) -> list[tuple[Device, Any]]:
        offered = []
        for each in found:
            about = each.ep_metadata
            platform = about.get("npu_platform", "")
            suffix = f".{about.get('ov_device', each.device.type.name).lower()}"
            virtual = each.device.metadata.get("is_virtual") == "1"
            device = self.describe(f"{suffix}.{platform}" if virtual else suffix, each)
            device.npu_platform = platform
            device.description = about.get("FULL_DEVICE_NAME", f"{device.description} {platform}".strip())
            if device.type == "cpu":
                device.runtime["cpu"] = host.cpu_identity()
            elif device.type == "gpu":
                device.runtime["opencl_driver"] = opencl.driver_versions(opencl.gpus())
            able = about.get("OPTIMIZATION_CAPABILITIES", "FP16").split()
            honoured = [word for capability, word in _PRECISIONS.items() if capability in able]
            if about.get("weightless_support", "none") != "none":
                honoured.append("weightless")
            if device.type == "npu":
                honoured.append("host_compile")
            device.selector["honours"] = " ".join(honoured)
            offered.append((device, each))
        return sorted(offered, key=lambda pair: pair[0].name)

    def honours(self, device: Device) -> set[str]:
        return set(device.selector.get("honours", "").split())

    def takes(self, device: Device, options: CompileOptions, dimension: str) -> bool:
        return device.type != "npu" or dimension in options.bounds

    def options(self, device: Device, options: CompileOptions, source: Signature | None) -> dict[str, str]:
        given, section = dict(options.provider_options), device.type.upper()
        given.update(_section(given.pop("load_config", "{}"), section))
        properties = checked(f"provider options of {device.name}", given, self.allows)
        if options.precision:
            precision = CompileOptions.Precision.Name(options.precision).lower()
            if properties.setdefault("INFERENCE_PRECISION_HINT", precision) != precision:
                raise InvalidArgument("INFERENCE_PRECISION_HINT contradicts the precision; leave it out")
        elif device.type != "npu" and "INFERENCE_PRECISION_HINT" not in properties:
            # Left alone, it silently drops to 16 bits where the hardware has them.
            properties.setdefault("EXECUTION_MODE_HINT", "ACCURACY")
        if device.type == "cpu":
            properties["INFERENCE_NUM_THREADS"] = str(host.usable_cores())
        if source and options.host_compile:
            properties["NPU_COMPILATION_MODE"] = npu.HOST_COMPILE
        chosen = {"load_config": json.dumps({section: properties})} if properties else {}
        if source and (shapes := bounded_shapes(source.inputs, options.bounds, int(device.type == "npu"))):
            chosen["reshape_input"] = shapes
        return chosen

    def advice(self, message: str) -> str:
        if "VCL compiler loading failed" in message:
            return (
                "the plugin's wheel has no NPU compiler: install it by copying "
                "libopenvino_intel_npu_compiler*.so from Intel's archive of the same OpenVINO release into "
                "the plugin's folder; or, where there is an NPU, install intel-driver-compiler-npu "
                "(github.com/intel/linux-npu-driver) and set the option NPU_COMPILER_TYPE=DRIVER"
            )
        return npu.runtime_advice(message)


def _section(text: str, device: str) -> dict[str, str]:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or set(config) - {device} or not isinstance(config.get(device, {}), dict):
        raise InvalidArgument(f'load_config must be JSON of the form {{"{device}": {{"PROPERTY": "value"}}}}')
    return {key: str(value) for key, value in config.get(device, {}).items()}


def bounded_shapes(inputs: Sequence[Port], bounds: Mapping[str, Range], least: int) -> str:
    """Formats the bounds for `reshape_input`. Every range starts at `least`: sizes below a lower bound are served."""

    def spell(dim: Port.Dimension) -> str:
        if dim.name in bounds:
            return f"{least}..{bounds[dim.name].upper}"
        return str(dim.size) if dim.HasField("size") else f"0..{_UNBOUNDED}"

    bounded = [port for port in inputs if any(dim.name in bounds for dim in port.shape)]
    for port in bounded:
        if set(port.name) & set("[],"):
            raise Unsupported(f"OpenVINO cannot take bounds for an input called {port.name!r}; rename it")
    return ",".join(f"{port.name}[{','.join(map(spell, port.shape))}]" for port in bounded)


PLUGIN = OpenVino
