"""A model or a program that is loaded on the tile, and the engines that serve its shapes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from cotile_proto.errors import Error
from cotile_proto.tensors.shapes import Shape
from cotile_proto.v1 import model_pb2
from cotile_proto.v1.internal_pb2 import EngineWanted, Response
from cotile_proto.v1.model_pb2 import Record, Signature
from cotiled.config.settings import LiveSettings
from cotiled.drivers.base import Engine, Program
from cotiled.tile.ops.batcher import Batcher
from cotiled.tile.ops.variants import Variants
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.stats import Counters
from cotiled.tile.scheduling.task import Resume

#: The inputs' shapes, and the values of those that select it too. It is empty where one engine serves all.
Variant = tuple[tuple[str, Shape, bytes | None], ...]
K = TypeVar("K")
V = TypeVar("V")

#: A warning names the dimension that keeps changing when a model has needed this many variants.
_SHAPE_CHURN = 8
NEEDS_BUCKETS = "the batch dimension needs buckets on this device"


def remember(cache: dict[K, V], key: K, value: V, most: int) -> V:
    """Adds to a cache, in which the oldest entry makes room."""
    if len(cache) >= most and key not in cache:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


def variant_of(wanted: EngineWanted) -> Variant:
    shapes = sorted(wanted.shapes.items())
    return tuple((name, tuple(each.dims), each.value if each.HasField("value") else None) for name, each in shapes)


class ModelInstance:
    def __init__(
        self,
        model_id: int,
        folder: Path,
        record: Record,
        executor: Executor,
        settings: LiveSettings,
        tell_front: Callable[[Response], object],
        invalidate: Callable[[object], object],
        *,
        compiles_variants: bool = False,
    ) -> None:
        """`invalidate` is called with the instance when one of its engines goes."""
        self.id, self.folder, self.record = model_id, folder, record
        self._executor, self._settings, self._tell_front, self._invalidate = executor, settings, tell_front, invalidate
        self.per_shape = record.kind == Record.PER_SHAPE
        self.value_inputs = tuple(record.value_inputs)
        self.kernels = {kernel.name: kernel for kernel in record.kernels}
        self.program: Program | None = None
        #: The least recently used comes first. A handle to a random model has an engine of its own instead.
        self.engines: dict[Variant, Engine] = {}
        #: What the callers who waited for an engine are to be told of it.
        self.warnings: dict[Variant, Sequence[str]] = {}
        #: Engines from old cache entries that have yet to give a result.
        self.unverified: set[Variant] = set()
        self.counters = Counters()
        self.batcher = Batcher(record, Variants(record, self._ask_for_batch, compiled=compiles_variants))
        #: Whether a client asked for batching, which on a static-shape device takes buckets for the batch.
        self.needs_buckets = False
        #: Who waits for each engine, with their clients; and the engines on their way, with the client that asked.
        self._waiters: dict[Variant, dict[Resume, int]] = {}
        self._asked: dict[Variant, int] = {}
        self._costs: dict[Hashable, Cost] = {}
        self._sizes_seen: dict[str, set[int]] = defaultdict(set)
        self._variants_wanted = 0
        self._abandoned: Error | None = None

    def _ask_for_batch(self, batch: model_pb2.BatchVariant) -> None:
        self._tell_front(Response(wanted=EngineWanted(model=self.id, batch=batch)))

    def set_signature(self, signature: Signature) -> None:
        if self.record.signature.analysis == Signature.PENDING:
            self.record.signature.CopyFrom(signature)
            self._invalidate(self)
            self._executor.statistics.changed()

    def variants(self) -> int:
        return len(self.engines if self.per_shape else self.batcher.variants.engines)

    def why_not_batched(self) -> str:
        """For status. Until a variant has been loaded, what speaks against stacking is reason enough."""
        batcher = self.batcher
        why = batcher.obstacle() or ("" if batcher.variants.engines else batcher.stacking_obstacle)
        return why or (NEEDS_BUCKETS if self.needs_buckets else "")

    def variant(self, shapes: Mapping[str, Shape], values: Mapping[str, bytes] = {}) -> Variant:
        return tuple((name, shapes[name], values.get(name)) for name in sorted(shapes)) if self.per_shape else ()

    def cost(self, kind: Hashable) -> Cost:
        return self._costs.get(kind) or remember(self._costs, kind, Cost(), 1024)

    def engine(self, variant: Variant) -> Engine | None:
        engine = self.engines.get(variant)
        if variant and engine:
            self.engines[variant] = self.engines.pop(variant)
        return engine

    def is_wanted(self, variant: Variant) -> bool:
        return variant in self._waiters or variant in self._asked

    def want(self, variant: Variant, resume: Resume, client: int = 0, *, rebuild: bool = False) -> None:
        """Asks the front for an engine, and has `resume` called when it has come. Other shapes keep running."""
        self._waiters.setdefault(variant, {})[resume] = client
        if error := self._abandoned:
            self._executor.loop.after_reading(lambda: self.abandon(error))
        else:
            self._ask([variant], rebuild)

    def withdraw(self, variant: Variant, resume: Resume) -> None:
        """Takes back a `want`. If nobody else waits, and its compile has not been asked for, there is none."""
        if (waiters := self._waiters.get(variant)) and waiters.pop(resume, None) is not None and not waiters:
            del self._waiters[variant]

    def _ask(self, variants: Iterable[Variant], rebuild: bool = False) -> None:
        """A client has only as many on their way as can be compiled at once, so that others need not wait for more."""
        counts, most = Counter(self._asked.values()), self._settings.now.compile_jobs
        for variant in variants:
            client = min(self._waiters[variant].values(), key=counts.__getitem__)
            if variant not in self._asked and (not client or counts[client] < most):
                self._asked[variant] = client
                counts[client] += 1
                self._tell_front(Response(wanted=self._message(variant, rebuild)))

    def resume_soon(self, resume: Resume) -> None:
        self._executor.loop.after_reading(lambda: resume(None))

    def note_shape_churn(self, sizes: Mapping[str, int]) -> str:
        """Notes the sizes that forced a variant. Once, when there have been many, returns a warning."""
        self._variants_wanted += 1
        if self._variants_wanted > _SHAPE_CHURN:
            return ""
        for dim, size in sizes.items():
            self._sizes_seen[dim].add(size)
        if self._variants_wanted < _SHAPE_CHURN or not sizes:
            return ""
        dim = max(self._sizes_seen, key=lambda dim: len(self._sizes_seen[dim]))
        return (
            f"dimension {dim!r} has taken {len(self._sizes_seen[dim])} sizes, and this device compiles for each; "
            f"load the model with buckets={{{dim!r}: [...]}}"
        )

    def receive(
        self, variant: Variant, outcome: Engine | Error, cached: bool = False, warnings: Sequence[str] = ()
    ) -> None:
        """Takes an engine that the front has had loaded, or the reason why there is none."""
        if isinstance(outcome, Engine):
            self._drop(variant)
            while len(self.engines) >= self._settings.now.max_variants:
                self._drop(oldest := next(iter(self.engines)))
                self._tell_front(Response(evicted=self._message(oldest, False)))
            self.engines[variant], self.warnings[variant] = outcome, warnings
            if cached:
                self.unverified.add(variant)
            self._executor.statistics.changed()
        self._asked.pop(variant, None)
        for resume in self._waiters.pop(variant, {}):
            resume(outcome if isinstance(outcome, Error) else None)
        if not self._abandoned:
            self._ask(self._waiters)

    def abandon(self, error: Error) -> None:
        """Fails whatever waits for an engine, now or later."""
        self._abandoned = error
        for variant in list(self._waiters):
            self.receive(variant, error)

    def _drop(self, variant: Variant) -> None:
        self.unverified.discard(variant)
        self.warnings.pop(variant, None)
        if self.engines.pop(variant, None):
            self._invalidate(self)

    def _message(self, variant: Variant, rebuild: bool) -> EngineWanted:
        shapes = {name: model_pb2.Shape(dims=shape, value=value) for name, shape, value in variant}
        return EngineWanted(model=self.id, shapes=shapes, rebuild=rebuild)
