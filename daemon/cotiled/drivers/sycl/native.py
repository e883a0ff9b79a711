"""dpctl's C interface.

Its Python classes hold the GIL while they build a program or free memory, convert every argument at every
launch, and cannot fill memory. These functions raise nothing: a failure is a null result, and its reason
goes to standard error.
"""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import dpctl

_PATH = str(Path(dpctl.__file__).with_name("libDPCTLSyclInterface.so"))
# To give up the GIL for a call of a few microseconds costs far more than the call, once threads contend.
_BRIEF, _BLOCKING = ctypes.PyDLL(_PATH), ctypes.CDLL(_PATH)

# From DPCTLKernelArgType. A scalar is passed as the unsigned integer of its width in bytes.
SCALAR_ARGUMENTS = {1: 1, 2: 3, 4: 5, 8: 7}
POINTER_ARGUMENT, LOCAL_ARGUMENT, RAW_ARGUMENT = 10, 12, 13
# From DPCTLSyclEventStatusType.
COMPLETE = 3


def _function(library: ctypes.CDLL, name: str, returns: Any, *takes: Any) -> Any:
    function = library[f"DPCTL{name}"]
    function.restype = returns
    if takes:
        function.argtypes = takes
    return function


class _Owned(c_void_p):
    """A reference to an object of the runtime, given back when Python drops it. False if null."""

    _delete: Any

    def __del__(self) -> None:
        if self:
            self._delete(self)


class Event(_Owned):
    _delete = _function(_BRIEF, "Event_Delete", None)
    #: If it ends a series: the event of the first step.
    first: "Event | None" = None


class Bundle(_Owned):
    _delete = _function(_BLOCKING, "KernelBundle_Delete", None)


class Kernel(_Owned):
    _delete = _function(_BLOCKING, "Kernel_Delete", None)
    #: What destroys the driver's own objects, after the last kernel of a module.
    owner: object = None


class WorkGroupMemory(_Owned):
    _delete = _function(_BRIEF, "WorkGroupMemory_Delete", None)


class RawArgument(_Owned):
    _delete = _function(_BRIEF, "RawKernelArg_Delete", None)


build = _function(_BLOCKING, "KernelBundle_CreateFromSpirv", Bundle, c_void_p, c_void_p, c_char_p, c_size_t, c_char_p)
get_kernel = _function(_BLOCKING, "KernelBundle_GetKernel", Kernel, c_void_p, c_char_p)
work_group_size = _function(_BLOCKING, "Kernel_GetWorkGroupSize", c_size_t, c_void_p)
work_group_memory = _function(_BRIEF, "WorkGroupMemory_Create", WorkGroupMemory, c_size_t)
raw_argument = _function(_BRIEF, "RawKernelArg_Create", RawArgument, c_char_p, c_size_t)

allocate = _function(_BLOCKING, "malloc_device", c_void_p, c_size_t, c_void_p)
free = _function(_BLOCKING, "free_with_queue", None, c_void_p, c_void_p)
copy = _function(_BLOCKING, "Queue_Memcpy", Event, c_void_p, c_void_p, c_void_p, c_size_t)
fill = _function(_BLOCKING, "Queue_Memset", Event, c_void_p, c_void_p, c_uint8, c_size_t)

# The hot path declares no argument types, which spares a conversion of each: pass only ctypes values.
submit_range = _function(_BRIEF, "Queue_SubmitRange", Event)
submit_nd_range = _function(_BRIEF, "Queue_SubmitNDRange", Event)
submit_copy = _function(_BRIEF, "Queue_MemcpyWithEvents", Event)
submit_barrier = _function(_BRIEF, "Queue_SubmitBarrierForEvents", Event)
wait = _function(_BLOCKING, "Event_Wait", None)
status = _function(_BRIEF, "Event_GetCommandExecutionStatus", c_int)


def _method(symbol: str, this: Any) -> c_void_p:
    """Calls a C++ method of the SYCL runtime, which dpctl's library links to."""
    return c_void_p(ctypes.CFUNCTYPE(c_void_p, c_void_p)((f"_ZNK4sycl3_V1{symbol}Ev", _BLOCKING))(this))


def handle_of_context(context: dpctl.SyclContext) -> c_void_p:
    """OpenCL's or Level Zero's own handle."""
    return _method("7context9getNative", context.addressof_ref())


def handle_of_device(device: dpctl.SyclDevice) -> c_void_p:
    return _method("6device9getNative", device.addressof_ref())


def handle_of_kernel(kernel: Kernel) -> c_void_p:
    return _method("6kernel9getNative", kernel)


def handle_of_module(bundle: Bundle) -> c_void_p:
    return _method("6detail18device_image_plain9getNative", _method("6detail19kernel_bundle_plain5begin", bundle))


def timestamps(*, may_wait: bool) -> list[Any]:
    """The functions that give an event's start and its end, in nanoseconds."""
    library = _BLOCKING if may_wait else _BRIEF
    return [_function(library, f"Event_GetProfilingInfo{which}", c_uint64) for which in ("Start", "End")]
