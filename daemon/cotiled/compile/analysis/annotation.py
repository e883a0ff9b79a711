"""What a model's graph tells before any run: its outputs' shapes, and whether the rows of a batch stay apart."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cotile_proto.errors import LimitExceeded
from cotile_proto.v1.model_pb2 import Signature
from cotiled.compile.analysis import batchability, skeleton
from cotiled.compile.analysis.facts import Facts

_CPU_SECONDS = 60
#: Each takes a pass over the graph.
_MOST_BATCH_DIMENSIONS = 8


class _OutOfTime(BaseException):
    """Ends an analysis at its time limit. It is no Exception, so the libraries' handlers let it pass."""


def annotate(signature: Signature, model_path: Path, *, plainly: bool = False) -> None:
    """Fills in what the analysis finds, on the main thread. With `plainly`, it does nothing if that takes algebra."""
    with _limited(_CPU_SECONDS):
        obstacle, dimensions = batchability.obstacle_in_ports(signature), batchability.batch_dimensions(signature)
        model = skeleton.load(model_path, signature)
        inference = skeleton.infer_plainly(model, signature, throughout=bool(dimensions) or not obstacle)
        if inference is None:
            if plainly:
                return
            from cotiled.compile.analysis import symbolic  # It brings in sympy, which takes half a second.

            inference = symbolic.infer(model, signature)
        obstacle = obstacle or batchability.obstacle_to_stacking(model, signature, inference)
        obstacles = dict.fromkeys(dimensions, f"only {_MOST_BATCH_DIMENSIONS} batch dimensions are analysed")
        for name in dimensions[:_MOST_BATCH_DIMENSIONS]:
            obstacles[name] = batchability.obstacle_along(name, model, signature, inference)
    for port in signature.outputs:
        port.ClearField("prediction")
        if port.type.startswith("tensor(") and port.name in inference.shapes:
            port.prediction.SetInParent()
            port.prediction.dims.extend(inference.shapes[port.name])
    signature.batch_dimensions.update(obstacles)
    signature.unmergeable, signature.analysis = obstacle, Signature.DONE


def facts_of(signature: Signature, model_path: Path) -> Facts:
    """What a rewrite of the graph may rely on. That is nothing, if the analysis takes too long."""
    from cotiled.compile.analysis import symbolic

    with suppress(LimitExceeded), _limited(_CPU_SECONDS):
        return symbolic.facts(skeleton.load(model_path, signature), signature)
    return Facts()


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    """Limits the block's processor time. With wall time, the outcome would depend on the host's load."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    except _OutOfTime:
        raise LimitExceeded(f"the analysis took more than {seconds:g} s of processor time") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
