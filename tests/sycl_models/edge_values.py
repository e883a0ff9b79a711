"""Operators on values that no seeded sample has: NaN, infinities, zeros, ties, negative indices, and overflow.

A case is a node in ONNX's text syntax, or several joined by ";", where "_" is the result of the one before.
"""

import re

import numpy as np
import onnx
from numpy import inf, nan
from onnx import helper, numpy_helper

from tests.sycl_models.support import expected

_REALS = np.array(
    [
        *([nan, 1, 3, 2], [1, nan, 3, 2], [1, 3, 2, nan], [nan] * 4),
        *([inf, 1, inf, -1], [-inf, 1, -1, 1], [-inf] * 4, [inf, -inf, 0, 1]),
        *([0] * 4, [-0.0, 0, -0.0, 0], [2, 2, -2, -2], [0.5, 1.5, 2.5, -0.5]),
        *([1e-8, -1e-8, 1e-20, -1e-20], [200, -200, 1e9, -1e9], [3e38, -3e38, 90, -90], [1000.5, 1000.25, 1000, 1001]),
    ],
    np.float32,
)
_INTEGERS = np.resize(np.array([-(2**31), 2**31 - 1, 0, -1, 1, 7, -7, 2**24 + 1], np.int32), (16, 4))
INPUTS = {
    "x": _REALS,
    "z": _REALS[::-1, ::-1].copy(),
    "image": _REALS.reshape(1, 1, 16, 4),
    "ordinary": np.resize(_REALS[8:14], (16, 4)),
    "d": _REALS.astype(np.float64),
    "i": _INTEGERS,
    "j": np.resize(np.array([3, -3, 2, -2, 5, 1, -7, -2, 4], np.int32), (16, 4)),
    "wide": _INTEGERS.astype(np.int64) << 32,
    "narrow": (_INTEGERS * 37).astype(np.int8),
    "at": np.resize([[-1, 0, -4, 3], [2, 2, -2, 1]], (16, 4)),
    "pairs": np.array([[-1, -1], [0, -4], [-16, 1], [4, 2]]),
}
_CONSTANTS = {
    **{
        name: np.float32(value)
        for name, value in {"zero": 0, "one": 1, "two": 2, "big": 1e30, "undefined": nan}.items()
    },
    "axis": 1,
    "last": [1],
    "k": [3],
    "depth": 4,
    "pads": [0, 1, 0, 1],
    "picks": [-1, 0],
    "offset": np.uint8(3),
    "ones": np.ones(4, np.float32),
    "eye": np.eye(4, dtype=np.float32),
    "window": np.ones((1, 1, 1, 2), np.float32),
    "off_on": np.array([0, 1], np.float32),
    "scales": np.array([1, 1, 1, 2], np.float32),
}

#: tinygrad's own versions of these lose a NaN or make one, overflow, cancel, or do not wrap round.
REPLACED = """
    Relu(x) Tanh(x) HardSwish(x) Softplus(x) Gelu(x) Sign(x) Shrink<bias=0.2>(x) PRelu(x,z) LpNormalization(x)
    Max(x,zero) Max(x,undefined) Min(x,z) GreaterOrEqual(x,zero) Mul(x,zero) Sub(x,x) Reciprocal(x);Mul(x,_)
    Abs(x);Reciprocal(_) Add(x,big);Sub(_,big) Mul(x,big);Mul(_,big) Cast<to=10>(x);Cast<to=1>(_)
    ArgMax<axis=1>(x) ArgMin<axis=1,select_last_index=1>(x) TopK(x,k) OneHot(wide,depth,off_on)
    Mul(narrow,narrow);Cast<to=6>(_) Add(i,j);Less(_,i)
""".split()  # noqa: SIM905
_UNARY = """
    Neg Sqrt Exp Log Sigmoid Softsign Celu Selu Elu LeakyRelu ThresholdedRelu HardSigmoid Mish Erf Round Floor Ceil
    IsNaN IsInf Cast<to=9> Sinh Asinh Sin Softmax LogSoftmax Hardmax ArgMax ArgMax<axis=1,select_last_index=1> Trilu
"""
_BINARY = "Add Sub Mul Div Pow Max Mean Equal Less Mod<fmod=1> Concat<axis=1>"
_OF_INTEGERS = "Div Mod Mod<fmod=1> Mul Sub Max Min"
_REDUCTIONS = "Sum Mean Prod L1 L2 LogSum LogSumExp SumSquare"
_OTHERS = """
    Div(x,x) Pow(x,two) Pow(x,zero) Clip(x,zero,one) Equal(x,x) Sigmoid(x);Mul(x,_) Neg(x);Reciprocal(_)
    Less(x,z);Cast<to=1>(_);Mul(_,x) Less(x,z);Not(_) Less(x,z);Where(_,x,z) QuantizeLinear(x,one,offset)
    TopK<largest=0>(x,k) TopK(d,k) TopK(i,k) CumSum(x,axis) MatMul(x,eye) LayerNormalization(ordinary,ones)
    Pad(x,pads,one) Pad<mode="edge">(x,pads) Gather<axis=1>(x,at) Gather<axis=1>(x,picks) GatherElements<axis=1>(x,at)
    GatherND(x,pairs) ScatterElements<axis=1>(x,at,z) ScatterElements<axis=1,reduction="add">(x,at,z)
    ScatterElements<axis=1,reduction="max">(ordinary,at,ordinary) ScatterND(x,pairs,ones) OneHot(at,depth,off_on)
    AveragePool<kernel_shape=[1,2]>(image) LpPool<kernel_shape=[1,2]>(image) Conv<pads=[0,1,0,1]>(image,window)
    ConvTranspose<strides=[1,2]>(image,window) Resize(image,,scales) Abs(i) Neg(i) Sign(i) Pow(j,j) ReduceMin(i,last)
    ReduceMax(wide,last) ReduceMean(i,last) ArgMin<axis=1>(i) ArgMax<axis=1>(narrow) Cast<to=3>(i) Cast<to=1>(wide)
    Cast<to=6>(wide);Cast<to=7>(_) Sigmoid(d) Softmax(d)
"""
ALL = [
    *REPLACED,
    *(f"{name}(x)" for name in _UNARY.split()),
    *(f"{name}(x,z)" for name in _BINARY.split()),
    *(f"{name}(i,j)" for name in _OF_INTEGERS.split()),
    *(f"Reduce{name}(x,last)" for name in _REDUCTIONS.split()),
    *_OTHERS.split(),
]


def model_of(cases):
    """One model for all the cases, which saves compiles. Its outputs are named after them."""
    nodes, outputs = [], []
    for case in cases:
        before = ""
        for number, step in enumerate(case.split(";")):
            nodes.append(node := onnx.parser.parse_node(f"y = {re.sub(r'(?<=[(,])_', 'before', step)}"))
            node.input[:] = [before if name == "before" else name for name in node.input]
            node.output[:] = [before := f"{case} {number}", *[f"{case} places"] * (node.op_type == "TopK")]
        outputs += [onnx.ValueInfoProto(name=name) for name in node.output]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in INPUTS.items()
    ]
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in _CONSTANTS.items()]
    graph = helper.make_graph(nodes, "cases", inputs, outputs, constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return onnx.shape_inference.infer_shapes(model).SerializeToString()


def check(client, cases, atol):
    model = model_of(cases)
    results = client.load(model).run(INPUTS)
    for name, right in expected(model, INPUTS).items():
        if right.dtype.kind == "f":
            np.testing.assert_allclose(results[name], right, 1e-4, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(results[name], right, name, strict=True)
