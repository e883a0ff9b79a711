"""The one interface between the tile and a driver.

The tile decides when things happen and keeps everything alive for as long as work names it. A driver
does what it is told, on whichever thread tells it, and releases the GIL while it waits. It raises
cotile's errors: DeviceLost ends the worker, and any other fails only the work at hand.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cotile_proto.errors import Unsupported
from cotile_proto.v1.model_pb2 import Record

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
#: A tensor is a dense array: of `str` objects for strings, and of an ml_dtypes type, one element to a
#: byte at least, where NumPy has none. A sequence is a list, a map a dict, and an empty optional None.
HostValue: TypeAlias = Array | list[Any] | dict[Any, Any] | None


class Memory(ABC):
    """A block of device memory."""

    size: int
    #: The block itself, where the host can address it. Engines take only such memory.
    host: Bytes | None = None
    #: Whether the driver hands it out full of zeros.
    born_zeroed = False

    @abstractmethod
    def read(self, offset: int, out: Bytes) -> None:
        """Copies bytes to the host. Like `write` and `zero`, it returns when done, and waits for no other work."""

    @abstractmethod
    def write(self, offset: int, data: Bytes) -> None: ...

    @abstractmethod
    def zero(self) -> None: ...

    @abstractmethod
    def free(self) -> None:
        """Gives the block back to the driver now."""


class HostMemory(Memory):
    """Memory for the drivers whose engines take host pointers. It goes straight back to the system."""

    born_zeroed = True

    def __init__(self, size: int) -> None:
        self.size = size
        # A small block's pages come in one call, which takes half as long as a fault for each.
        flags = mmap.MAP_PRIVATE | (mmap.MAP_POPULATE if size <= 4 << 20 else 0)
        self.host = self._bytes = np.frombuffer(mmap.mmap(-1, size, flags), np.uint8)

    def read(self, offset: int, out: Bytes) -> None:
        out[:] = self._bytes[offset : offset + out.size]

    def write(self, offset: int, data: Bytes) -> None:
        self._bytes[offset : offset + data.size] = data

    def zero(self) -> None:
        self._bytes.fill(0)

    def free(self) -> None:
        del self._bytes
        self.host = None


class Call(ABC):
    """A model bound to particular arrays. It may run many times, one at a time, as their contents change."""

    @abstractmethod
    def run(self, contended: bool) -> list[HostValue]:
        """Returns the outputs, in the order asked for. `contended` says that other runs need the other cores.

        An output that was written in place is the very array that was bound. Any other belongs to the
        caller, and no later run changes it. A wrong binding is no error: the result then comes by itself.
        """

    def stop(self) -> None:  # noqa: B027
        """From any thread: makes the present or next run fail soon, if the driver can. The call is spent."""


class Engine(ABC):
    """A loaded model. Several of its calls may run at once, up to the driver's `slots`."""

    @abstractmethod
    def prepare(self, inputs: Mapping[str, HostValue], outputs: Mapping[str, Array | None]) -> Call:
        """Binds checked inputs, and for each output wanted a dense array of its predicted shape, or None."""


@dataclass(frozen=True, slots=True)
class LocalMemory:
    """A kernel argument: this many bytes for each work-group."""

    size: int


KernelArgument: TypeAlias = Memory | LocalMemory | np.generic


class Launch:
    """A kernel bound to its arguments and ranges. It may be submitted many times."""


class Program(ABC):
    """A loaded SPIR-V module."""

    @abstractmethod
    def prepare(
        self, kernel: str, global_range: Sequence[int], local_range: Sequence[int], arguments: Sequence[KernelArgument]
    ) -> Launch:
        """Binds a kernel to checked arguments. Ranges are in OpenCL's order; the local one may be empty.

        Raises InvalidArgument for what exceeds the device's limits.
        """


class Stream(ABC):
    """One of the driver's own asynchronous queues. An out-of-order one is used by several threads."""

    @abstractmethod
    def submit(self, launch: Launch) -> object:
        """Starts a launch, and returns at once with the driver's event."""

    @abstractmethod
    def wait(self, events: Sequence[object]) -> None:
        """Returns when all these events, given in the order of their submission, have ended."""


class Driver(ABC):
    """One device's context."""

    #: How many submissions can usefully run at once. 1 means that two at once are not safe.
    slots: int = 1
    #: Whether the slots are cores, which an uncontended run takes all of.
    slots_are_cores: bool = False

    def allocate(self, size: int) -> Memory:
        """A block of at least one byte, with any contents. Raises MemoryError if the device has no room."""
        return HostMemory(size)

    @abstractmethod
    def load(self, folder: Path, record: Record, seed: int | None = None) -> Engine | Program:
        """Opens a cache entry whose checksums are right. Dropping the result unloads it.

        The engine of a random model has one state, which each run moves on once. `seed` starts it, if the driver can.
        """

    def stream(self, in_order: bool) -> Stream:
        raise Unsupported("this device runs models, not kernels; connect to a sycl device")
