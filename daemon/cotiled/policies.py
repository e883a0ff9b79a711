"""The safety policies. Both are off by default, and neither implies the other.

`lts` is for the long-term-servicing branches of Intel's GPU stack:

1. They advertise a blocking free and ignore it. So every queue drains before anything is freed.
2. They reject the output of LLVM's SPIR-V back-end. So the Khronos translator makes the SPIR-V, with a
   fixed list of extensions, and a module from that back-end is refused.
3. They cannot compile bfloat16 in kernels. So it is refused.
4. They miscompile strided reads in reductions. So drivers get dense inputs only. This one needs no
   switch: the input binding makes every strided view dense, in every profile.

`sync_each_submission` is for a tile so oversubscribed that the tail of a submission can be dropped:

5. Each submission completes before the tile takes the next. On an accelerator, loads and transfers are submissions.

Under either policy:

6. One driver holds a physical GPU tile at a time. A compile job that opens the device has it to itself.
"""

import math
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from cotile_proto.errors import PolicyError
from cotile_proto.v1.model_pb2 import Device
from cotiled.config.settings import Settings

Action = Callable[[], object]
T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

_LLVM_BACK_END = 43  # Its number in the registry of SPIR-V generators.
_LTS_EXTENSIONS = ("SPV_EXT_relaxed_printf_string_address_space", "SPV_EXT_shader_atomic_float_add")


class Fences(Protocol[T_contra]):
    """The ways in which a tile can wait."""

    def after_tasks(self, tasks: Iterable[T_contra], action: Action) -> None: ...

    def after_all_work(self, action: Action, client: int) -> None: ...

    def after_seconds(self, seconds: float, action: Action) -> Action:
        """Sets a timer, and returns what cancels it."""


def release(
    settings: Settings,
    fences: Fences[T],
    users: Iterable[T],
    free: Action,
    answer: Action,
    hold_back: Action,
    client: int = 0,
) -> None:
    """Frees memory, a queue, a model or a program when that is safe. Nothing goes away by another path.

    `users` is the unfinished work that names the thing. `answer` is called when whoever asked may go on,
    and `hold_back` if the tile does not drain in time. `client` is whose it was.
    """
    if not settings.lts:
        fences.after_tasks(users, free)
        answer()
        return

    answered = False

    def give_up() -> None:
        nonlocal answered
        answered = True
        hold_back()
        answer()

    def drained() -> None:
        cancel_timer()
        free()
        if not answered:
            answer()

    cancel_timer = fences.after_seconds(settings.drain_timeout, give_up)
    fences.after_all_work(drained, client)


def spirv_generator(settings: Settings) -> str:
    """Chooses the SPIR-V generator. LTS drivers reject LLVM's output, so there `auto` means the Khronos translator."""
    if settings.spirv_generator != "auto":
        return settings.spirv_generator
    return "translator" if settings.lts else "llvm"


def translator_extensions(settings: Settings) -> tuple[str, ...] | None:
    """The SPIR-V extensions that may be generated. None leaves the choice to the compiler."""
    return _LTS_EXTENSIONS if settings.lts else None


def check_module(settings: Settings, *, uploaded: bool, generator_id: int, uses_bfloat16: bool) -> None:
    """Refuses a module that an LTS driver would reject or miscompile."""
    if settings.lts and uploaded and generator_id == _LLVM_BACK_END:
        raise PolicyError(
            "this SPIR-V was made by LLVM's back-end, which LTS drivers reject; "
            "send the OpenCL C source, or make the module with the Khronos translator (llvm-spirv)"
        )
    if settings.lts and uses_bfloat16:
        raise PolicyError("LTS drivers cannot compile bfloat16 in kernels; compute in float or half")


def runs_exclusively(settings: Settings, asked: bool) -> bool:
    """Whether a submission gets the tile to itself. Its events have ended by then, so this cannot deadlock."""
    return asked or settings.sync_each_submission


def isolation(settings: Settings, device: Device, *, is_retry: bool) -> float:
    """For how many seconds an exclusive submission keeps the others out. Only the daemon's own policy has no limit."""
    if settings.sync_each_submission:
        return math.inf
    return settings.max_exclusive or (0.25 if sharing_is_harmless(settings, device) and not is_retry else 5.0)


def sharing_is_harmless(settings: Settings, device: Device) -> bool:
    """Whether the tile runs only engines on the CPU, to which other work is no hazard, and no policy says otherwise."""
    return _has_only_host_engines(device) and not settings.sync_each_submission


def _has_only_host_engines(device: Device) -> bool:
    return device.type == "cpu" and "kernels" not in device.capabilities


def everything_takes_turns(settings: Settings, device: Device) -> bool:
    """Whether loads and transfers get the tile to themselves too. On a CPU they submit nothing."""
    return settings.sync_each_submission and device.type != "cpu"


def covers_loads(settings: Settings, device: Device) -> bool:
    """Whether a load counts as work on the tile. It does where it copies weights to the device, or runs kernels."""
    return everything_takes_turns(settings, device) or (settings.lts and not _has_only_host_engines(device))


def paused_for_compile(settings: Settings, target: Device, devices: Iterable[Device]) -> list[Device]:
    """Those of `devices` that must stand still while a compile job has `target` open."""
    if not (settings.lts or settings.sync_each_submission):
        return []
    return [device for device in devices if device.name == target.name or _may_share_tile(target, device)]


def conflicting_devices(settings: Settings, device: Device, others: Iterable[Device]) -> list[Device]:
    """Those of `others` that may not have a worker while `device` has one."""
    if not (settings.lts or settings.sync_each_submission):
        return []
    return [other for other in others if other.name != device.name and _may_share_tile(device, other)]


def _may_share_tile(one: Device, other: Device) -> bool:
    if not one.type == other.type == "gpu":
        return False
    if one.location and other.location:  # A card's address covers each of its tiles.
        return f"{one.location}/".startswith(f"{other.location}/") or other.location.startswith(f"{one.location}/")
    # One driver's devices are distinct. Two drivers that give no address are taken to mean the same.
    same_driver = one.name.partition(".")[0] == other.name.partition(".")[0]
    same_vendor = one.vendor_id == other.vendor_id or not (one.vendor_id and other.vendor_id)
    return same_vendor and not same_driver
