"""What a model's graph tells before any run: its outputs' shapes, and whether requests can be batched."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cotile_proto.v1.model_pb2 import Signature
from cotiled.compile.analysis import batchability, skeleton

_CPU_SECONDS = 30


class _OutOfTime(BaseException):
    """Ends an analysis at its time limit. It is no Exception, so the libraries' handlers let it pass."""


def annotate(signature: Signature, model_path: Path) -> None:
    """Fills in the outputs' predictions and `unmergeable`. It must be called on the main thread.

    It never fails: a model that defeats it, or takes too long, runs with no predictions and unbatched.
    """
    obstacle = batchability.obstacle_in_ports(signature)
    signature.unmergeable = obstacle or "its graph could not be analysed"
    for port in signature.outputs:
        port.ClearField("prediction")
    with suppress(Exception, _OutOfTime), _limited(_CPU_SECONDS):
        model = skeleton.load(model_path, signature)
        inference = skeleton.infer_plainly(model, signature, throughout=not obstacle)
        if inference is None:
            from cotiled.compile.analysis import symbolic  # It brings in sympy, which takes half a second.

            inference = symbolic.infer(model, signature)
        for port in signature.outputs:
            if port.type.startswith("tensor(") and port.name in inference.shapes:
                port.prediction.SetInParent()
                port.prediction.dims.extend(inference.shapes[port.name])
        signature.unmergeable = obstacle or batchability.obstacle_in_graph(model, signature, inference)


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    """Limits the block's processor time. With wall time, what is cached would depend on the host's load."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
