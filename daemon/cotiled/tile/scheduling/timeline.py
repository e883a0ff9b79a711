"""Where one request's time goes."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from cotile_proto.v1.trace_pb2 import Phase, Span
from cotiled.drivers.base import Call, Value
from cotiled.tile.scheduling.loop import clock, unlocked

Kind: TypeAlias = "Phase.Kind.ValueType"
#: The number that the members of a batch share, and how many they are.
BatchTag = tuple[int, int]

#: A command list can have any number of phases. Beyond this many, only their seconds are kept.
_MOST_PHASES = 512
_KINDS = len(Phase.Kind.keys())
_ALONE = 0, 0
_batch_numbers = itertools.count(1)


class Timeline:
    """A request's phases. Only a request that is being recorded has one."""

    #: The clients of the other requests in its batch.
    batched_with: Sequence[int] = ()
    kernels: Sequence[str] = ()
    inline = False

    def __init__(self, client: int, user: str, kind: str, model: int, phase: Kind, now: float) -> None:
        self.client, self.user, self._kind, self._model = client, user, kind, model
        self.began = self.since = now
        self.phase, self._batch = phase, _ALONE
        self._past: list[tuple[Kind, float, BatchTag]] = []
        #: How long the past phases took, by kind.
        self.seconds = [0.0] * _KINDS

    def enter(self, phase: Kind, now: float, batch: BatchTag = _ALONE) -> None:
        if phase == self.phase and batch == self._batch:
            return
        if now > self.since:
            self.seconds[self.phase] += now - self.since
            if len(self._past) <= _MOST_PHASES:
                self._past.append((self.phase, self.since, self._batch))
            self.since = now
        self.phase, self._batch = phase, batch

    def span(self, now: float) -> Span:
        span = Span(client=self.client, kind=self._kind, model=self._model, end=now, inline=self.inline)
        if self.kernels:
            span.kernels.extend(itertools.islice(dict.fromkeys(self.kernels), 8))
        phases = [*self._past, (self.phase, self.since, self._batch)]
        if len(phases) > _MOST_PHASES:
            phases[_MOST_PHASES:] = [(Phase.OMITTED, phases[_MOST_PHASES][1], _ALONE)]
        for kind, start, (batch, size) in phases:
            span.phases.add(kind=kind, start=start, batch=batch, batch_size=size)
        return span


@unlocked
def run_recorded(call: Call, contended: bool, timelines: Sequence[Timeline], batch_size: int = 0) -> list[Value]:
    """Runs a call, as the running phase of these requests. What the tile does before and after it is copying."""
    now, batch = clock(), (next(_batch_numbers), batch_size) if batch_size else _ALONE
    for timeline in timelines:
        timeline.enter(Phase.RUNNING, now, batch)
    try:
        return call.run(contended)
    finally:
        now = clock()
        for timeline in timelines:
            timeline.enter(Phase.COPYING, now)
