"""Runs several requests as one batch: stacked along their first axis, or through a variant of the model."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cotile_proto.errors import Cancelled, DeviceLost, Error
from cotile_proto.v1.model_pb2 import Record
from cotiled.drivers.base import Call, Engine, Target, Value
from cotiled.drivers.common.variants import FAULTS, batched_name
from cotiled.logs import log
from cotiled.tile.ops.batcher import Choice, Traits
from cotiled.tile.ops.inputs import filled
from cotiled.tile.ops.model import ModelInstance
from cotiled.tile.ops.prepared import PreparedRun
from cotiled.tile.scheduling.loop import clock, unlocked
from cotiled.tile.scheduling.timeline import Timeline, run_recorded

#: Requests that are all alike could hide rows being mixed, so this many stacks of differing ones are checked too.
_VARIED_CHECKS = 3

Feed = dict[str, Any]


def traits_of(run: PreparedRun, engine: Engine) -> Traits:
    """A request's rows are guessed: as its fewest tokens, or else as the vectors of its first input."""
    plan, inputs, record = run.plan, run.inputs, run.handle.model.record
    tokens, vectors, flags = [], [], []
    for name in (port.name for port in record.signature.inputs):
        if (shape := plan.padded.get(name)) is None or not (count := math.prod(shape)):
            continue
        value = inputs[name]
        if value.dtype.kind == "b" and count == 1 and isinstance(value, np.ndarray):
            flags.append(bool(value.item()))
        elif value.dtype.kind in "iu" and len(shape) == 2:
            tokens.append(count)
        elif shape:
            vectors.append(count // shape[-1])
    rows = min(tokens or vectors[:1], default=1)
    fits = plan.is_regular and (engine.batches_empty_inputs or not any(0 in shape for shape in plan.padded.values()))
    return Traits(plan.group, rows, plan.footprint, tuple(flags) if fits else None)


class _Unsound(Exception):
    """Says why the model's requests can never be batched in this way."""


class Batch:
    def __init__(self, model: ModelInstance, choice: Choice, timelines: Sequence[Timeline]) -> None:
        self._model, self._choice, self._timelines, self._size = model, choice, timelines, 0
        self._call: Call | None = None
        self._stopped = self._contended = False
        self._clock = clock
        #: How long its engines have run.
        self._seconds = 0.0

    def stop(self) -> None:
        self._stopped = True
        if call := self._call:
            call.stop()

    @unlocked
    def run(self, runs: Sequence[PreparedRun], contended: bool) -> list[list[Value]] | None:
        """Returns each run's outputs, or None if they have to run one by one."""
        model, (variant, gain, checked) = self._model, self._choice
        self._contended, self._size, began = contended, len(runs), clock()
        if contended and model.record.kind == Record.OPTIMIZED_ONNX:
            self._clock = time.thread_time  # The run is this thread's alone, and other work cannot lengthen that.
        try:
            feeds = [run.feed() for run in runs]
            shares = self._selective(variant, runs, feeds) if variant else self._stacked(runs, feeds)
            gain.seconds = clock() - began
            varied = not variant and model.batcher.varied_checks < _VARIED_CHECKS and _vary(feeds)
            if shares and (checked or varied):
                self._check(runs, feeds, shares)
                model.batcher.varied_checks += varied
            return shares
        except DeviceLost:
            raise
        except _Unsound as reason:
            log.warning("a way of batching is given up", model=model.id, selective=bool(variant), reason=str(reason))
            if variant:
                model.batcher.variants.give_up(str(reason))
            else:
                model.batcher.stacking_fault = str(reason)
            return None
        except (Error, MemoryError):
            return None
        finally:
            self._call = None

    @unlocked
    def note_futile(self) -> None:
        """Notes that it failed although each of its requests is sound."""
        self._model.batcher.learn(self._choice.gain, self._seconds, 0.0)

    def _execute(self, engine: Engine, inputs: Feed, outputs: Mapping[str, Target]) -> list[Any]:
        began = self._clock()
        self._call = call = engine.prepare(inputs, outputs)
        if self._stopped:
            raise Cancelled("the batch was stopped")
        results = run_recorded(call, self._contended, self._timelines, self._size)
        self._seconds += self._clock() - began
        return results

    def _selective(self, variant: Engine, runs: Sequence[PreparedRun], feeds: list[Feed]) -> list[list[Value]] | None:
        """Each request's tensors are bound where they lie, as if it ran alone."""
        targets = [run.outputs.targets() for run in runs]
        outputs = _side_by_side(targets) | {FAULTS: np.empty(1, np.int64)}
        results = iter(self._execute(variant, _side_by_side(feeds), outputs))
        shares = [[next(results) for _ in own] for own in targets]
        return None if next(results).any() else shares

    def _stacked(self, runs: Sequence[PreparedRun], feeds: list[Feed]) -> list[list[Value]] | None:
        model, rows = self._model, [run.plan.rows for run in runs]
        outputs, padding = runs[0].plan.outputs, runs[0].handle.padding
        total = padding.size(padding.batch, sum(rows)) if padding.batch else sum(rows)
        batch = {}
        for name, first in feeds[0].items():
            filler = filled(name, (total - sum(rows), *first.shape[1:]), first.dtype, padding.values.get(name, 0.0))
            parts = (feed[name][:count] for feed, count in zip(feeds, rows, strict=True))
            batch[name] = np.concatenate([*parts, filler])
        if not (engine := model.engines.get(model.variant({name: array.shape for name, array in batch.items()}))):
            return None
        results = self._execute(engine, batch, dict.fromkeys(outputs))
        for name, result in zip(outputs, results, strict=True):
            if not isinstance(result, np.ndarray) or result.shape[:1] != (total,):
                raise _Unsound(f"output {name!r} does not have the batch as its first axis")
        ends = np.cumsum(rows).tolist()
        return [[result[end - count : end] for result in results] for end, count in zip(ends, rows, strict=True)]

    def _check(self, runs: Sequence[PreparedRun], feeds: list[Feed], shares: list[list[Value]]) -> None:
        """Runs each request alone, compares the results, and learns the gain."""
        model, together = self._model, self._seconds
        for run, feed, own in zip(runs, feeds, shares, strict=True):
            if not (engine := model.engines.get(run.plan.variant)):
                raise Cancelled("the request's own engine has gone")
            results = self._execute(engine, feed, dict.fromkeys(run.plan.outputs))
            for name, share, alone in zip(run.plan.outputs, own, results, strict=True):
                if not self._choice.variant:
                    alone = alone[: run.plan.rows]  # Alone, it may have been padded to a bucket.
                if not _agree(share, alone, coarse=model.record.precision in ("f16", "bf16")):
                    raise _Unsound(f"output {name!r} of a batch differed from running alone")
        model.batcher.learn(self._choice.gain, together, self._seconds - together)


def _side_by_side(tensors: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {batched_name(name, request): each for request, own in enumerate(tensors) for name, each in own.items()}


def _vary(feeds: list[Feed]) -> bool:
    return any(not np.array_equal(feed[name], feeds[0][name]) for feed in feeds[1:] for name in feed)


def _agree(share: Any, alone: Any, *, coarse: bool) -> bool:
    """Whether two results differ by rounding at most. More rows may take other kernels, which round otherwise."""
    if not (isinstance(share, np.ndarray) and isinstance(alone, np.ndarray)):
        if isinstance(share, dict) and isinstance(alone, dict):
            return share.keys() == alone.keys() and _agree([*share.values()], [*alone.values()], coarse=coarse)
        if isinstance(share, list) and isinstance(alone, list):
            pairs = zip(share, alone, strict=False)
            return len(share) == len(alone) and all(_agree(one, other, coarse=coarse) for one, other in pairs)
        return _agree(np.asarray(share), np.asarray(alone), coarse=coarse)
    if np.array_equal(share, alone):
        return True
    if share.shape != alone.shape or share.dtype.kind in "biuOU":
        return False
    wanted, tolerance = alone.astype(np.float64), 2e-2 if coarse or share.itemsize < 4 else 1e-4
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0)
    return np.allclose(share.astype(np.float64), wanted, tolerance, tolerance * scale / 4, equal_nan=True)
