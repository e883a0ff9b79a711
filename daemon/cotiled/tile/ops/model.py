"""A model or a program that is loaded on the tile, and the engines that serve its shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, TypeVar

from cotile_proto.errors import Error
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1 import model_pb2
from cotile_proto.v1.internal_pb2 import EngineWanted, Response
from cotile_proto.v1.model_pb2 import Record
from cotiled.drivers.base import Engine, Program
from cotiled.tile.scheduling.stats import Counters
from cotiled.tile.scheduling.task import Cost

if TYPE_CHECKING:
    from cotiled.tile.scheduling.executor import Tile

#: The inputs' shapes, on a device that needs an engine for each; otherwise empty.
Variant = tuple[tuple[str, Shape], ...]
Waiter = Callable[[Error | None], object]
K = TypeVar("K")
V = TypeVar("V")

#: A warning names the restless dimension when a model has needed this many variants.
_RESTLESS = 8


def remember(cache: dict[K, V], key: K, value: V, most: int) -> V:
    """Adds to a cache, in which the oldest entry makes room."""
    if len(cache) >= most and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


def variant_of(wanted: EngineWanted) -> Variant:
    return tuple(sorted((name, tuple(shape.dims)) for name, shape in wanted.shapes.items()))


class Model:
    def __init__(self, tile: Tile, model_id: int, record: Record) -> None:
        self._tile, self.id, self.record = tile, model_id, record
        self.per_shape = record.kind == Record.PER_SHAPE
        self.kernels = {kernel.name: kernel for kernel in record.kernels}
        self.program: Program | None = None
        #: The least recently used comes first.
        self.engines: dict[Variant, Engine] = {}
        #: Engines from old cache entries that have yet to give a result.
        self.unverified: set[Variant] = set()
        self.counters = Counters()
        self.not_merged = record.signature.unmergeable
        #: A client asked for batching, which on a static-shape device takes buckets for the batch.
        self.needs_buckets = False
        #: Merges that have agreed with lone runs: of requests all alike, and of different ones.
        self.checked_merges = [0, 0]
        self._waiters: dict[Variant, list[Waiter]] = {}
        self._costs: dict[Hashable, Cost] = {}
        self._sizes_seen: dict[str, set[int]] = defaultdict(set)
        self._surprises = 0
        self._abandoned: Error | None = None

    def variants(self) -> int:
        return len(self.engines) if self.per_shape else 0

    def why_not_merged(self) -> str:
        return self.not_merged or ("the batch dimension needs buckets on this device" if self.needs_buckets else "")

    def variant(self, shapes: Mapping[str, Shape]) -> Variant:
        return tuple(sorted(shapes.items())) if self.per_shape else ()

    def cost(self, kind: Hashable) -> Cost:
        return self._costs.get(kind) or remember(self._costs, kind, Cost(), 1024)

    def engine(self, variant: Variant) -> Engine | None:
        engine = self.engines.get(variant)
        if variant and engine:
            self.engines[variant] = self.engines.pop(variant)
        return engine

    def wanted(self, variant: Variant) -> bool:
        return variant in self._waiters

    def want(self, variant: Variant, waiter: Waiter, *, rebuild: bool = False) -> None:
        """Asks the front for an engine. Other shapes keep running meanwhile."""
        if error := self._abandoned:
            self._tile.after_reading(lambda: self.abandon(error))
        elif variant not in self._waiters:
            self._tile.report(Response(wanted=self._message(variant, rebuild)))
        self._waiters.setdefault(variant, []).append(waiter)

    def note_shape_churn(self, sizes: Mapping[str, int]) -> str:
        """Notes the sizes that forced a variant. Once, when there have been many, returns a warning."""
        self._surprises += 1
        if self._surprises > _RESTLESS:
            return ""
        for dim, size in sizes.items():
            self._sizes_seen[dim].add(size)
        if self._surprises < _RESTLESS or not sizes:
            return ""
        dim = max(self._sizes_seen, key=lambda dim: len(self._sizes_seen[dim]))
        return (
            f"dimension {dim!r} has taken {len(self._sizes_seen[dim])} sizes, and this device compiles for each; "
            f"load the model with buckets={{{dim!r}: [...]}}"
        )

    def receive(self, variant: Variant, outcome: Engine | Error, *, cached: bool) -> None:
        if isinstance(outcome, Engine):
            self._drop(variant)
            while len(self.engines) >= self._tile.settings.max_variants:
                self._drop(oldest := next(iter(self.engines)))
                self._tile.report(Response(evicted=self._message(oldest, False)))
            self.engines[variant] = outcome
            if cached:
                self.unverified.add(variant)
            self._tile.statistics.changed()
        for waiter in self._waiters.pop(variant, []):
            waiter(outcome if isinstance(outcome, Error) else None)

    def abandon(self, error: Error) -> None:
        """Fails whatever waits for an engine, now or later."""
        self._abandoned = error
        for variant in list(self._waiters):
            self.receive(variant, error, cached=False)

    def _drop(self, variant: Variant) -> None:
        self.unverified.discard(variant)
        if engine := self.engines.pop(variant, None):
            for client in self._tile.clients.values():
                client.plans.clear()
            self._tile.retire([engine].clear)

    def _message(self, variant: Variant, rebuild: bool) -> EngineWanted:
        shapes = {name: model_pb2.Shape(dims=shape) for name, shape in variant}
        return EngineWanted(model=self.id, shapes=shapes, rebuild=rebuild)
