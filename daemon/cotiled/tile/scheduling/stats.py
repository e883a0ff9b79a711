"""Counts what the tile does."""

from collections.abc import Callable, Sequence

from cotile_proto.v1.status_pb2 import Usage


class Counters:
    """The counts of one client, one model, or the whole tile."""

    __slots__ = ("device_seconds", "failures", "latency_seconds", "merged", "requests")

    def __init__(self) -> None:
        self.requests = self.failures = self.merged = 0
        self.device_seconds = self.latency_seconds = 0.0

    def usage(self, queued: int) -> Usage:
        return Usage(queued=queued, **{name: getattr(self, name) for name in self.__slots__})


class Statistics:
    def __init__(self) -> None:
        self.total = Counters()
        #: Entry i counts the requests that were answered in under 2^i microseconds, and not in half of that.
        self.histogram = [0] * 48
        #: Called when memory, or what is loaded, has changed.
        self.changed: Callable[[], object] = lambda: None

    def count(self, counters: Sequence[Counters], seconds: float, latency: float, failed: bool) -> None:
        self.histogram[int(abs(latency) * 1e6).bit_length()] += 1
        for each in counters:
            each.requests += 1
            each.device_seconds += seconds
            each.latency_seconds += latency
            if failed:
                each.failures += 1

    def count_batched(self, counters: Sequence[Counters]) -> None:
        for each in counters:
            each.merged += 1
