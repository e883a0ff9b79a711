"""Gives each session random sequences of its own, although onnxruntime has one seed for the whole process.

A random operator takes that seed, plus its node's index, when its session is made. A dropout takes the next of a
process-wide series of seeds at each run.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

from cotiled.drivers.common.reference import ort

_lock = threading.Lock()


class Seed:
    """One session's seed. Without a given value it is one that no other session has."""

    def __init__(self, value: int | None) -> None:
        self._value = secrets.randbits(62) if value is None else value

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with _lock:
            ort.set_seed(self._value)
            try:
                yield
            finally:
                ort.set_seed(secrets.randbits(62))

    @contextmanager
    def dropping(self) -> Iterator[None]:
        """Lets a run's dropouts continue this session's series. A probe then finds how far they went."""
        with self.in_force():
            try:
                yield
            finally:
                reached = _next_mask()
                ort.set_seed(self._value)
                self._value += next(taken for taken in count() if _next_mask() == reached)


def _next_mask() -> bytes:
    mask: bytes = _probe().run(None, {})[0].tobytes()
    return mask


@cache
def _probe() -> Any:
    import onnx

    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        probe () => (float[256] y) <int64[1] size = {256}, float ratio = {0.5}, bool training = {1}> {
            ones = ConstantOfShape<value = float[1] {1}>(size)
            y = Dropout(ones, ratio, training)
        }""")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
