"""Predicted shapes and the verdict on merging, against what onnxruntime really does."""

import cProfile
import itertools
import os
import pstats
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import pytest
import sympy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cotile_proto.errors import LimitExceeded
from cotile_proto.tensors.shapes import Contract
from cotile_proto.v1.model_pb2 import Formula, Port, Record, Signature
from cotiled.compile.analysis import annotation

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort

END = 2**63 - 1
SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)


def parse(inputs: str, body: str, outputs: str = "float[] y", constants: str = "") -> onnx.ModelProto:
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) <{constants}> {{ {body} }}")


def ints(**values: list[int]) -> str:
    return " ".join(f"{name} = Constant<value_ints: ints = {value}>()" for name, value in values.items()) + " "


def port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    return Port(
        name=value.name,
        type="tensor(float)" if value.type.HasField("tensor_type") else "seq(tensor(float))",
        ranked=tensor.HasField("shape"),
        shape=[
            Port.Dimension(size=d.dim_value) if d.dim_value else Port.Dimension(name=d.dim_param)
            for d in tensor.shape.dim
        ],
    )


class Analysed:
    def __init__(self, model: onnx.ModelProto, folder: Path) -> None:
        self.path = folder / "source"
        self.path.write_bytes(model.SerializeToString())
        constants = {tensor.name for tensor in model.graph.initializer}
        self.signature = Signature(
            inputs=[port(value) for value in model.graph.input if value.name not in constants],
            initializers=[port(value) for value in model.graph.input if value.name in constants],
            outputs=map(port, model.graph.output),
        )
        annotation.annotate(self.signature, self.path)
        self._session: Any = None

    def predict(self, **shapes: tuple[int, ...]) -> Any:
        return Contract(self.signature, {}).predict("y", shapes)

    def run(self, **inputs: Any) -> Any:
        """None if onnxruntime refuses, or if an output after the first is empty."""
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = self._session or ort.InferenceSession(self.path, options)
            y, *others = self._session.run(None, inputs)
        except Exception:
            return None
        return y if all(other.size for other in others) else None


@pytest.mark.parametrize(
    "body",
    [
        "y = Concat<axis = 1>(x, x)",
        "y = Flatten<axis = 2>(x)",
        "y = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>(x)",
        "y = MaxPool<kernel_shape = [4], strides = [2]>(x)",
        "y = MaxPool<kernel_shape = [2], strides = [3], ceil_mode = 1>(x)",
        'y = AveragePool<kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER">(x)',
        "w = Constant<value = float[1, 1, 2] {1, 2}>() y = Conv<strides = [3], pads = [2, 0]>(x, w)",
        'w = Constant<value = float[1, 1, 1] {1}>() y = Conv<strides = [2], auto_pad = "SAME_LOWER">(x, w)',
        "f = Constant<value_floats = [1.0, 1.0, 1.5]>() y = Resize(x, , f)",
        ints(s=[1], e=[3], a=[2]) + "y = Slice(x, s, e, a)",
        ints(s=[-2], e=[END], a=[2]) + "y = Slice(x, s, e, a)",
        ints(s=[-1], e=[-END], a=[2], t=[-2]) + "y = Slice(x, s, e, a, t)",
        "t = Transpose(x) y = Add(x, t)",
        ints(two=[2]) + "s = Shape(x) h = Div(s, two) y = ConstantOfShape(h)",
        ints(m=[-1]) + "s = Shape(x) n = Shape(s) o = ConstantOfShape<value = int64[1] {1}>(n) k = Mul(o, m)"
        " q = Equal(s, k) w = Where(q, o, s) y = Expand(x, w)",
    ],
)
def test_a_shape_that_follows_from_the_inputs_is_predicted_exactly(body: str, tmp_path: Path) -> None:
    model = Analysed(parse("float[a, b, c] x", body), tmp_path)
    shapes = itertools.product((1, 2), (1, 2), range(1, 9))
    ran = {shape: y.shape for shape in shapes if (y := model.run(x=np.ones(shape, np.float32))) is not None}
    assert ran
    assert {shape: model.predict(x=shape) for shape in ran} == ran


def test_unnamed_and_oddly_named_dimensions_are_each_their_own(tmp_path: Path) -> None:
    graph = parse("float[a] p, float[a] q, float[a] r, float[?] s", "y = Concat<axis = 0>(p, q, r, s)")
    for value, name in zip(graph.graph.input, ("?", "?", "past + 1"), strict=False):
        value.type.tensor_type.shape.dim[0].dim_param = name
    assert Analysed(graph, tmp_path).predict(p=(1,), q=(20,), r=(300,), s=(0,)) == (321,)


def test_a_slice_of_a_position_table_leaves_the_axis_plain(tmp_path: Path) -> None:
    body = ints(zero=[0]) + "n = Shape<start = 1>(x) p = Slice(table, zero, n) y = Add(p, x)"
    model = Analysed(parse("float[a, b] x", body, constants="float[3] table = {1, 2, 3}"), tmp_path)
    assert model.signature.outputs[0].prediction.dims[1] == Formula(axis=Formula.Axis(input="x", axis=1))
    assert not model.signature.unmergeable


def test_declared_shapes_are_not_believed(tmp_path: Path) -> None:
    graph = parse("float[n, m] x", "t = Transpose(x) y = Relu(t)", "float[n, 7] y", "float[n, 7] t")
    assert Analysed(graph, tmp_path).predict(x=(2, 3)) == (3, 2)


LOOP = (
    "y = Loop<body = b (int64 i, bool c, float[n, 4] v) => (bool d, float[?, 4] w)"
    " { d = Identity(c) w = Concat<axis = 0>(v, v) }>(count, , x)"
)
BRANCH = "y = If<then_branch = t () => (float[] p) { p = Relu(x) }, else_branch = e () => (float[] q) { %s }>(c)"


@pytest.mark.parametrize(
    ("inputs", "body", "constants", "expected"),
    [
        ("", "i = NonZero(x) y = Cast<to = 1>(i)", "", (2, None)),
        ("", "y = Unique<axis = 0>(x)", "", (None, 4)),
        ("", "y = Squeeze(x)", "", None),
        (", int64[2] s", "y = Reshape(x, s)", "", (None, None)),
        (", int64[k] s", "y = Reshape(x, s)", "", None),
        (", int64[2] s", "y = Reshape(x, s)", "int64[2] s = {2, -1}", (None, None)),
        (", int64[1] a", ints(s=[0], e=[1]) + "y = Slice(x, s, e, a)", "", (None, None)),
        (", int64 count", LOOP, "", (None, 4)),
        (", bool c", BRANCH % "q = Concat<axis = 1>(x, x)", "", (3, None)),
        (", bool c", BRANCH % "q = ReduceSum<keepdims = 0>(x)", "", None),
    ],
)
def test_what_depends_on_the_data_is_unknown(
    inputs: str, body: str, constants: str, expected: Any, tmp_path: Path
) -> None:
    model = Analysed(parse("float[n, 4] x" + inputs, body, constants=constants), tmp_path)
    assert model.predict(x=(3, 4)) == expected


def test_a_deep_formula_still_fits_in_a_message(tmp_path: Path) -> None:
    steps = (f"v{i + 1} = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1]>(v{i})" for i in range(20))
    model = Analysed(parse("float[n, 1, m] v0", " ".join(steps) + " y = Relu(v20)"), tmp_path)
    Record.FromString(Record(signature=model.signature).SerializeToString())
    assert model.predict(v0=(5, 1, 100)) == (5, 1, None)


@pytest.mark.parametrize(("location", "expected"), [("data", (2, 6)), ("../data", (None, None))])
def test_small_external_tensors_are_read_from_the_models_folder_only(
    location: str, expected: Any, tmp_path: Path
) -> None:
    (folder := tmp_path / "model").mkdir()
    graph = parse("float[n, 4] x", "y = Reshape(x, s)", constants="int64[2] s = {2, -1}")
    model = Analysed(graph, folder)
    (folder / location).write_bytes(np.array([2, -1]).tobytes())
    [tensor] = graph.graph.initializer
    tensor.ClearField("int64_data")
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    model.path.write_bytes(graph.SerializeToString())
    annotation.annotate(model.signature, model.path)
    assert model.predict(x=(3, 4)) == expected


def test_the_time_limit_ends_the_analysis(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    steps = " ".join(f"s{i} = Shape(v{i}) v{i + 1} = Reshape(v{i}, s{i})" for i in range(1000))
    Analysed(parse("float[n] x", "s = Shape(x) y = Reshape(x, s)"), tmp_path)  # Pays for the imports.
    monkeypatch.setattr(annotation, "_CPU_SECONDS", 0.02)
    with pytest.raises(LimitExceeded, match="processor time"):
        Analysed(parse("float[n] v0", steps + " y = Relu(v1000)"), tmp_path)


def wide(count: int) -> onnx.ModelProto:
    names = [f"f{i}" for i in range(count)]
    return parse(", ".join(f"float[?, ?] {name}" for name in names), f"y = Concat<axis = 1>({', '.join(names)})")


def deep(count: int) -> onnx.ModelProto:
    """Each layer slices and broadcasts by the last one's sizes, so a formula that is written out doubles."""
    layer = """n{i} = Shape<start = 1>(v{i}) h{i} = Div(n{i}, two) c{i} = Slice(v{i}, h{i}, n{i}, one)
        p{i} = Pad(c{i}, pads) v{j} = Add(p{i}, v{i}) """
    body = "".join(layer.format(i=i, j=i + 1) for i in range(count))
    return parse("float[a, b] v0", ints(one=[1], two=[2], pads=[0, 1, 0, 1]) + body + f"y = Relu(v{count})")


@pytest.mark.parametrize(("graph", "size"), [(wide, 100), (deep, 8)])
def test_the_work_grows_in_proportion_to_the_graph(graph: Any, size: int, tmp_path: Path) -> None:
    def calls(count: int) -> int:
        sympy.core.cache.clear_cache()
        with cProfile.Profile() as profile:
            Analysed(graph(count), tmp_path)
        return pstats.Stats(profile).total_calls

    calls(2)  # Pays for the imports.
    assert calls(4 * size) < 6 * calls(size)


def test_a_sum_of_many_sizes_is_still_predicted(tmp_path: Path) -> None:
    assert Analysed(wide(400), tmp_path).predict(**{f"f{i}": (2, i) for i in range(400)}) == (2, sum(range(400)))


def test_a_plain_model_needs_no_sympy(tmp_path: Path) -> None:
    model = Analysed(parse("float[n, 2] x", "y = Relu(x)"), tmp_path)
    script = (
        "import pathlib, sys; from cotiled.compile.analysis import annotation as a;"
        "s = a.Signature.FromString(sys.stdin.buffer.read()); a.annotate(s, pathlib.Path(sys.argv[1]));"
        "assert not s.unmergeable and 'sympy' not in sys.modules"
    )
    given = Signature(inputs=model.signature.inputs, outputs=model.signature.outputs).SerializeToString()
    subprocess.run([sys.executable, "-c", script, model.path], input=given, check=True)


W = "w = Constant<value = float[2, 2] {1, 2, 3, 4}>() "


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (W + "m = MatMul(x, w) y = Relu(m)", ""),
        (W + "i = Cast<to = 7>(x) y = Gather(w, i)", ""),
        ("t = Transpose(x) s = Softmax<axis = 0>(t) y = Transpose(s)", ""),
        (ints(f=[-1, 1]) + "s = Shape(x) r = Reshape(x, f) e = Exp(r) y = Reshape(e, s)", ""),
        ("y = Transpose(x)", "output 'y' does not have the batch as its first axis"),
        (ints(f=[-1]) + "y = Reshape(x, f)", "output 'y' does not have the batch as its first axis"),
        ("q, s, z = DynamicQuantizeLinear(x) y = Cast<to = 1>(q)", "DynamicQuantizeLinear 'q' mixes the rows"),
        ("y = Softmax<axis = 0>(x)", "Softmax 'y' mixes"),
        (ints(a=[0]) + "m = ReduceMean(x, a) y = Sub(x, m)", "ReduceMean 'm' mixes"),
        ("a = Constant<value_int = 0>() y = CumSum(x, a)", "CumSum 'y' mixes"),
        ("i = ArgMax<axis = 1, keepdims = 0>(x) y = Gather(x, i)", "Gather 'y' mixes"),
        (ints(s=[-1], e=[-END], a=[0], t=[-1]) + "y = Slice(x, s, e, a, t)", "Slice 'y' mixes"),
        (ints(p=[1, 0, -1, 0]) + "y = Pad(x, p)", "Pad 'y' mixes"),
        ("s = Shape(x) t = Transpose(x) y = Reshape(t, s)", "Reshape 'y' mixes"),
        ('y = Einsum<equation = "ai,bi->ai">(x, x)', "Einsum 'y' mixes"),
        (W + 'y = Einsum<equation = "ai,ab->ab">(x, w)', "Einsum 'y' "),
        (W + 'y = Einsum<equation = "...i,ij->...j">(x, w)', ""),
        (ints(a=[1]) + "s = ReduceSum<keepdims = 0>(x, a) y = Add(x, s)", "Add 'y' mixes"),
        ("y = Trilu(x)", "Trilu 'y' mixes"),
        ("y = EyeLike(x)", "EyeLike 'y' is not known"),
        ("r = RandomNormal<shape = [2]>() y = Add(x, r)", "RandomNormal 'r' is random"),
        ("s = Size(x) f = Cast<to = 1>(s) y = Div(x, f)", "Cast 'f' uses the batch size as a value"),
        (
            "z = Constant<value_int = 0>() o = Constant<value_int = 1>() s = Shape(x) n = Gather(s, z)"
            " r = Range(z, n, o) y = Cast<to = 1>(r)",
            "Range 'r' uses the batch size as a value",
        ),
    ],
)
def test_the_obstacle_to_merging_is_named(body: str, reason: str, tmp_path: Path) -> None:
    found = Analysed(parse("float[n, 2] x", body), tmp_path).signature.unmergeable
    assert found.startswith(reason) if reason else not found


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ("float[1, 2] x", "input 'x' has a fixed first dimension"),
        ("float x", "input 'x' declares no first axis"),
        ("float[n, n] x", "input 'x' has the batch on more than its first axis"),
        ("float[n] x, seq(float[n]) s", "input 's' is not a tensor"),
    ],
)
def test_an_input_that_cannot_be_merged_is_named(inputs: str, reason: str, tmp_path: Path) -> None:
    assert Analysed(parse(inputs, "y = Relu(x)"), tmp_path).signature.unmergeable == reason


#: Each takes `$` from the step before, and `~` from any earlier one, to `@` of rank 3.
STEPS = [
    "@ = Transpose<perm = {perm}>($)",
    "@ = Softmax<axis = {axis}>($)",
    "@ = LpNormalization<axis = {axis}>($)",
    "@ = Add($, ~)",
    "@ = MatMul($, ~)",
    "@ = Concat<axis = {axis}>($, ~)",
    "@ = MaxPool<kernel_shape = [{small}], strides = [{stride}], ceil_mode = {flag}>($)",
    "@a = Constant<value_int = {axis}>() @ = CumSum($, @a)",
    "@a = Constant<value_ints = [{axis}]>() @ = ReduceMax($, @a)",
    "@a = Constant<value_ints = [0, 0]>() @ = Gather<axis = {axis}>($, @a)",
    "@a = Constant<value_ints = {perm}>() @b = Constant<value_ints = [1]>() @c = Max(@a, @b) @ = Tile($, @c)",
    "@a = Constant<value_ints = [0, -1, {small}]>() @ = Reshape($, @a)",
    "@a = Constant<value_ints = [-1, 1, {small}]>() @ = Reshape($, @a)",
    "@a = Shape(~) @ = Reshape($, @a)",
    "@a = Shape(~) @ = Expand($, @a)",
    "@a = Constant<value_ints = [{flag}, {small}]>() @b = Constant<value_ints = [{axis}]>() @ = Pad($, @a, , @b)",
    "@a = Constant<value_ints = [{start}]>() @b = Constant<value_ints = [{end}]>()"
    " @c = Constant<value_ints = [{axis}]>() @d = Constant<value_ints = [{step}]>()"
    " @ = Slice($, @a, @b, @c, @d)",
    "@a = Constant<value_ints = [{start}]>() @b = Shape<start = 2>(~) @c = Constant<value_ints = [{axis}]>()"
    " @ = Slice($, @a, @b, @c)",
]
FIELDS = st.fixed_dictionaries(
    {
        "perm": st.permutations([0, 1, 2]),
        "axis": st.integers(-3, 2),
        "small": st.integers(1, 3),
        "stride": st.integers(1, 3),
        "flag": st.integers(0, 1),
        "start": st.sampled_from([0, 1, -1, -3, END]),
        "end": st.sampled_from([END, -END, 2, -1]),
        "step": st.sampled_from([1, 2, -1]),
    }
)


@st.composite
def graphs(draw: st.DrawFn) -> str:
    body, count = "v0 = Identity(x)", draw(st.integers(1, 4))
    for i in range(count):
        step = draw(st.sampled_from(STEPS)).format(**draw(FIELDS)).replace("@", f"v{i + 1}")
        body += " " + step.replace("$", f"v{i}").replace("~", f"v{draw(st.integers(0, i))}")
    return f"{body} y = Identity(v{count})"


@SEEDED
@given(body=graphs(), width=st.sampled_from(["c", "6"]))
def test_no_prediction_is_wrong_and_no_merge_changes_a_result(body: str, width: str, tmp_path: Path) -> None:
    graph = parse(f"float[a, b, {width}] x", body)
    model = Analysed(graph, tmp_path)
    # onnxruntime lets empty tensors of any shape into a Concat, against the standard: leave those runs out.
    for node in graph.graph.node:
        if node.op_type == "Concat":
            graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.input)
    model.path.write_bytes(graph.SerializeToString())
    random = np.random.default_rng(0)
    for inner in ((1, 1), (2, 2), (3, 6), (6, 6), (5, 4)):
        requests = [random.normal(size=(rows, *inner)).astype(np.float32) for rows in (1, 2, 3)]
        results = [model.run(x=x) for x in requests]
        for x, y in zip(requests, results, strict=True):
            if y is not None and (predicted := model.predict(x=x.shape)) is not None:
                assert all(size in (None, real) for size, real in zip(predicted, y.shape, strict=True))
        if not model.signature.unmergeable and all(y is not None for y in results):
            merged = model.run(x=np.concatenate(requests))
            assert [len(y) for y in results] == [1, 2, 3]
            np.testing.assert_allclose(merged, np.concatenate(results), rtol=1e-4, atol=1e-5)
