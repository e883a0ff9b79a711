"""What an execution provider must tell us. A provider's own file overrides what is particular to it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from cotile_proto.hardware import AMD, INTEL, NVIDIA
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Signature
from cotiled.drivers.common.reference import ort
from cotiled.drivers.ort import allowed
from cotiled.drivers.ort.cpu import PROVIDER

CPU = PROVIDER


def short_name(provider: str) -> str:
    """As in a device's name: "qnn" for QNNExecutionProvider."""
    return provider.lower().removesuffix("executionprovider")


class Provider:
    """The base class of providers. Its defaults describe the CPU provider."""

    #: The provider options that a client may set.
    allows: Mapping[str, allowed.Kind] = MappingProxyType({})
    #: It turns its nodes into EPContext nodes.
    compiles = False
    #: Several models can share their weights in one of its contexts.
    shares = False
    #: The optimisation that suits a model before it compiles it.
    optimization = CompileOptions.BASIC
    slots = 2
    #: Nothing else may touch it during a run, not even a load or an unload.
    exclusive = False
    #: The module in drivers/ort with its `DRIVER`, if it gives buffers in device memory.
    driver = ""
    #: The PCI vendors of its hardware. On a host with none of that, it is no problem that it has no device.
    vendors: tuple[int, ...] = (AMD, INTEL, NVIDIA)

    def __init__(self, name: str = CPU) -> None:
        self.name = name
        #: After `devices`: the hardware that it has left out, and why.
        self.problems: list[str] = []

    @property
    def loads_only_in_worker(self) -> bool:
        """Whether a compile job has nothing to do on its device, and so leaves that alone."""
        return self.name != CPU and not self.compiles

    def devices(self) -> list[Device]:
        return []

    def honours(self, device: Device) -> set[str]:
        """Which of "weightless", "host_compile" and the precisions ("f16", ...) it can be asked for."""
        return set()

    def precision(self, device: Device, options: CompileOptions) -> str:
        """What it computes in with these options, where that is not the model's own choice."""
        return CompileOptions.Precision.Name(options.precision).lower() if options.precision else ""

    def takes(self, device: Device, options: CompileOptions, dimension: str) -> bool:
        """Whether it can compile a model in which this dimension is not fixed."""
        return True

    def cannot_load_shared(self, device: Device) -> str:
        """Why the device must not be given a context that several models share; empty if it may."""
        return ""

    def options(self, device: Device, options: CompileOptions, source: Signature | None) -> dict[str, str]:
        """Its provider options. `source` is that of the model to compile, and None for a load."""
        return allowed.checked(f"provider options of {device.name}", options.provider_options, self.allows)

    def attach(self, session_options: Any, device: Device, options: dict[str, str]) -> None:
        """Makes sessions with these options use the device. They all use the CPU for what is left."""

    def advice(self, message: str) -> str:
        """The way out of one of its errors, if we know one."""
        return ""

    def why_no_nodes(self, device: Device) -> str:
        """The likely cause, and the way out, when it has left every node to the CPU."""
        return "it supports none of the model's nodes; use ort:cpu"

    def describe(self, suffix: str, found: Any) -> Device:
        """The Device for one of onnxruntime's OrtEpDevices."""
        hardware, name = found.device, f"ort:{short_name(self.name)}{suffix}"
        kind = hardware.type.name.lower()
        return Device(
            name=name,
            target=name,
            type=kind,
            description=hardware.metadata.get("Description") or f"{hardware.vendor} {kind.upper()}".strip(),
            provider=self.name,
            virtual=hardware.metadata.get("is_virtual") == "1",
            vendor_id=hardware.vendor_id,
            device_id=hardware.device_id,
            location=hardware.metadata.get("pci_bus_id", ""),
            runtime={"onnxruntime": ort.__version__},
        )
