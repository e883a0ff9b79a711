"""Checks a kernel graph on the device itself, against the answers that onnxruntime gave in the compile job."""

import numpy as np

from cotile_proto.errors import InvalidArgument, Unsupported
from cotiled.drivers.base import Engine
from cotiled.drivers.memory import Array
from cotiled.drivers.sycl.graph import Stored

_MASK = -1e4


def verify(engine: Engine, stored: Stored, device: str) -> None:
    for sample in stored.samples:
        inputs, expected = _named(sample, "input"), _named(sample, "output")
        try:
            results = engine.prepare(inputs, dict.fromkeys(expected)).run(contended=False)
        except InvalidArgument as error:
            raise _refusal(device, str(error)) from None
        for (name, right), result in zip(expected.items(), results, strict=True):
            assert isinstance(result, np.ndarray)
            if (wrong := np.flatnonzero(~agrees(result, right, stored.graph.tolerance))).size:
                raise _refusal(
                    device,
                    f"output {name!r} differs in {wrong.size} of {right.size} elements, "
                    f"such as {result.flat[wrong[0]]} for {right.flat[wrong[0]]}",
                )


def agrees(result: Array, right: Array, tolerance: float) -> Array:
    """For each element. A small one may be the difference of large ones, so the tensor's mean size counts too."""
    if right.dtype.kind != "f":
        return np.asarray(result == right)
    result, right = result.astype(np.float64), right.astype(np.float64)
    # A mask's huge numbers would hide every error. They absorb what is added to them, and so are all the least.
    finite = right[np.abs(right) < 1e30]
    sizes = np.abs(finite[finite > min(finite.min(initial=0), _MASK)])
    scale = sizes.mean() if sizes.size else 0.0
    return np.asarray(np.isclose(result, right, tolerance, tolerance * max(scale, 1e-6), equal_nan=True))


def _named(sample: dict[str, Array], kind: str) -> dict[str, Array]:
    return {block.partition(":")[2]: array for block, array in sample.items() if block.startswith(f"{kind}:")}


def _refusal(device: str, what: str) -> Unsupported:
    return Unsupported(
        f"on {device} the compiled model does not give onnxruntime's answer to a seeded input, "
        f"so it is not served: {what}; use an ort device"
    )
