"""Arenas: the shared memory that holds a plain run's tensors, and the pool that lanes take them from."""

import itertools
from collections.abc import Callable, Hashable

from cotile._transport.calls import Calls
from cotile._transport.direct.mappings import SharedMapping
from cotile._transport.direct.template import RequestTemplate
from cotile._transport.waiting import Waiter
from cotile_proto.tensors import codec

_SMALLEST = 64 << 10
#: A larger arena serves one run.
_LARGEST_KEPT = 512 << 20
#: The caller may hold results in this many arenas. Further results are copied.
_MOST_LENT = 16
_TEMPLATES_KEPT = 64


class Arena:
    def __init__(self, mapping: SharedMapping) -> None:
        self.mapping, self.bytes = mapping, mapping.array()
        self.oversized = mapping.size > _LARGEST_KEPT
        self.templates: dict[Hashable, RequestTemplate] = {}
        #: The last run's template, if `refill` can repeat it.
        self.latest: RequestTemplate | None = None

    def remember(self, key: Hashable, template: RequestTemplate) -> None:
        if len(self.templates) >= _TEMPLATES_KEPT:
            del self.templates[next(iter(self.templates))]
        self.templates[key] = template

    def forget_templates(self) -> None:
        self.templates.clear()
        self.latest = None


class ArenaPool:
    def __init__(self, calls: Calls, lane_count: Callable[[], int]) -> None:
        self._calls, self._lane_count = calls, lane_count
        self._numbers = itertools.count(1)
        self._spare: list[Arena] = []
        self._lent: set[int] = set()
        #: Extra bytes for the outputs whose size is known only after the run. It grows as they do.
        self.headroom = 0

    async def map(self, size: int, waiter: Waiter) -> SharedMapping:
        mapping = SharedMapping(self._calls, next(self._numbers), size)
        await mapping.share(waiter)
        return mapping

    async def new(self, size: int, waiter: Waiter) -> Arena:
        rounded = size if size > _LARGEST_KEPT else max(_SMALLEST, 1 << (size - 1).bit_length())
        return Arena(await self.map(rounded, waiter))

    def spare(self) -> Arena | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None

    def expect_outputs(self, size: int) -> None:
        """Notes that this many bytes of a run's outputs did not fit in its arena."""
        self.headroom = min(max(self.headroom, size * 5 // 4), _LARGEST_KEPT // 2)

    def lend(self, arena: Arena) -> codec.Array | None:
        """The arena's bytes, for the caller to keep. It becomes a spare once the caller has let go of them."""
        if len(self._lent) >= _MOST_LENT:
            return None
        mapping = arena.mapping
        self._lent.add(mapping.number)

        def returned() -> None:
            self._lent.discard(mapping.number)
            reusable = not (mapping.private or self._calls.lost or arena.oversized)
            if reusable and len(self._spare) <= self._lane_count():
                self._spare.append(arena)

        return mapping.lend(returned)

    def clear(self) -> None:
        self._spare.clear()
