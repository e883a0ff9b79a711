"""The counters and fault switches that a test shares with the OpenCL layer and the Level Zero shim."""

import ctypes
import mmap

COUNTERS = (
    # Copy calls between host and device memory. A mapping of an OpenCL buffer counts as a copy.
    "copies_to_device",
    "bytes_to_device",
    "copies_from_device",
    "bytes_from_device",
    "launches",
    # Kernel arguments that point to host memory. What a kernel reads or writes there is in no other counter.
    "host_arguments",
    # Of device memory.
    "allocations",
    "frees",
    "contexts",
    # On Level Zero only.
    "modules_destroyed",
    "kernels_destroyed",
)
#: Each is off at 0.
SWITCHES = (
    # One allocation of device memory fails above this size.
    "max_allocation",
    # An allocation fails if the process would then hold more device memory than this.
    "capacity",
    # The size that the OpenCL device says its memory has. It is not enforced.
    "reported_memory",
    "losses",
    "lose_at_launch",
    # Work and allocations fail, in new processes too. So do Level Zero's queries of a device.
    "broken",
    # On a lost Level Zero device only waits fail: submissions succeed, and their events stay not ready.
    "silent_loss",
    # Level Zero's kernels take the type bfloat16 for half, as under Intel's compiler of 2022.
    "bfloat16_as_half",
)


class State(ctypes.Structure):
    """`struct state` of state.h, summed over all the processes on one stand-in."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in COUNTERS + SWITCHES)

    @classmethod
    def create(cls, path):
        path.write_bytes(bytes(cls()))
        with open(path, "r+b") as file:
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def counters(self, since=None):
        """The counters, or their growth since an earlier result."""
        return {name: getattr(self, name) - (since[name] if since else 0) for name in COUNTERS}

    def lose(self, at_launch=0):
        """Loses every present context for good, now or at that launch from now (1 is the next)."""
        if at_launch:
            self.lose_at_launch = self.launches + at_launch
        else:
            self.losses += 1
