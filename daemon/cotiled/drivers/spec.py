"""What a driver declares of itself. The front reads this, and loads none of the driver's libraries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cotile_proto.v1.model_pb2 import CompileOptions, Device
from cotiled.config.settings import Settings

#: The capabilities that a device may list.
MODELS, KERNELS, DEVICE_MEMORY = "models", "kernels", "device_memory"
#: In the error of a driver that cannot build a program, and the build option that asks for the other generator.
CANNOT_BUILD, USE_TRANSLATOR = "cannot build this SPIR-V module", "-spirv-generator=translator"


class Extra(NamedTuple):
    """An extra of cotile's, and the package by which it is known to be installed."""

    name: str
    package: str


@dataclass(frozen=True)
class DriverSpec:
    #: The extras that its devices need, by how their names begin. It has no devices without the one under its own name.
    extras: Mapping[str, Extra] = field(default_factory=dict)
    #: Whether its devices stand for onnxruntime's execution providers.
    has_providers: bool = False
    #: The devices that are known without asking a library. It gets the installed packages' versions.
    builtin_devices: Callable[[Settings, Mapping[str, str]], list[Device]] = lambda _settings, _versions: []
    #: Whether a dimension's bounds change what is compiled for the device.
    compiles_for_bounds: Callable[[Device], bool] = lambda _: True
    #: Whether its compiler has to open the device itself, which is an accelerator.
    compiles_on_device: Callable[[Device], bool] = lambda device: device.type != "cpu" and not device.virtual
    #: Whether these options have its compiler open the device all the same, to time launches.
    tunes: Callable[[CompileOptions], bool] = lambda _: False
    #: Whether it compiles models to SPIR-V, so that the result depends on the generator and on `lts`.
    generates_spirv: bool = False
    #: Whether the device gains by variants for selective batching that are compiled like models, weights and all.
    compiles_variants: Callable[[Device], bool] = lambda _: False
    #: Whether the device computes 64-bit integers in 32 bits.
    narrows_integers: Callable[[Device], bool] = lambda _: False
    #: Whether a seed gives the device's random operators the sequences that they have in onnxruntime.
    takes_seeds: Callable[[Device], bool] = lambda _: False
    #: By provider: the keys of a target that aim its compiler at other hardware than it runs on.
    cross_compiling: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: By provider: the options that it needs to open a package's variant without cotile.
    package_options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def opens_device(self, device: Device, options: CompileOptions) -> bool:
        """Whether a compile with these options opens an accelerator."""
        return self.compiles_on_device(device) or (device.type != "cpu" and self.tunes(options))
