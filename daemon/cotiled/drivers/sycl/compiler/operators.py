"""ONNX's operators on tinygrad's tensors: its own, but for those that it lacks, approximates or gets wrong."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from cotiled.drivers.sycl.compiler import elementwise, library, ordering
from cotiled.drivers.sycl.compiler.elementwise import Operator, clip, divide
from cotiled.drivers.sycl.compiler.library import Tensor, dtypes, expression, is_float, onnx_ops

#: These are replaced by ONNX's own definitions in simpler operators.
EXPANDED = (
    "Attention",
    "CenterCropPad",
    "GroupNormalization",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
)
#: tinygrad's versions of these read values, change their inputs, or take indices that no guard covers.
_REFUSED = {
    *EXPANDED,
    *("EmbedLayerNormalization", "ImageDecoder", "MaxUnpool", "NonZero", "TensorScatter"),
    *("OptionalGetElement", "OptionalHasElement"),
}
_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
#: The positions of the inputs whose values decide which kernels are needed.
VALUE_INPUTS: dict[str, Sequence[int]] = library.required_input_python_consts | {"If": (0,), "CumProd": (1,)}
#: tinygrad writes a look-up as a sum over a one-hot mask, and turns that into a load if nothing comes between.
LOOK_UPS = ("ArrayFeatureExtractor", "Gather", "GatherElements", "GatherND", "Resize", "Upsample")
#: Their result has the type of their first input, which tinygrad may have widened.
SAME_TYPE = re.compile("CumProd|CumSum|Einsum|Gemm|MatMul|Pow|Reduce.*")


def _over_rows(operator: Operator) -> Operator:
    """Before opset 13, a softmax took all the axes from `axis` on as one."""
    return lambda x, axis=1: operator(x.reshape(math.prod(x.shape[:axis]), -1), -1).reshape(x.shape)


def _log_sum_exp(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    axes = axes or ([] if noop_with_empty_axes else None)
    most = x.max(axes, keepdim=True)
    most = (most.isinf()).where(0, most)
    total = expression("log({0})", expression("exp({0})", x - most).sum(axes, keepdim=True)) + most
    return total if keepdims else total.sum(axes)


def _mean(x: Tensor, *axes: Any, **attributes: Any) -> Tensor:
    if is_float(x):
        return onnx_ops["ReduceMean"](x, *axes, **attributes)
    total = onnx_ops["ReduceSum"](x.cast(dtypes.long), *axes, **attributes)
    return divide(total, total.const_like(x.numel() // max(total.numel(), 1)))


def _squeeze(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return onnx_ops["Squeeze"](x, [axis % x.ndim for axis in axes] if axes else None)


def _unsqueeze(x: Tensor, axes: Sequence[int] | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    return onnx_ops["Unsqueeze"](x, [axis % (x.ndim + len(axes)) for axis in axes])


def _split(x: Tensor, split: Sequence[int] | None = None, num_outputs: int = 1, axis: int = 0) -> Any:
    size, part = x.shape[axis], -(-x.shape[axis] // num_outputs)
    return x.split(split or [min(part, max(size - part * index, 0)) for index in range(num_outputs)], axis)


def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    depth = "(c i j)" if mode == "CRD" else "(i j c)"
    return x.rearrange(f"n c (h i) (w j) -> n {depth} h w", i=blocksize, j=blocksize)


def _product_so_far(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    x = x.transpose(axis := axis if isinstance(axis, int) else axis[0], -1)
    x = x.flip(-1) if reverse else x
    x = (x.pad((1, -1), value=1) if exclusive else x).cumprod(-1)
    return (x.flip(-1) if reverse else x).transpose(axis, -1)


def _normalize(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = x.abs().sum(axis, keepdim=True) if p == 1 else x.square().sum(axis, keepdim=True).sqrt()
    return (norm == 0).where(0, divide(x, norm))


def _norm_pool(x: Tensor, p: int = 2, **attributes: Any) -> Tensor:
    if attributes.get("ceil_mode"):
        raise NotImplementedError("ceil_mode is not supported")
    mean = onnx_ops["AveragePool"](x.abs() ** p, count_include_pad=1, **attributes)
    return expression("pow({0},{1})", mean * math.prod(attributes["kernel_shape"]), mean.const_like(1 / p))


def _quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, **attributes: int) -> Tensor:
    if attributes.get("block_size") or attributes.get("output_dtype"):
        raise NotImplementedError("block_size and output_dtype are not supported")
    zero = Tensor(0, dtype=dtypes.uint8) if zero is None else zero
    scale, zero = (t.reshape([-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]) for t in (scale, zero))
    steps = expression("rint({0}/{1})", x.float(), scale.float()) + zero.float()
    return steps.clip(zero.dtype.min, zero.dtype.max).cast(zero.dtype)


def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = (high == low).where(1, divide(high - low, low.const_like(255)))
    zero = expression("rint({0}/{1})", -low, scale).clip(0, 255).cast(dtypes.uint8)
    return _quantize(x.reshape(-1), scale, zero).reshape(x.shape), scale, zero


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    sizes = x.shape[: indices.shape[-1]]
    parts = ((indices[..., axis] < 0).where(size, 0) + indices[..., axis] for axis, size in enumerate(sizes))
    rows = sum(part * math.prod(sizes[axis + 1 :]) for axis, part in enumerate(parts))
    flat = x.reshape(math.prod(sizes), -1)
    updates = updates.reshape(-1, flat.shape[1])
    rows = Tensor.reshape(rows, -1, 1).expand(updates.shape)
    return onnx_ops["ScatterElements"](flat, rows, updates, 0, reduction).reshape(x.shape)


def _dropout(x: Tensor, ratio: float = 0.5, training_mode: bool = False, seed: int = 0) -> tuple[Tensor, Tensor]:
    if training_mode and ratio:
        raise NotImplementedError("it draws random numbers")
    return x, x.const_like(True, dtypes.bool)


def _one_hot(indices: Tensor, *rest: Any, **attributes: int) -> Tensor:
    """tinygrad cuts an index to 32 bits, which could bring it into range."""
    return onnx_ops["OneHot"](clip(indices.cast(dtypes.long), -(2**31), 2**31 - 1), *rest, **attributes)


_OURS: dict[str, Operator] = {
    **elementwise.OPERATORS,
    "ArgMax": ordering.argument_of_greatest,
    "ArgMin": ordering.argument_of_least,
    "CumProd": _product_so_far,
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "GatherElements": lambda x, indices, axis=0: onnx_ops["GatherElements"](x, indices, axis),
    "LpNormalization": _normalize,
    "LpPool": _norm_pool,
    "MaxPool": ordering.max_pool,
    "OneHot": _one_hot,
    "QuantizeLinear": _quantize,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": _mean,
    "ScatterND": _scatter_nd,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "TopK": ordering.top_k,
    "Unsqueeze": _unsqueeze,
}
_ALONG_AN_AXIS: dict[str, Operator] = {
    "Hardmax": ordering.hardmax,
    "LogSoftmax": onnx_ops["LogSoftmax"],
    "Softmax": lambda x, axis=-1: x.softmax(axis),
}


def find(name: str, domain: str, version: int) -> Operator | None:
    """A function of the node's inputs, which takes its attributes by name."""
    if domain not in _DOMAINS or name in _REFUSED:
        return None
    if name in _ALONG_AN_AXIS:
        return _ALONG_AN_AXIS[name] if version >= 13 else _over_rows(_ALONG_AN_AXIS[name])
    found = _OURS.get(name) or onnx_ops.get(name)
    return found if callable(found) else None


def indices(name: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """The parts of a node's second input that are indices, each with the size of the axis that it indexes."""
    if name in ("Gather", "GatherElements", "Scatter", "ScatterElements", "ArrayFeatureExtractor"):
        yield inputs[1], inputs[0].shape[attributes.get("axis", -(name == "ArrayFeatureExtractor"))]
    elif name in ("GatherND", "ScatterND"):
        for axis in range(inputs[1].shape[-1]):
            yield inputs[1][..., axis], inputs[0].shape[attributes.get("batch_dims", 0) + axis]
