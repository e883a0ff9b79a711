"""The engines that serve several of a model's requests in one run, by selective batching."""

from collections.abc import Callable

from cotile_proto.errors import Error, Unsupported
from cotile_proto.v1.model_pb2 import BatchVariant, Record
from cotiled.drivers.base import Engine
from cotiled.drivers.common.variants import CANNOT_SHARE, SIZES

#: Weights smaller than this stay in a core's cache, so reading them once for several requests saves nothing.
_LEAST_BYTES = 256 << 10


class Variants:
    """Each is asked for when a batch could first have used it. No request waits for one."""

    def __init__(self, record: Record, ask: Callable[[BatchVariant], object], *, compiled: bool) -> None:
        """`compiled` says that the device's driver compiles variants, so that they need not share the weights."""
        self._ask = ask
        #: By the number of requests, and whether the engine is for a contended tile.
        self.engines: dict[tuple[int, bool], Engine] = {}
        #: Why there are none, and will be none; empty if there may be.
        self.obstacle = ""
        #: Whether one is on its way. They come one at a time, so that they take one core at most.
        self.pending = False
        self._refused: set[tuple[int, bool]] = set()
        if not compiled and record.kind != Record.OPTIMIZED_ONNX:
            self.give_up(CANNOT_SHARE)
        elif sum(blob.size for blob in record.files.values()) < _LEAST_BYTES:
            self.give_up("its weights are too small to gain by it")

    def usable(self, requests: int, contended: bool) -> list[tuple[int, Engine]]:
        """The variants that so many requests can fill, from the largest. The largest is asked for if it is missing."""
        sizes = [size for size in reversed(SIZES) if size <= requests and (size, contended) not in self._refused]
        if sizes and (sizes[0], contended) not in self.engines and not self.pending:
            self.pending = True
            self._ask(BatchVariant(size=sizes[0], contended=contended))
        return [(size, engine) for size in sizes if (engine := self.engines.get((size, contended)))]

    def receive(self, variant: BatchVariant, outcome: Engine | Error) -> None:
        self.pending = False
        if isinstance(outcome, Engine):
            if not self.obstacle:
                self.engines[variant.size, variant.contended] = outcome
        elif isinstance(outcome, Unsupported) or (variant.size == SIZES[0] and not self.engines):
            self.give_up(str(outcome))
        else:  # A smaller one may still fit.
            self._refused.add((variant.size, variant.contended))

    def give_up(self, why: str) -> None:
        self.obstacle, self.engines = self.obstacle or why, {}
