"""Counts what the tile does, and pushes that to the front. The push is also the worker's heartbeat."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cotile_proto.v1.internal_pb2 import Response
from cotile_proto.v1.status_pb2 import Memory, Usage
from cotiled.tile.scheduling.loop import clock
from cotiled.tile.scheduling.task import Task

if TYPE_CHECKING:
    from cotiled.tile.scheduling.executor import Tile

_PERIOD = 0.5
#: How soon the front hears of a change in memory or in what is loaded.
_SOON = 0.02


class Counters:
    __slots__ = ("device_seconds", "failures", "latency_seconds", "merged", "requests")

    def __init__(self) -> None:
        self.requests = self.failures = self.merged = 0
        self.device_seconds = self.latency_seconds = 0.0

    def usage(self, queued: int) -> Usage:
        return Usage(queued=queued, **{name: getattr(self, name) for name in self.__slots__})


class Statistics:
    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self.total = Counters()
        self._histogram = [0] * 48
        self._soon = False

    def count(self, client: Counters, model: Counters, seconds: float, latency: float, failed: bool) -> None:
        self._histogram[int(abs(latency) * 1e6).bit_length()] += 1
        for counters in (self.total, client, model):
            counters.requests += 1
            counters.device_seconds += seconds
            counters.latency_seconds += latency
            if failed:
                counters.failures += 1

    def count_merged(self, task: Task) -> None:
        for counters in (self.total, task.client.counters, task.counters):
            assert counters is not None
            counters.merged += 1

    def changed(self) -> None:
        if not self._soon:
            self._soon = True
            self._tile.after_seconds(_SOON, self.push)

    def beat(self) -> None:
        self._tile.memory.trim_if_idle(clock())
        self.push()
        self._tile.after_seconds(_PERIOD, self.beat)

    def push(self) -> None:
        self._soon = False
        tile, report = self._tile, Response()
        if tile.front.backlog:
            return
        statistics, memory = report.statistics, tile.memory
        tasks = [task for queue in tile.queues for task in queue.pending.values() if not task.transfer]
        queued: dict[Counters | None, int] = {}
        for task in tasks:
            for counters in (task.client.counters, task.counters):
                queued[counters] = queued.get(counters, 0) + 1
        for client in tile.clients.values():
            quota = client.quota
            held = Memory(allocated_bytes=quota.allocated, held_back_bytes=quota.held_back, shared_bytes=quota.shared)
            statistics.clients.add(
                id=client.id, usage=client.counters.usage(queued.get(client.counters, 0)), memory=held
            )
        for model in tile.models.values():
            usage = model.counters.usage(queued.get(model.counters, 0))
            statistics.models.add(
                id=model.id, usage=usage, variants=model.variants(), not_merged=model.why_not_merged()
            )
        statistics.device.usage.CopyFrom(self.total.usage(len(tasks)))
        statistics.device.latency_histogram.extend(self._histogram)
        statistics.device.memory.CopyFrom(
            Memory(
                allocated_bytes=memory.allocated,
                held_back_bytes=memory.held_back,
                pooled_bytes=memory.pool.size,
                shared_bytes=sum(client.quota.shared for client in tile.clients.values()),
            )
        )
        statistics.longest_seconds = clock() - min((job.started for job in tile.running()), default=clock())
        tile.report(report)
