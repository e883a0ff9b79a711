"""Counts what the tile does."""

from collections.abc import Callable, Sequence

from cotile_proto.v1.status_pb2 import Usage


class Counters:
    """The counts of one client, one model, or the whole tile."""

    __slots__ = ("device_seconds", "failures", "histogram", "latency_seconds", "merged")

    def __init__(self) -> None:
        #: Entry i counts the requests that were answered in under 2^i microseconds, and not in half of that.
        self.histogram = [0] * 48
        self.failures = self.merged = 0
        self.device_seconds = self.latency_seconds = 0.0

    @property
    def requests(self) -> int:
        return sum(self.histogram)

    def usage(self, queued: int) -> Usage:
        counts = ("requests", "failures", "merged", "device_seconds", "latency_seconds")
        return Usage(queued=queued, **{name: getattr(self, name) for name in counts})


def count(counters: Sequence[Counters], seconds: float, latency: float) -> None:
    bucket = int(latency * 1e6).bit_length()
    for each in counters:
        each.histogram[bucket] += 1
        each.device_seconds += seconds
        each.latency_seconds += latency


def count_outcome(counters: Sequence[Counters], *, failed: bool, batched: bool) -> None:
    for each in counters:
        each.failures += failed
        each.merged += batched


class Statistics:
    def __init__(self) -> None:
        self.total = Counters()
        #: The LTS fences that have passed, and the time that frees waited in them.
        self.fences, self.fence_seconds = 0, 0.0
        #: Called when memory, or what is loaded, has changed.
        self.changed: Callable[[], object] = lambda: None
