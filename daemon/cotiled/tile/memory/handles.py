"""A client's tables of handles. Its requests are looked up there, so it can reach nothing of another's."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks
from cotile_proto.v1.values_pb2 import Tensor, TensorSeries
from cotiled.config.settings import LiveSettings
from cotiled.tile.memory.allocator import Allocator
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.quota import Quota
from cotiled.tile.memory.sharing import Shared, SharedBuffers
from cotiled.tile.memory.view import Layout, View
from cotiled.tile.scheduling.loop import Action, unlocked

T = TypeVar("T")


class HandleTable(Generic[T]):
    """Things of one kind, by handle. `removed` hears of each that leaves the table."""

    def __init__(self, what: str, removed: Callable[[object], object]) -> None:
        self._what, self._removed = what, removed
        self._items: dict[int, T] = {}

    def __contains__(self, handle: int) -> bool:
        return handle in self._items

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._items))

    def __getitem__(self, handle: int) -> T:
        if handle not in self._items:
            raise InvalidArgument(f"no such {self._what}: it was freed or closed, or it is not this client's")
        return self._items[handle]

    def __setitem__(self, handle: int, item: T) -> None:
        self._items[handle] = item

    def pop(self, handle: int) -> T:
        self._removed(item := self[handle])
        del self._items[handle]
        return item


class _ReadOnlyView(View):
    def check_writable(self) -> None:
        raise checks.read_only()


class BufferTable(HandleTable[Buffer]):
    def __init__(
        self,
        allocator: Allocator,
        quota: Quota,
        settings: LiveSettings,
        shared: SharedBuffers,
        removed: Callable[[object], object],
    ) -> None:
        super().__init__("buffer", removed)
        self._allocator, self._quota, self._settings, self._shared = allocator, quota, settings, shared
        self.driver = driver = allocator.driver
        #: The driver's transfers, which are called without the lock. Those within the host cannot harm a device.
        self.copy, self.fetch = driver.transfers.copy, driver.transfers.fetch
        if driver.has_memory:
            probed = allocator.guard.probing("a transfer")
            self.copy, self.fetch = probed(self.copy), probed(self.fetch)
        #: The handles of shared buffers that may not be written through them.
        self.read_only: set[int] = set()

    def snapshot(self, handles: Iterable[int]) -> "BufferTable":
        """A table of these entries, which stay in it when they are freed. Only their users may use it."""
        table = copy.copy(self)
        table._items = {handle: self[handle] for handle in handles}
        table.read_only = self.read_only.intersection(table._items)
        return table

    def distinct(self) -> list[Buffer]:
        return list(dict.fromkeys(self._items.values()))

    def view(self, tensor: Tensor, *, stays: bool = False) -> View:
        """`stays` says that its elements do not leave the device, so that no request's limit applies."""
        buffer = self[handle := tensor.buffer.handle]
        layout = Layout.checked(tensor, buffer.size, sys.maxsize if stays else self._settings.now.max_request)
        return (_ReadOnlyView if handle in self.read_only else View)(buffer, layout)

    def views(self, series: TensorSeries) -> dict[str, View]:
        """A series of tensors, for reading, by name."""
        names, buffers = series.names[:], [self[handle] for handle in series.buffers[:]]
        if not len(set(names)) == len(names) == len(buffers):
            raise InvalidArgument("a series needs a buffer for each of its distinct names")
        tensor, smallest = Tensor(dtype=series.dtype, shape=series.shape[:]), min([each.size for each in buffers])
        layout = Layout.checked(tensor, smallest, self._settings.now.max_request)
        return {name: _ReadOnlyView(buffer, layout) for name, buffer in zip(names, buffers, strict=True)}

    @unlocked
    def allocate(self, size: int, count: int = 1, *, zero: bool) -> list[Buffer]:
        """Makes buffers that are not in the table yet. The caller must `settle` them."""
        return self._allocator.allocate(self._quota, size, count, zero=zero)

    def settle(self, buffers: Sequence[Buffer], *, delivered: bool) -> None:
        """Enters what `allocate` made if the client has been given the handles, and otherwise releases it."""
        if delivered:
            self._items.update({buffer.handle: buffer for buffer in buffers})
        else:
            self._allocator.release(buffers)

    def share(self, name: str, tensor: Tensor, *, writable: bool) -> None:
        buffer = self.view(tensor, stays=True).buffer
        if writable and tensor.buffer.handle in self.read_only:
            raise checks.read_only()
        # A copy, which does not keep the rest of the request.
        described = Tensor(dtype=tensor.dtype, shape=tensor.shape)
        described.buffer.offset, described.buffer.strides[:] = tensor.buffer.offset, tensor.buffer.strides
        self._shared.share(name, Shared(buffer, described, writable))

    def open(self, shared: Shared) -> int:
        """Enters a shared buffer, and returns its new handle."""
        self._shared.hold(shared.buffer, self._quota)
        self[handle := next(self._allocator.handles)] = shared.buffer
        if not shared.writable:
            self.read_only.add(handle)
        return handle

    def free(self, handle: int, answer: Action = lambda: None) -> None:
        buffer = self.pop(handle)
        self.read_only.discard(handle)
        if buffer.holders and self._shared.let_go(buffer, self._quota):
            answer()
        else:
            self._allocator.release([buffer], answer)

    def free_all(self, handles: Iterable[int]) -> None:
        """Frees those that are in the table. Those of one size that nobody uses or shares go back together."""
        alike: dict[int, list[Buffer]] = {}
        for handle in handles:
            if not (buffer := self._items.get(handle)):
                continue
            if buffer.users or buffer.holders:
                self.free(handle)
            else:
                alike.setdefault(buffer.size, []).append(self.pop(handle))
        for buffers in alike.values():
            self._allocator.release(buffers)
