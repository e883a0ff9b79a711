"""A client's connection to one worker, and the buffers that live there."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cotile._transport.calls import Calls, Pending
from cotile._transport.waiting import Waiter
from cotile_proto.errors import InvalidArgument, Unsupported
from cotile_proto.tensors import checks, codec, dtypes
from cotile_proto.tensors.shapes import Contract, Shape
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.service_pb2 import Request, Welcome
from cotile_proto.v1.tile_pb2 import Flush, Free
from cotile_proto.v1.values_pb2 import Tensor

WORKER_GONE = "the device's worker was lost, and with it what lived on the device"
#: Plain runs in flight at once. Further callers wait.
MOST_RUNS = 64


class ModelInfo:
    """A model's handle and signature. It is replaced whole when the model behind a name is."""

    def __init__(self, handle: int, contract: Contract) -> None:
        self.handle, self.contract = handle, contract


class RunSpec(NamedTuple):
    """The model, output names and options of a run: everything but its tensors."""

    model: ModelInfo
    outputs: tuple[str, ...]
    keep: tuple[str, ...]
    #: The class of the buffers that kept outputs become.
    buffer_type: "type[DeviceTensor]"
    priority: int = 0
    timeout: float | None = None
    exclusive: bool = False
    #: How many workers were lost under this run, and the number by which the front may blame it for the next.
    retries: int = 0
    ticket: int = 0


class WorkerConnection(ABC):
    """A connection to one worker process. Its handles become invalid when the worker restarts.

    This is the transport interface: each transport has a subclass that carries plain runs in its own way.
    """

    def __init__(self, calls: Calls, device: Device, welcome: Welcome, inline: int) -> None:
        self.calls, self.device, self.protocol = calls, device, welcome.protocol
        calls.credits, calls.max_message = welcome.credits, welcome.max_message_bytes
        self.max_request, self._inline = welcome.max_request_bytes, min(inline, welcome.max_message_bytes // 2)
        #: A weak reference to the client's connection. Buffers and events hold that, and the reader thread must not.
        self.owner: Callable[[], object] = lambda: None
        #: The unfinished queued work that writes to buffers, with those buffers' handles.
        self.writers: dict[Pending, Set[int]] = {}

    @abstractmethod
    async def run(self, spec: RunSpec, inputs: Mapping[str, Any], waiter: Waiter) -> dict[str, Any]:
        """Makes one attempt at a run that is in no queue. Giving up cancels it."""

    async def empty(self, shape: Shape, dtype: np.dtype[Any], waiter: Waiter) -> codec.Array:
        """An array that this transport carries at the least cost."""
        return np.empty(shape, dtype)

    def close(self) -> None:  # noqa: B027
        """Lets go of what the transport keeps for plain runs, once `calls` has failed."""

    def free(self, handle: int) -> None:
        """Frees a buffer that has been collected."""
        self.calls.post(Request(free=Free(buffer=handle)))

    def free_with_others(self, handle: int) -> None:
        """The same, for a buffer that is likely to be collected along with many more."""
        self.free(handle)

    def require_protocol(self, least: int, what: str) -> None:
        """Refuses what an older daemon would misread."""
        if self.protocol < least:
            raise Unsupported(f"the daemon is too old for {what}; restart it with this version of cotile")

    def packer(self) -> codec.Packer:
        return codec.Packer(self._inline, self.max_request)

    def add_writer(self, pending: Pending, handles: Set[int]) -> None:
        self.writers[pending] = handles
        pending.when_done(partial(self.writers.pop, pending))

    async def wait_for_writers(self, values: Iterable[Any], waiter: Waiter) -> None:
        """Waits for the queued work that fills these values. A plain run is in no queue, so nothing else orders it."""
        handles = {value._check(self) for value in values if isinstance(value, DeviceTensor)}
        if writers := [pending for pending, written in self.writers.copy().items() if written & handles]:
            self.calls.post(Request(flush=Flush()))
            for writer in writers:
                await waiter.until(writer)


class Allocation:
    """A buffer in a worker. It is freed when the last tensor that lies in it has gone."""

    #: Its handle, until it is freed. Taking that out of a list is one step, so no two threads both do.
    unfreed: list[int] = []  # noqa: RUF012

    def __init__(
        self, worker: WorkerConnection, handle: int, size: int, *, writable: bool = True, one_of_many: bool = False
    ) -> None:
        self.worker, self.handle, self.size, self.writable = worker, handle, size, writable
        self._owner, self._free = worker.owner(), worker.free_with_others if one_of_many else worker.free
        self.unfreed = [handle]

    def detach(self) -> bool:
        """Leaves the freeing to the caller. Of all callers, only the first gets True."""
        try:
            self.unfreed.pop()
        except IndexError:
            return False
        return True

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.unfreed and not exiting():
            self._free(self.handle)


class DeviceTensor:
    """Elements of an allocation, as a request names them. `strides` and `offset` count elements."""

    def __init__(
        self, allocation: Allocation, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None, offset: int = 0
    ) -> None:
        self._allocation = allocation
        self.shape, self.dtype, self.offset = shape, dtype, offset
        self._strides, self._dense = strides, strides is None or checks.is_dense(shape, strides)

    def _check(self, worker: WorkerConnection) -> int:
        """Returns the allocation's handle, if it may be used with that worker."""
        allocation = self._allocation
        if not allocation.unfreed:
            raise InvalidArgument("the buffer was freed")
        allocation.worker.calls.check()
        if allocation.worker is not worker:
            raise InvalidArgument("the buffer is another client's")
        return allocation.handle

    def _describe(self, tensor: Tensor, worker: WorkerConnection) -> None:
        buffer = tensor.buffer
        buffer.handle, buffer.offset = self._check(worker), self.offset
        tensor.dtype = dtypes.from_numpy(self.dtype).number
        tensor.shape.extend(self.shape)
        if not self._dense:
            buffer.strides.extend(self._strides or ())
