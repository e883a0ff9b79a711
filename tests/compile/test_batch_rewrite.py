"""The variants of selective batching, against onnxruntime running each request by itself."""

import random
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

from cotile_proto.errors import Unsupported
from cotile_proto.v1.model_pb2 import Signature
from cotiled.compile.analysis.annotation import facts_of
from cotiled.compile.analysis.facts import Facts
from cotiled.compile.batching import rewrite as rewriting
from cotiled.drivers.common.contents import Contents
from cotiled.drivers.openvino import library
from tests import models
from tests.compile.test_analysis import port

WIDTH = 8
W = models.weights(WIDTH, WIDTH)


def session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options)


def parsed(text, opset=17, **weights):
    model = onnx.load_model_from_string(models.parse(text, opset, **weights))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def rewrite(model, size, analysed=True):
    constants = {tensor.name for tensor in model.graph.initializer}
    signature = Signature(inputs=[port(value) for value in model.graph.input if value.name not in constants])
    with tempfile.NamedTemporaryFile() as file:
        onnx.save(model, file.name)
        return rewriting.rewrite(model, size, facts_of(signature, Path(file.name)) if analysed else Facts())


def run_together(variant, feeds):
    joined = {f"{n}:{name}": x for n, feed in enumerate(feeds) for name, x in feed.items()}
    *results, faults = session(variant).run(None, joined)
    if faults.any():
        raise RuntimeError("the variant counted a fault")
    return results


def check(model, feeds, tolerance=1e-4, analysed=True):
    """Returns how many nodes of each type the variant has."""
    variant, alone = rewrite(model, len(feeds), analysed), session(model)
    expected = [y for feed in feeds for y in alone.run(None, feed)]
    for y, right in zip(run_together(variant, feeds), expected, strict=True):
        assert_allclose(y, right, tolerance, tolerance, strict=True)
    return Counter(node.op_type for node in Contents(variant).nodes)


def sequences(*lengths):
    return [{"x": models.weights(1 + n % 2, length, WIDTH, seed=n)} for n, length in enumerate(lengths)]


#: Each makes `{y}` from `{a}` and `{b}`. Every value is [batch, length or 1, WIDTH], so operands may broadcast.
STEPS = [
    *["{y} = MatMul({a}, w{n})"] * 4,
    "{y} = com.microsoft.FusedMatMul <transB = 1, alpha = 0.5> ({a}, w{n})",
    "{y}t = Transpose(w{n}) {y} = MatMul({a}, {y}t)",
    "{y}s = Shape({a}) {y}m = Reshape({a}, flat) {y}g = Gemm <transB = 1> ({y}m, w{n}, row) {y} = Reshape({y}g, {y}s)",
    "{y}s = Shape({a}) {y}t = Transpose <perm = [1, 0, 2]> ({a}) {y} = Reshape({y}t, {y}s)",
    "{y}s = Shape({b}) {y}t = Reshape({b}, flat) {y}m = MatMul({y}t, w{n}) {y} = Reshape({y}m, {y}s)",
    "{y} = Add({a}, {b})",
    '{y}, "", "", {y}s = com.microsoft.SkipLayerNormalization({a}, {a}, row, row)',
    "{y}t = Tanh({a}) {y} = Mul({y}t, {b})",
    "{y} = Sub(row, {a})",
    "{y} = Add({a}, cube)",
    "{y} = Relu({a})",
    "{y} = com.microsoft.BiasGelu({a}, row)",
    "{y} = SimplifiedLayerNormalization({a}, row)",
    "{y} = LayerNormalization({a}, row, row)",
    "{y} = LayerNormalization <axis = 1> ({a}, {a})",
    "{y} = Softmax <axis = 1> ({a})",
    "{y} = ReduceMean <axes = [1]> ({a})",
    "{y}t = Transpose <perm = [0, 2, 1]> ({a}) {y}s = MatMul({b}, {y}t) {y}p = Tanh({y}s) {y} = MatMul({y}p, {a})",
]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_gives_each_request_its_own_answer(seed):
    chance, values, text = random.Random(seed), ["x", "first"], "first = MatMul(x, w0)"
    for n in range(14):
        a, b = chance.choice(values[-2:]), chance.choice(values)
        text += " " + chance.choice(STEPS).format(y=f"v{n}", a=a, b=b, n=n % 3)
        values.append(f"v{n}")
    outputs = ", ".join(f"float[?,?,?] {name}" for name in (values[-1], *chance.sample(values[:-1], 3)))
    weights = {f"w{n}": models.weights(WIDTH, WIDTH, seed=n) / 3 for n in range(3)}
    others = {"row": models.weights(WIDTH), "cube": models.weights(1, 1, WIDTH), "flat": [-1, WIDTH]}
    opset = (7, 9, 10, 11, 12, 13, 14, 15, 16, 17)[seed % 10]
    model = parsed(f"g (float[b,n,{WIDTH}] x) => ({outputs}) {{ {text} }}", opset, **weights, **others)
    check(model, sequences(*(chance.randint(1, 9) for _ in range(chance.choice([2, 4, 8])))), analysed=seed % 7)


def test_rows_stay_joined_between_the_products_of_a_gated_layer():
    text = "a = MatMul(x, w) b = MatMul(x, w) s = Sigmoid(a) m = Mul(s, b) d = MatMul(m, w) r = Add(d, x)"
    text = f"g (float[b,n,8] x) => (float[b,n,8] y) {{ {text} y = LayerNormalization(r, row) }}"
    nodes = check(parsed(text, w=W, row=W[0]), sequences(1, 5, 3, 2))
    assert [nodes[name] for name in ("MatMul", "Sigmoid", "Mul", "LayerNormalization", "Split")] == [3, 1, 1, 1, 1]


#: A layer as exporters write it: it reads its sizes, mixes a request's rows, and adds the result to its input.
LAYER = """s{n} = Shape({x}) b{n} = Gather(s{n}, zero) n{n} = Gather(s{n}, one) d{n} = Gather(s{n}, two)
    t{n} = Concat <axis = 0> (b{n}, n{n}, d{n}) f{n} = Reshape({x}, flat) g{n} = Gemm(f{n}, w, row)
    q{n} = Reshape(g{n}, t{n}) a{n} = Softmax <axis = 1> (q{n}) o{n} = MatMul(a{n}, w)
    r{n} = Add(o{n}, {x}) y{n} = LayerNormalization(r{n}, row)"""


@pytest.mark.parametrize("opset", [11, 17])
def test_a_further_layer_computes_no_sizes_and_keeps_its_residual_joined(opset):
    def nodes(layers):
        text = " ".join(LAYER.format(n=n, x=f"y{n - 1}" if n else "x") for n in range(layers))
        text = f"g (float[b,n,8] x) => (float[b,n,8] y{layers - 1}, int64[3] t1) {{ {text} }}"
        model = parsed(text, opset, w=W, row=W[0], zero=[0], one=[1], two=[2], flat=[-1, WIDTH])
        return check(model, sequences(3, 5, 1, 2))

    joined = {"Gemm": 1, "MatMul": 1, "Add": 1, "LayerNormalization": 1, "Concat": 1}
    split = {"Split": 1} if opset >= 13 else {"Slice": 4}
    assert nodes(3) - nodes(2) == joined | split | {"Reshape": 4, "Softmax": 4, "Flatten": 4}


def test_values_with_as_many_rows_in_other_axes_broadcast_as_they_do_alone():
    text = """g (float[1,n,8] x) => (float[n,n,8] y) {
        p = MatMul(x, w) t = Transpose <perm = [1, 0, 2]> (x) q = MatMul(t, w) y = Add(p, q) }"""
    check(parsed(text, w=W), [{"x": models.weights(1, n, WIDTH)} for n in (3, 4)])


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_vectors_constants_and_outputs_listed_twice_keep_their_shapes(opset):
    text = "g (float[8] x, float[8,8] w) => (float[8] y, float[8] y, float[8,8] w, float[8,8] w) { y = MatMul(x, w) }"
    check(parsed(text, opset, w=W), [{"x": W[1]}, {"x": W[2]}])


@pytest.mark.parametrize("opset", [9, 11, 17])
@pytest.mark.parametrize("shape", [(1, 0), (0, 3), (0, 0)])
def test_a_request_without_rows_fails_the_batch(opset, shape):
    model = parsed("g (float[b,n,8] x) => (float[b,n,8] y) { y = MatMul(x, w) }", opset, w=W)
    with pytest.raises(Exception, match=r"a fault|Reshape"):
        run_together(rewrite(model, 2), [*sequences(3), {"x": np.zeros((*shape, WIDTH), "f")}])


@pytest.mark.parametrize("opset", [11, 17])
def test_the_branches_of_a_merged_decoder_are_batched_and_requests_that_part_ways_fail(opset):
    text = """g (float[b,n,8] x, bool[1] cached) => (float[b,n,8] y, float[b,n,8] z) {
        h = MatMul(x, w)
        y, z = If (cached) <
            then_branch = t () => (float[b,n,8] p, float[b,n,8] q) { p = MatMul(h, w) q = Neg(x) },
            else_branch = e () => (float[b,n,8] p, float[b,n,8] q) <float k = {2}> { p = Mul(h, k) q = MatMul(p, w) }>
    }"""
    model = parsed(text, opset, w=W)
    for cached in (True, False):
        nodes = check(model, [feed | {"cached": np.array([cached])} for feed in sequences(1, 4, 2, 7)])
        assert (nodes["If"], nodes["MatMul"]) == (1, 3)
    for flags in ((True, False), (False, True)):
        feeds = [feed | {"cached": np.array([flag])} for feed, flag in zip(sequences(1, 1), flags, strict=True)]
        with pytest.raises(RuntimeError, match="a fault"):
            run_together(rewrite(model, 2), feeds)


def test_requests_that_part_ways_or_have_no_rows_are_faults_on_openvino_too():
    text = """g (float[b,n,8] x) => (float[b,n,8] y) { s = Shape(x) n = Gather(s, one) single = Equal(n, one)
        y = If (single) <then_branch = t () => (float[b,n,8] p) { p = Neg(x) },
                         else_branch = e () => (float[b,n,8] q) { q = MatMul(x, w) }> }"""
    variant = library.core().read_model(rewrite(parsed(text, w=W, one=[1]), 2).SerializeToString())
    compiled = library.core().compile_model(variant, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(*shapes):
        return compiled.create_infer_request().infer([np.ones((*shape, WIDTH), "f") for shape in shapes])

    assert_allclose((results := run((1, 2), (2, 3)))[1], np.ones((2, 3, WIDTH)) @ W, atol=1e-4)
    assert results[2] == [0]
    for shapes in (((1, 1), (1, 3)), ((1, 3), (1, 1)), ((1, 0), (2, 0))):
        assert run(*shapes)[2] > 0


def test_requests_whose_reshape_fails_do_not_shift_the_rows_of_those_between_them():
    text = """g (float[1,n,8] x, float[1,m,8] z) => (float[1,m,8] y) {
        p = MatMul(x, w) q = MatMul(z, w) s = Shape(z) r = Reshape(p, s) y = Add(r, q) }"""
    lengths = (4, 6), (3, 3), (2, 2), (6, 4)
    feeds = [{"x": models.weights(1, n, WIDTH), "z": models.weights(1, m, WIDTH)} for n, m in lengths]
    check(parsed(text, w=W), feeds[1:3])
    with pytest.raises(Exception, match="Reshape"):
        run_together(rewrite(parsed(text, w=W), 4), feeds)


def test_other_subgraphs_are_each_request_s_own_and_share_their_weights():
    text = """g (float[b,n,8] x, int64 count, bool flag) => (float[b,n,8] y, float[b,n,8] z) {
        h = MatMul(x, w)
        y = Loop (count, "", x) <body = l (int64 i, bool go, float[b,n,8] s) => (bool on, float[b,n,8] t) {
            on = Identity(go) m = MatMul(s, inner) a = Add(m, h) t = Tanh(a) }>
        z = If (flag) <then_branch = t () => (float[b,n,8] p) { p = Neg(h) },
                       else_branch = e () => (float[b,n,8] p) { p = Abs(y) }>
    }"""
    model = parsed(text, w=W)
    model.graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(W.T, "inner"))
    feeds = [feed | {"count": np.array(n), "flag": np.array(n > 1)} for n, feed in enumerate(sequences(2, 3, 1, 5))]
    assert check(model, feeds)["Loop"] == 4
    assert sum(tensor.dims == [WIDTH, WIDTH] for tensor in Contents(rewrite(model, 4)).tensors) == 2


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    ("kind", "columns"), [(np.int8, ()), (np.uint8, ()), (np.int8, (WIDTH,)), (np.uint8, (WIDTH,))]
)
def test_dynamic_int8_keeps_each_request_s_own_scale_bit_for_bit(opset, kind, columns):
    text = """g (float[b,n,8] x) => (float[b,n,8] y, float[b,n,8] z) {
        h = com.microsoft.DynamicQuantizeMatMul(x, w, scale, zero, bias)
        q, s, p = DynamicQuantizeLinear(h)
        y = com.microsoft.MatMulIntegerToFloat(q, w, s, scale, p, zero, bias)
        z = com.microsoft.DynamicQuantizeMatMul(y, w, scale)
    }"""
    integers = np.random.default_rng(0).integers(0, 256, (WIDTH + 1, WIDTH)).astype(kind)
    scale, zero = (W[1] / 99, integers[-1]) if columns else (np.float32(0.01), integers[-1, 0])
    model = parsed(text, opset, w=integers[:-1], scale=scale, zero=zero, bias=W[0])
    changes = (lambda x: x, lambda x: 1000 * x, np.abs, np.zeros_like)
    feeds = [{"x": change(feed["x"])} for change, feed in zip(changes, sequences(1, 5, 3, 2), strict=True)]
    nodes = check(model, feeds, tolerance=0)
    assert (nodes["DynamicQuantizeMatMul"], nodes["MatMulIntegerToFloat"]) == (2, 1)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = MatMul(w, x)",
        "y = MatMul(x, x)",
        "y = MatMul(x, stack)",
        "y = Gemm <transA = 1> (x, w)",
        "y = Gemm(x, w, w)",
        "q = Cast <to = 2> (x) y = com.microsoft.MatMulIntegerToFloat(q, bytes, scale, scale)",
    ],
)
def test_a_product_that_mixes_rows_or_has_no_constant_matrix_is_not_joined(nodes):
    weights = {"w": W, "stack": W[None], "bytes": W.astype(np.int8), "scale": np.float32(1)}
    with pytest.raises(Unsupported, match="no product with a constant matrix"):
        rewrite(parsed(f"g (float[8,8] x) => (float[] y) {{ {nodes} }}", **weights), 2)
