"""Which nodes compute each row of their result from the same row of their operands.

A row is a vector along a tensor's last axis.
"""

from collections.abc import Mapping

from onnx import NodeProto

#: The rank of each constant, or None where that is not known.
Ranks = Mapping[str, int | None]

_MICROSOFT = "com.microsoft"
_GEMMS = {("", "Gemm"), (_MICROSOFT, "FusedGemm")}
_MATMULS = {("", "MatMul"), (_MICROSOFT, "FusedMatMul")}
_QUANTIZED = {(_MICROSOFT, "DynamicQuantizeMatMul"): (1, 2, 3, 4), (_MICROSOFT, "MatMulIntegerToFloat"): (1, 3, 5, 6)}
_ELEMENTWISE = {
    *(("", name) for name in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Exp", "Erf", "Cast", "Clip")),
    *(("", name) for name in ("Relu", "LeakyRelu", "Elu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh")),
    *((_MICROSOFT, name) for name in ("Gelu", "FastGelu", "QuickGelu", "BiasGelu")),
}
_NORMALIZATIONS = {("", "LayerNormalization"), ("", "SimplifiedLayerNormalization"), ("", "RMSNormalization")}
#: Their fourth output is the sum that they normalise.
_SKIPS = {(_MICROSOFT, "SkipLayerNormalization"), (_MICROSOFT, "SkipSimplifiedLayerNormalization")}
_KEEPING_RANK = {("", name) for name in ("Identity", "Cast", "Transpose", "DequantizeLinear")}


def kind(node: NodeProto) -> tuple[str, str]:
    return "" if node.domain == "ai.onnx" else node.domain, node.op_type


def _integer(node: NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _is_row(name: str, constants: Ranks) -> bool:
    """Whether an operand is absent, or a constant that every row meets in the same way."""
    return not name or constants.get(name) in (0, 1)


def takes_matrices(node: NodeProto) -> bool:
    return kind(node) in _GEMMS


def is_product(node: NodeProto, constants: Ranks) -> bool:
    """Whether it multiplies each row of its first operand, by itself, by a constant matrix."""
    if kind(node) == (_MICROSOFT, "MatMulNBits"):
        return all(not name or name in constants for name in node.input[1:])
    return (
        (kind(node) in _MATMULS or kind(node) in _GEMMS)
        and constants.get(node.input[1]) == 2
        and all(_is_row(name, constants) for name in node.input[2:])
        and not any(_integer(node, name) for name in ("transA", "transBatchA", "transBatchB"))
    )


def quantized_weights(node: NodeProto, constants: Ranks) -> list[str] | None:
    """Of a dynamically quantized product with a constant matrix: that, its scale and zero point, and the bias."""
    if not (places := _QUANTIZED.get(kind(node))):
        return None
    matrix, *vectors = (node.input[place] if place < len(node.input) else "" for place in places)
    return [matrix, *vectors] if constants.get(matrix) == 2 and all(_is_row(v, constants) for v in vectors) else None


def keeps_rows(node: NodeProto, constants: Ranks) -> bool:
    """Whether it is element-wise, or normalises each row, given operands that have the same rows."""
    if any(node.output[1:3]) or not all(_is_row(name, constants) for name in node.input if name in constants):
        return False
    if kind(node) in _NORMALIZATIONS:
        return _integer(node, "axis", -1) == -1
    return kind(node) in _ELEMENTWISE or kind(node) in _SKIPS


def constant_rank(node: NodeProto, constants: Ranks) -> int | None:
    """The rank of what a node computes from constants alone."""
    if kind(node) == ("", "Constant"):
        return len(node.attribute[0].t.dims) if node.attribute[0].HasField("t") else None
    return constants[node.input[0]] if kind(node) in _KEEPING_RANK else None
