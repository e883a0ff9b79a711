"""Counts each named model's requests on this protocol, and their times."""

import time
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

from cotile_proto.v1.inference_pb2 import ModelStatistics
from cotiled.front.kserve.tensors import VERSION
from cotiled.front.models.registry import Registry


class Phases(NamedTuple):
    """The seconds that a successful request took, and their parts. The names are those of InferStatistics."""

    success: float = 0
    queue: float = 0
    compute_input: float = 0
    compute_infer: float = 0
    compute_output: float = 0


@dataclass
class _Counters:
    successes: int = 0
    phases: tuple[float, ...] = Phases()
    failures: int = 0
    failed_seconds: float = 0
    latest: float = 0


class Statistics:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._counters: dict[str, _Counters] = {}

    def _touch(self, name: str) -> _Counters:
        if not (counters := self._counters.get(name)):
            self._counters = {known: kept for known, kept in self._counters.items() if known in self._registry.all}
            counters = self._counters[name] = _Counters()
        counters.latest = time.time()
        return counters

    def succeeded(self, name: str, phases: Phases) -> None:
        counters = self._touch(name)
        counters.successes += 1
        counters.phases = tuple(map(add, counters.phases, phases))

    def failed(self, name: str, seconds: float) -> None:
        counters = self._touch(name)
        counters.failures += 1
        counters.failed_seconds += seconds

    def of(self, name: str) -> ModelStatistics:
        counters = self._counters.get(name, _Counters())
        entry = ModelStatistics(name=name, version=VERSION, last_inference=int(counters.latest * 1000))
        entry.inference_count = entry.execution_count = counters.successes
        for phase, seconds in zip(Phases._fields, counters.phases, strict=True):
            duration = getattr(entry.inference_stats, phase)
            duration.count, duration.ns = counters.successes, int(seconds * 1e9)
        failed = entry.inference_stats.fail
        failed.count, failed.ns = counters.failures, int(counters.failed_seconds * 1e9)
        return entry
