"""Pushes the tile's statistics to the front. The push is also the sign that the worker is alive."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable

import numpy as np

from cotile_proto.v1.internal_pb2 import Response
from cotile_proto.v1.status_pb2 import Memory
from cotiled.drivers.base import MemoryInfo
from cotiled.tile.memory.allocator import Allocator
from cotiled.tile.ops.model import ModelInstance
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import clock
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import ClientResources

_PERIOD = 0.5
#: How soon the front hears of a change in memory or in what is loaded, if pushing takes at most this share of the time.
_SOON, _SHARE = 0.02, 0.05


class Heartbeat:
    def __init__(
        self,
        front: Channel,
        executor: Executor,
        allocator: Allocator,
        clients: Callable[[], Iterable[ClientResources]],
        models: Collection[ModelInstance],
    ) -> None:
        self._front, self._executor, self._allocator = front, executor, allocator
        self._clients, self._models = clients, models
        self._due_soon, self._delay = False, _SOON
        self._memory = allocator.driver.memory_info()
        self._asking = False
        executor.statistics.changed = self._push_soon

    def beat(self) -> None:
        self._allocator.trim_if_idle(clock())
        self._push()
        if self._memory and not self._asking:  # The driver may take its time.
            self._asking = True
            self._executor.loop.in_background(self._allocator.driver.memory_info, self._note_memory)
        self._executor.after_seconds(_PERIOD, self.beat)

    def _note_memory(self, answer: object) -> None:
        self._asking = False
        if isinstance(answer, MemoryInfo):
            self._memory = answer

    def _push_soon(self) -> None:
        if not self._due_soon:
            self._due_soon = True
            self._executor.after_seconds(self._delay, self._push)

    def _push(self) -> None:
        self._due_soon = False
        if self._front.backlog:
            return
        began = time.thread_time()
        executor, allocator, response = self._executor, self._allocator, Response()
        statistics, device = response.statistics, response.statistics.device
        tasks = [task for task in executor.unfinished() if task.counters]
        queued = Counter(counters for task in tasks for counters in task.counters)
        for client in self._clients():
            quota = client.quota
            held = Memory(allocated_bytes=quota.allocated, held_back_bytes=quota.held_back, shared_bytes=quota.shared)
            held.unread_bytes = quota.unread
            device.memory.unread_bytes += quota.unread
            statistics.clients.add(id=quota.client, usage=client.counters.usage(queued[client.counters]), memory=held)
            device.memory.shared_bytes += quota.shared
        for model in self._models:
            usage = model.counters.usage(queued[model.counters])
            shown = statistics.models.add(
                id=model.id, usage=usage, variants=model.variants(), not_merged=model.why_not_batched()
            )
            if usage.requests:
                shown.latency_histogram.extend(np.trim_zeros(model.counters.histogram, "b"))
        device.usage.CopyFrom(executor.statistics.total.usage(len(tasks)))
        device.latency_histogram.extend(executor.statistics.total.histogram)
        device.usage.fences, device.usage.fence_seconds = executor.statistics.fences, executor.statistics.fence_seconds
        device.memory.allocated_bytes, device.memory.held_back_bytes = allocator.allocated, allocator.held_back
        device.memory.pooled_bytes = allocator.pool.size
        if self._memory:
            device.memory.device_total_bytes, device.memory.device_used_bytes = self._memory
        transfers = allocator.driver.transfers
        device.usage.bytes_to_device, device.usage.bytes_from_device = transfers.to_device, transfers.from_device
        statistics.abandoned = len(executor.abandoned)
        starts = (each.started for each in executor.running() if each.works[0].watched)
        statistics.longest_seconds = clock() - min(starts, default=clock())
        self._front.send(response.SerializeToString())
        self._delay = max(_SOON, (time.thread_time() - began) / _SHARE)
