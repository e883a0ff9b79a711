"""The one interface between the tile and a driver.

The tile decides when things happen and keeps everything alive for as long as work names it. A driver
does what it is told, on whichever thread tells it, and releases the GIL while it waits. It raises
cotile's errors, or MemoryError if the device has no room. DeviceLost ends the worker, and any other
fails only the work at hand. Dropping an engine, a program or a call frees what it holds.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cotile_proto.errors import Unsupported
from cotile_proto.v1.model_pb2 import Device, Record
from cotiled.drivers.memory import AnyTensor, Array, HostMemory, Memory, TensorRef
from cotiled.drivers.transfers import Transfers


class Place(Enum):
    DEVICE = "device"


#: A tensor is a dense array: of `str` objects for strings, and of an ml_dtypes type, one element to a
#: byte at least, where NumPy has none. A sequence is a list, a map a dict, and an empty optional None.
HostValue: TypeAlias = Array | list[Any] | dict[Any, Any] | None
#: Only a driver with device memory sees a TensorRef. It is dense and not empty, and its elements are whole bytes.
Value: TypeAlias = HostValue | TensorRef
#: Where an output is wanted: in a tensor of its predicted shape, anywhere on the device, or anywhere on the host.
Target: TypeAlias = AnyTensor | Place | None


class Operation:
    """What a stream takes. It may be submitted many times."""


class Series(Operation):
    """Operations that a stream does in order, `times` over, with one event for all. A step may be a series too."""

    steps: Sequence[Operation]
    times = 1

    def __init__(self, steps: Sequence[Operation], times: int = 1) -> None:
        self.steps, self.times = steps, times


class Call(Operation, ABC):
    """A model bound to particular tensors. It may run many times, one at a time, as their contents change."""

    @abstractmethod
    def run(self, contended: bool) -> list[Value]:
        """Returns the outputs, in the order asked for. `contended` says that other runs need the other cores.

        An output that was written in place is the very tensor that was bound. A wrong binding is no error: the
        result then comes by itself. Such an array belongs to the caller. Such a TensorRef, which only a target on
        the device may get, is valid until the call runs again or is dropped.
        """

    def stop(self) -> None:
        """From any thread: makes the present or next run fail soon, if the driver can. The call is spent."""

    def unwrapped(self) -> "Call":
        """The driver's own call, which is what its streams take."""
        return self


class Profiler(ABC):
    """Keeps an engine's own account of its runs."""

    #: When it began, in nanoseconds since the epoch.
    start_ns: int
    #: Whether it has ended by itself, because it had taken all the memory that it may.
    full = False

    @abstractmethod
    def end(self) -> bytes:
        """Stops it, and returns the profile. The engine must still be alive."""


class Engine(ABC):
    """A loaded model. Several of its calls may run at once, up to the driver's `slots`."""

    #: What the load has shown that the compile could not: the nodes' placement, and warnings.
    report: Record | None = None
    #: Whether the driver's streams take its calls.
    submits_calls = False
    #: Whether its model's variants for selective batching can be given an empty tensor.
    batches_empty_inputs = True

    @abstractmethod
    def prepare(self, inputs: Mapping[str, Value], outputs: Mapping[str, Target]) -> Call:
        """Binds checked inputs, and the outputs that are wanted. No target overlaps an input."""


@dataclass(frozen=True, slots=True)
class LocalMemory:
    """A kernel argument: this many bytes for each work-group."""

    size: int


#: A TensorRef is a pointer to its first element, and None a null pointer. Bytes are a vector or a structure.
KernelArgument: TypeAlias = Memory | TensorRef | LocalMemory | np.generic | bytes | None


class Program(ABC):
    """A loaded SPIR-V module."""

    @abstractmethod
    def prepare(
        self,
        kernel: str,
        global_range: Sequence[int],
        local_range: Sequence[int],
        arguments: Sequence[KernelArgument],
        offset: Sequence[int] = (),
    ) -> Operation:
        """Binds a kernel to checked arguments. Ranges are in OpenCL's order; the local one and the offset may be empty.

        Raises InvalidArgument for what exceeds the device's limits.
        """


#: A driver's own sign that an operation has ended.
Event: TypeAlias = Any


class Stream(ABC):
    """One of the driver's own asynchronous queues. An out-of-order one is used by several threads."""

    @abstractmethod
    def submit(self, operation: Any, after: Sequence[Event] = ()) -> Event:
        """Starts an operation once these events, of any stream, have come. It returns at once.

        A call comes here only with TensorRefs for all its inputs and outputs, and fails if one of those is wrong.
        """

    @abstractmethod
    def wait(self, events: Sequence[Event]) -> None:
        """Returns when all these events, given in the order of their submission, have ended."""

    def span(self, event: Event) -> tuple[float, float] | None:
        """When an operation that has ended began and ended, in seconds of the device's clock, if it has one."""
        return None

    def copy(self, target: TensorRef, source: TensorRef) -> Operation:
        """Makes a copy between tensors of one type and shape, and of any layout, that have no element in common.

        This and `fill` are asked only of a driver that runs kernels.
        """
        raise NotImplementedError

    def fill(self, target: TensorRef, element: bytes) -> Operation:
        """Makes an operation that sets every element of a tensor of any layout."""
        raise NotImplementedError


class MemoryInfo(NamedTuple):
    total: int
    #: By all processes, where the driver can tell.
    used: int


class Driver(ABC):
    """One device's context."""

    #: How many submissions can usefully run at once. 1 means that two at once are not safe.
    slots: int = 1
    #: Whether the slots are cores, which an uncontended run takes all of.
    slots_are_cores: bool = False
    #: Whether its blocks are device memory, which the host cannot address.
    has_memory: bool = False
    #: An engine takes a TensorRef only at an offset that is a multiple of this; with 0, only at a block's start.
    alignment: int = 1
    #: An engine may write past the end of an output, up to a multiple of this many bytes.
    write_unit: int = 1

    def __init__(self, device: Device) -> None:
        self.device, self.transfers = device, Transfers()

    def allocate(self, size: int) -> Memory:
        """A block of at least one byte, with any contents."""
        return HostMemory(size)

    def cap_runs(self, size: int) -> None:  # noqa: B027
        """Before any load: limits the host memory that runs take for themselves, if the engine allows."""

    def trim(self) -> None:  # noqa: B027
        """Gives back the host memory that ended runs have left with the engine."""

    def memory_info(self) -> MemoryInfo | None:
        """The state of the device's own memory; None if it has none, or cannot tell."""
        return None

    @abstractmethod
    def load(self, folder: Path, record: Record, seed: int | None = None) -> Engine | Program:
        """Opens a cache entry whose checksums are right.

        The engine of a random model has one state, which each run moves on once. `seed` starts it, if the driver can.
        """

    def load_profiled(self, folder: Path, record: Record, seed: int | None, memory: int) -> tuple[Engine, Profiler]:
        """Loads an engine that profiles its runs, in about this many bytes of the host's memory."""
        raise Unsupported(f"{self.device.name} does not run models with onnxruntime, and so writes no profile")

    def stream(self, in_order: bool) -> Stream:
        raise Unsupported("this device runs models, not kernels; connect to a sycl device")

    def is_alive(self) -> bool:
        """After a failure on an accelerator: whether the simplest work still runs there."""
        return True
