"""Arenas: the shared memory that holds a plain run's tensors, and the pool that lanes take them from.

An arena is a lane's, a spare, or lent: the caller has results in it, which later runs read where they lie. The
first two kinds are given up when the worker finds them idle. The worker may reclaim any kind for a limit, and the
results in it are then copied like any array.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cotile._transport.calls import Calls
from cotile._transport.direct.mappings import SharedMapping, owner_of
from cotile._transport.direct.template import ArenaLayout, Place, RequestTemplate
from cotile._transport.waiting import Waiter
from cotile._transport.worker import ModelInfo
from cotile_proto.errors import LimitExceeded
from cotile_proto.ipc.mappings import address_of
from cotile_proto.tensors import codec

_SMALLEST = 64 << 10
#: The caller may hold results in this many arenas. Further results are copied.
_MOST_LENT = 16
#: An arena keeps this many templates, and fewer of runs that read many earlier results: a decoder's never repeat.
_TEMPLATES_KEPT, _STEPS_KEPT = 64, 4


def _size_class(size: int) -> int:
    """Four classes to each doubling."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 3, 0))
    return max(step, -(-size // step) * step)


class Arena:
    def __init__(self, mapping: SharedMapping) -> None:
        self.mapping, self.bytes = mapping, mapping.array()
        self.templates: dict[Hashable, RequestTemplate] = {}
        #: The last run's template, if `refill` can repeat it.
        self.latest: RequestTemplate | None = None

    def remember(self, key: Hashable, template: RequestTemplate, layout: ArenaLayout) -> None:
        if len(self.templates) >= (_TEMPLATES_KEPT if len(layout.places) < codec.MANY else _STEPS_KEPT):
            del self.templates[next(iter(self.templates))]
        self.templates[key] = template

    def forget_templates(self) -> None:
        self.templates.clear()
        self.latest = None

    def suits(self, layout: ArenaLayout) -> bool:
        """Whether the run fits, and results that are worth lending would not hold far more than their own size."""
        size = self.mapping.size
        return layout.size <= size and (layout.may_lend(size) or not layout.may_lend(_size_class(layout.size)))


class ArenaPool:
    def __init__(self, calls: Calls, lane_count: Callable[[], int]) -> None:
        self._calls, self._lane_count = calls, lane_count
        self._numbers = itertools.count(1)
        self._mappings = weakref.WeakValueDictionary[int, SharedMapping]()
        #: The most recently used comes last.
        self._spare: deque[Arena] = deque()
        self._lent: dict[int, SharedMapping] = {}
        #: For each model, the bytes that its last run's outputs took beyond what their shapes foretold.
        self.unforeseen = weakref.WeakKeyDictionary[ModelInfo, int]()

    async def map(self, size: int, waiter: Waiter, *, reclaimable: bool = True) -> SharedMapping:
        mapping = SharedMapping(self._calls, next(self._numbers), size)
        self._mappings[mapping.number] = mapping
        await mapping.share(waiter, reclaimable=reclaimable)
        return mapping

    async def take(self, layout: ArenaLayout, waiter: Waiter, *, outgrown: bool) -> Arena:
        """A spare that suits the run, or a new arena. `outgrown` says that the lane's last one was too small."""
        for arena in reversed(self._spare.copy()):
            if arena.suits(layout):
                with suppress(ValueError):  # Another thread took it.
                    self._spare.remove(arena)
                    return arena
        size = _size_class(layout.size)
        if outgrown and layout.places and layout.may_lend(2 * size):  # A cache that grows at every step.
            size *= 2
        try:
            return Arena(await self.map(size, waiter))
        except LimitExceeded:
            return Arena(await self.map(max(layout.least_size, 1), waiter))

    def spare(self) -> Arena | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None

    def put(self, arena: Arena) -> None:
        """Keeps an arena as a spare. A finalizer may call this."""
        self._spare.append(arena)
        if not arena.mapping.shared or self._calls.lost:
            self._drop(arena)
        elif len(self._spare) > self._lane_count() + 2:
            with suppress(IndexError):
                self._spare.popleft()

    def lend(self, arena: Arena) -> codec.Array | None:
        """The arena's bytes, for the caller to keep. It becomes a spare once the caller has let go of them."""
        if len(self._lent) >= _MOST_LENT:
            return None
        mapping = arena.mapping

        def returned() -> None:
            self._lent.pop(mapping.number, None)
            self.put(arena)

        base = mapping.lend(returned)
        self._lent[mapping.number] = mapping
        return base

    def locate(self, value: Any) -> Place | None:
        """Where the worker can read an array as it lies, if it can."""
        if type(value) is not np.ndarray or (owner := owner_of(value)) is None:
            return None
        if type(owner) is SharedMapping:
            candidates: Iterable[SharedMapping] = (owner,)
        elif not (candidates := tuple(self._lent.values())):  # A result may have been through another library.
            return None
        if (flags := value.flags).c_contiguous and flags.aligned:
            address = address_of(value)
            for mapping in candidates:
                offset = address - mapping.address
                if 0 <= offset <= mapping.size - value.nbytes and mapping.shared and mapping.calls is self._calls:
                    return mapping.number, offset
        return None

    def places(self, values: Mapping[str, Any]) -> dict[str, Place]:
        return {name: place for name, value in values.items() if (place := self.locate(value))}

    def give_up(self, reclaimed: Iterable[int], idle: Iterable[int] = ()) -> None:
        """Marks arenas as no longer shared, and drops those that are spares."""
        for number in (*reclaimed, *(number for number in idle if number not in self._lent)):
            if mapping := self._mappings.get(number):
                mapping.shared = False
        for arena in self._spare.copy():
            if not arena.mapping.shared:
                self._drop(arena)

    def _drop(self, arena: Arena) -> None:
        with suppress(ValueError):
            self._spare.remove(arena)

    def clear(self) -> None:
        self._spare.clear()
