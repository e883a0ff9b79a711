"""The cases' ONNX models, written field by field because a client need not have the `onnx` package.

The numbers are those of the fields in `onnx.proto`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotile_proto import wire
from cotile_proto.tensors import dtypes

Array = NDArray[Any]
_Field = tuple[int, int | str | bytes]
#: An element type, and sizes or their names.
_Type = tuple[type, Sequence[int | str]]


def _message(*fields: _Field) -> bytes:
    return b"".join(
        wire.integer(number, value)
        if isinstance(value, int)
        else wire.delimited(number, value.encode() if isinstance(value, str) else value)
        for number, value in fields
    )


def _element(dtype: Any) -> int:
    return dtypes.from_numpy(np.dtype(dtype)).number


def _value(name: str, dtype: type, dims: Sequence[int | str]) -> bytes:
    shape = _message(*((1, _message((1 if isinstance(dim, int) else 2, dim))) for dim in dims))
    return _message((1, name), (2, _message((1, _message((1, _element(dtype)), (2, shape))))))


def _tensor(name: str, array: Array) -> bytes:
    return _message(*((1, size) for size in array.shape), (2, _element(array.dtype)), (8, name), (9, array.tobytes()))


def _node(output: str, operator: str, *inputs: str) -> bytes:
    return _message(*((1, name) for name in inputs), (2, output), (3, output), (4, operator))


def _model(x: _Type, y: _Type, nodes: Sequence[str], weights: Mapping[str, Array]) -> bytes:
    """A model from `x` to `y`. A node is written as its output, its operator and its inputs."""
    graph = _message(
        *((1, _node(*node.split())) for node in nodes),
        (2, "check"),
        *((5, _tensor(name, array)) for name, array in weights.items()),
        (11, _value("x", *x)),
        (12, _value("y", *y)),
    )
    return _message((1, 8), (7, graph), (8, _message((2, 17))))  # IR version 8, and operator set 17.


def noise(*shape: int, seed: int = 0) -> Array:
    """Numbers from -1 to 1, the same each time."""
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


#: y = x + 1.
STEP = _model((np.float32, ["n"]), (np.float32, ["n"]), ["y Add x one"], {"one": np.ones(1, np.float32)})

#: The places of the positive among 16 numbers. A provider that leaves NonZero to the CPU still has a node to run.
POSITIVE = _model((np.float32, [16]), (np.int64, [1, "found"]), ["active Relu x", "y NonZero active"], {})

_FILTERS, _DENSE = noise(8, 3, 3, 3, seed=1) / 3, noise(8 * 6 * 6, 16, seed=2) / 4
IMAGE = (3, 8, 8)
#: A small image classifier.
NETWORK = _model(
    (np.float32, ["batch", *IMAGE]),
    (np.float32, ["batch", 16]),
    ["maps Conv x filters", "active Relu maps", "rows Flatten active", "scores MatMul rows dense", "y Softmax scores"],
    {"filters": _FILTERS, "dense": _DENSE},
)


def network(x: Array) -> Array:
    """What NETWORK gives, worked out in 64 bits."""
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), axis=(2, 3))
    active = np.maximum(np.einsum("nchwij,fcij->nfhw", windows, _FILTERS), 0)
    powers = np.exp(active.reshape(len(x), -1) @ _DENSE)
    return np.asarray(powers / powers.sum(axis=1, keepdims=True), np.float32)
