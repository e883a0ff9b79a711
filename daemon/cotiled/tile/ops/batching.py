"""Runs several clients' requests as one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cotile_proto.errors import DeviceLost, Error
from cotiled.drivers.base import Array, Engine, HostValue
from cotiled.logs import log
from cotiled.tile.ops.inputs import filled
from cotiled.tile.ops.model import Model
from cotiled.tile.ops.prepared import PreparedRun

#: This many of a model's first merges are compared with running each request alone.
_CHECKS = 3


class _NotMergeable(Exception):
    """Says why this model's requests can never be merged."""


def run_merged(model: Model, plans: Sequence[PreparedRun], wide: bool) -> list[list[HostValue]] | None:
    """Each plan's outputs, or None if the requests have to run one by one. Called without the lock."""
    try:
        return None if model.not_merged else _run(model, plans, wide)
    except DeviceLost:
        raise
    except _NotMergeable as reason:
        model.not_merged = str(reason)
        log.warning("the model's requests will not be merged", model=model.id, reason=model.not_merged)
        return None
    except Error:
        return None


def _run(model: Model, plans: Sequence[PreparedRun], wide: bool) -> list[list[HostValue]] | None:
    feeds: list[dict[str, Any]] = [plan.feed() for plan in plans]
    rows = [plan.layout.rows for plan in plans]
    outputs, padding = plans[0].layout.outputs, plans[0].grant.padding
    total = padding.size(padding.batch, sum(rows)) if padding.batch else sum(rows)
    batch = {}
    for name, first in feeds[0].items():
        filler = filled(name, (total - sum(rows), *first.shape[1:]), first.dtype, padding.values.get(name, 0.0))
        batch[name] = np.concatenate([*(feed[name][:count] for feed, count in zip(feeds, rows, strict=True)), filler])
    if not (engine := model.engines.get(model.variant({name: array.shape for name, array in batch.items()}))):
        return None
    results: list[Any] = engine.prepare(batch, dict.fromkeys(outputs)).run(wide)
    for name, result in zip(outputs, results, strict=True):
        if not isinstance(result, np.ndarray) or result.shape[:1] != (total,):
            raise _NotMergeable(f"output {name!r} does not have the batch as its first axis")
    ends = np.cumsum(rows).tolist()
    split: list[Any] = [
        [result[end - count : end] for result in results] for end, count in zip(ends, rows, strict=True)
    ]

    if model.checked_merges[1] < _CHECKS:
        # Requests that are all alike could hide rows being mixed, so they do not use up the checks.
        varied = any(not np.array_equal(feed[name], feeds[0][name]) for feed in feeds for name in feed)
        if model.checked_merges[varied] < _CHECKS:
            for plan, feed, shares in zip(plans, feeds, split, strict=True):
                if not (lone := model.engines.get(plan.layout.variant)):
                    return None
                if name := _differing(model, lone, feed, outputs, shares, wide):
                    raise _NotMergeable(f"output {name!r} of a merged run differed from running alone")
            model.checked_merges[varied] += 1
    return split


def _differing(
    model: Model, engine: Engine, feed: dict[str, Any], outputs: list[str], shares: list[Array], wide: bool
) -> str:
    alone: list[Any] = engine.prepare(feed, dict.fromkeys(outputs)).run(wide)
    for name, share, whole in zip(outputs, shares, alone, strict=True):
        expected = whole[: len(share)]
        if expected.shape != share.shape:
            return name
        if share.dtype.kind in "biuO":
            same = np.array_equal(share, expected)
        else:  # Another batch size may take other kernels, which round otherwise.
            coarse = share.itemsize < 4 or model.record.precision in ("f16", "bf16")
            wanted, tolerance = expected.astype(np.float64), 2e-2 if coarse else 1e-4
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0)
            same = np.allclose(share.astype(np.float64), wanted, tolerance, tolerance * scale / 4, equal_nan=True)
        if not same:
            return name
    return ""
