"""The operator rules of `batchability`: what must hold, beyond a node's shapes, for rows to stay apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cotiled.compile.analysis.skeleton import BROADCASTING


@dataclass(frozen=True)
class Use:
    """A node, as a rule sees it."""

    #: The batch axis of each carried input, by the input's position.
    axes: dict[int, int]
    #: Of the carried inputs.
    ranks: dict[int, int]
    attributes: dict[str, Any]
    #: The inputs that are given, with their elements if they are constant integers.
    constants: dict[int, list[int] | None]
    outputs: int
    opset: int

    @property
    def rank(self) -> int:
        return self.ranks.get(0, 1)

    def only_first(self) -> bool:
        return self.axes.keys() == {0}

    def spares(self, axes: list[int] | range | None) -> bool:
        """Whether an operation along these axes of the first input leaves its batch axis alone."""
        return axes is not None and all(axis % self.rank != self.axes.get(0) for axis in axes)

    def along(self, default: int) -> bool:
        return self.spares([self.attributes.get("axis", default)])

    def onwards(self, default: int) -> bool:
        return self.spares(range(self.attributes.get("axis", default) % self.rank, self.rank))


def _aligned(use: Use) -> bool:
    """The rule for broadcasting: the batch axes must meet, counting from the last axis."""
    return len({axis - use.ranks[index] for index, axis in use.axes.items()}) == 1


def _gemm(use: Use) -> bool:
    return len(use.axes) == 1 or (use.axes.keys() == {0, 2} and (use.axes[2], use.ranks[2]) == (0, 2))


def _einsum(use: Use) -> bool:
    """Every batch axis must have one label. Within an ellipsis, that is its distance from the ellipsis's end."""
    terms = use.attributes["equation"].decode().replace(" ", "").partition("->")[0].split(",")
    labels: set[int | str] = set()
    for index, axis in use.axes.items():
        before, _, after = terms[index].partition("...")
        labels.add([*before, *range(use.ranks[index] - len(before + after), 0, -1), *after][axis])
    others = "".join(term for index, term in enumerate(terms) if index not in use.axes)
    return len(labels) == 1 and not labels & set(others)


def _softmax(use: Use) -> bool:
    return use.along(-1) if use.opset >= 13 else use.onwards(1)


def _leading(use: Use) -> bool:
    """The rule for a batch on the first axis. A second output, such as MaxPool's indices, would mix rows."""
    return use.axes == {0: 0} and use.rank > 1 and use.outputs == 1 and not use.attributes.get("training_mode")


def _slice(use: Use) -> bool:
    every = range(len(use.attributes.get("starts") or use.constants.get(1) or range(use.rank)))
    return use.only_first() and use.spares(use.constants.get(3, use.attributes.get("axes", every)))


def _pad(use: Use) -> bool:
    pads = use.constants.get(1, use.attributes.get("pads"))
    axes = use.constants.get(3, range(use.rank))
    if pads is None or axes is None or not use.only_first():
        return False
    return use.spares([axis for axis, pad in zip([*axes, *axes], pads, strict=True) if pad])


def _resize(use: Use) -> bool:
    crops = use.attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    return use.axes == {0: 0} and not crops


def _by_element(use: Use) -> bool:
    return use.axes.keys() == use.constants.keys() and len({*use.axes.values()}) == 1 and use.along(0)


def _gather_nd(use: Use) -> bool:
    return use.axes == ({0: 0, 1: 0} if use.attributes.get("batch_dims") else {1: 0})


def _recurrent(use: Use) -> bool:
    axis = 1 - use.attributes.get("layout", 0)
    expected = {0: axis, 4: 0, 5: axis, 6: axis}
    return use.axes == {index: expected[index] for index in expected if index in use.constants}


def _attention(use: Use) -> bool:
    """The rule for attention. A mask below rank 4 has no batch axis: its first is the heads' or the queries'."""
    return {*use.axes.values()} == {0} and use.constants.keys() - use.axes.keys() <= {3} and use.ranks.get(3, 4) == 4


_GROUPS: dict[str, Callable[[Use], bool]] = {
    """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast Ceil Celu Clip Cos Cosh Dropout Elu Erf
    Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu RegexFullMatch
    CastLike Concat Transpose com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu""": lambda use: True,
    " ".join([*BROADCASTING, "PRelu MatMul com.microsoft.FusedMatMul"]): _aligned,
    "Gemm com.microsoft.FusedGemm": _gemm,
    "Einsum": _einsum,
    """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare ConstantOfShape Expand Flatten OneHot Reshape Split Squeeze Tile Unsqueeze
    QuantizeLinear DequantizeLinear MatMulInteger QLinearMatMul com.microsoft.BiasGelu
    com.microsoft.MatMulNBits ai.onnx.ml.Binarizer
    ai.onnx.ml.LabelEncoder""": lambda use: use.axes.keys() <= {0},
    """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth BatchNormalization
    com.microsoft.FusedConv ai.onnx.ml.Imputer ai.onnx.ml.LinearRegressor ai.onnx.ml.Normalizer
    ai.onnx.ml.OneHotEncoder ai.onnx.ml.Scaler ai.onnx.ml.SVMRegressor ai.onnx.ml.TreeEnsemble
    ai.onnx.ml.TreeEnsembleRegressor""": _leading,
    """ai.onnx.ml.LinearClassifier ai.onnx.ml.SVMClassifier
    ai.onnx.ml.TreeEnsembleClassifier""": lambda use: use.axes == {0: 0} and use.rank == 2,
    """com.microsoft.Attention com.microsoft.SkipLayerNormalization GridSample
    com.microsoft.SkipSimplifiedLayerNormalization""": lambda use: use.rank > 1 and {*use.axes.values()} == {0},
    "Softmax LogSoftmax Hardmax": _softmax,
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": (
        lambda use: use.only_first() and use.onwards(-1)
    ),
    "LpNormalization TopK": lambda use: use.only_first() and use.along(-1),
    "MeanVarianceNormalization": lambda use: use.spares(use.attributes.get("axes", [0, 2, 3])),
    "CumSum CumProd": lambda use: use.spares(use.constants[1]),
    "Trilu": lambda use: use.only_first() and use.spares([-2, -1]),
    "Gather": lambda use: use.along(0),
    "GatherElements ScatterElements": _by_element,
    "GatherND": _gather_nd,
    "Slice": _slice,
    "Pad": _pad,
    "Resize Upsample": _resize,
    "RNN GRU LSTM": _recurrent,
    "Attention": _attention,
}
#: By the operator's name, after its domain and a dot if it is not a standard one.
RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
