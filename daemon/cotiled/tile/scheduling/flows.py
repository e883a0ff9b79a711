"""Flows, each of which is one client at one priority, and which of their waiting works may share a dispatch."""

import heapq
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import Protocol, TypeVar, cast

from cotile_proto.v1.tile_pb2 import HIGH, LOW, NORMAL
from cotiled.tile.scheduling.cost import Cost

WEIGHTS: dict[int, float] = {HIGH: 8.0, NORMAL: 1.0, LOW: 0.125}
#: The most that a flow can save up by being idle, in seconds of the tile.
CREDIT = 0.05


class Flow:
    __slots__ = ("running", "spent", "urgent", "waiting", "weight")

    def __init__(self, priority: int) -> None:
        self.weight, self.urgent = WEIGHTS[priority], priority == HIGH
        self.spent = 0.0
        self.running = 0
        self.waiting: list[Work] = []


class Work(Protocol):
    """What the scheduler sees of a task."""

    flow: Flow
    cost: Cost
    arrived: float
    exclusive: bool
    #: If it is exclusive: for how many seconds it keeps the others out. High priority passes a short isolation.
    isolation: float
    #: If it is exclusive: whether it may start beside work that has run for its `isolation`.
    may_overlap: bool
    #: Whether much of it is done by Python, on one core. Others may then start on the other cores that it was given.
    is_serial: bool
    #: A `Batcher`, if the work is batchable.
    group: Hashable
    share: float
    batchable: bool


W = TypeVar("W", bound=Work)


def companions(first: W, flows: Iterable[Flow]) -> Iterator[W]:
    """The waiting works of `first`'s group, from the flow that has spent least. They are found as they are read."""
    own, group = first.flow, first.group
    heap = [(flow.spent, index, flow) for index, flow in enumerate(flows) if flow.waiting[0].group == group]
    heapq.heapify(heap)
    while heap:
        flow = heapq.heappop(heap)[2]
        for work in islice(flow.waiting, _places(flow, own) if first.batchable else None):
            if work.group != group or work.exclusive:
                break
            yield cast(W, work)


def _places(flow: Flow, owner: Flow) -> int | None:
    """How many works a flow may add to another's batch; None for any number.

    One that has had more than its share would otherwise get still more, and make the owner wait for it.
    """
    if flow.weight < owner.weight:
        return None if flow.spent <= owner.spent else 0
    return None if flow.spent <= owner.spent + CREDIT else 1
