"""The native OpenVINO driver and its compiler, on the CPU plugin."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

from cotile_proto.errors import Cancelled, CompileError, InvalidArgument, InvalidModel, RunFailed, Unsupported
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Range, Record
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.drivers import loader
from cotiled.drivers.base import Engine
from cotiled.drivers.common import npu, signatures
from cotiled.drivers.common.model_file import ModelFile
from cotiled.drivers.openvino import library
from cotiled.drivers.openvino.compiler import compile_blob
from cotiled.drivers.openvino.discovery import locate_tiles

DOUBLE = "(float[n] x) => (float[n] y) { y = Add(x, x) }"


@pytest.fixture(scope="module")
def cpu() -> Device:
    found = {device.name: device for device in loader.discover("openvino", Settings()).devices}
    if "openvino:cpu" not in found:
        pytest.skip("OpenVINO is not installed")
    return found["openvino:cpu"]


class Bench:
    def __init__(self, device: Device, folder: Path) -> None:
        self.device, self.folder = device, folder

    def compile(self, graph: str, **options: Any) -> Record:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
        (self.folder / "source").write_bytes(model.SerializeToString())
        record = compile_blob(self.folder / "source", self.device, CompileOptions(**options), self.folder)
        record.signature.CopyFrom(signatures.declared(ModelFile.read(self.folder / "source")))
        return record

    def load(self, graph: str, **options: Any) -> Engine:
        engine = loader.open_driver(self.device, Settings()).load(self.folder, self.compile(graph, **options))
        assert isinstance(engine, Engine)
        return engine


@pytest.fixture
def bench(cpu: Device, tmp_path: Path) -> Bench:
    return Bench(cpu, tmp_path)


def test_the_cpu_is_part_of_the_cache_key_and_no_telemetry_is_imported(cpu: Device) -> None:
    assert host.cpu_identity() in cpu.runtime.values()
    assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]


@pytest.mark.parametrize("contended", [True, False])
def test_a_call_follows_its_inputs_and_writes_in_place(bench: Bench, contended: bool) -> None:
    x, y = np.zeros(4, np.float32), np.zeros(4, np.float32)
    given = x.view()
    given.flags.writeable = False
    call = bench.load(DOUBLE).prepare({"x": given}, {"y": y})
    for value in (1, 2):
        x[:] = value
        assert call.run(contended)[0] is y
        assert y.tolist() == [2 * value] * 4


@pytest.mark.parametrize("size", ["n", "4"])
@pytest.mark.parametrize("offer", [None, (2, "f4"), (9, "f4"), ((2, 2), "f4"), (4, "i4"), (0, "f4")])
def test_a_wrong_offer_gives_a_result_that_no_later_run_changes(bench: Bench, size: str, offer: Any) -> None:
    x = np.ones(4, np.float32)
    call = bench.load(DOUBLE.replace("[n]", f"[{size}]")).prepare({"x": x}, {"y": offer and np.zeros(*offer)})
    [first] = call.run(contended=False)
    x[:] = 5
    [second] = call.run(contended=False)
    np.testing.assert_array_equal(first, np.full(4, 2, np.float32), strict=True)
    np.testing.assert_array_equal(second, np.full(4, 10, np.float32), strict=True)


@pytest.mark.parametrize("offered", [True, False])
def test_outputs_that_are_one_tensor_or_an_input_or_a_constant(bench: Bench, offered: bool) -> None:
    engine = bench.load(
        "(float[n] x, float[1] unused) => (float[n] a, float[n] b, float[n] x, float[n] c, float[2] w)"
        "<float[2] w = {7, 8}> { a = Neg(x) b = Identity(a) c = Identity(x) }"
    )
    inputs, results = np.array([[1, 2], [3, 4]], np.float32), []
    for x in inputs:
        offers = {name: np.zeros(2, np.float32) if offered else None for name in "wcxba"}
        results.append(engine.prepare({"x": x, "unused": x[:1]}, offers).run(contended=False))
        x[:] = 0
    assert np.array(results).tolist() == [[[7, 8], x, x, [-x[0], -x[1]], [-x[0], -x[1]]] for x in ([1, 2], [3, 4])]
    assert not inputs.any()


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 3)])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[(name, name) for name in ("bool", "float16", "int8", "uint16", "int64", "uint64")],
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn),
        ("int4", ml_dtypes.int4),
    ],
)
def test_element_types_and_odd_shapes_go_there_and_back(
    bench: Bench, name: str, dtype: Any, shape: tuple[int, ...]
) -> None:
    kind = name + ("[a, b]" if shape else "")
    x = (np.arange(1, 1 + np.prod(shape, dtype=int)) % 7).astype(dtype).reshape(shape)
    engine = bench.load(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    for offer in (None, np.zeros_like(x)):
        np.testing.assert_array_equal(engine.prepare({"x": x}, {"y": offer}).run(contended=False)[0], x, strict=True)


def test_calls_run_side_by_side_and_outlive_the_engine_and_its_file(bench: Bench) -> None:
    engine = bench.load("(float[n] x) => (float[n] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    calls = [engine.prepare({"x": np.full(2, n, np.float32)}, {"y": None}) for n in range(8)]
    del engine
    (bench.folder / "model.blob").unlink()
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call.run(contended=True)[0], calls))
    assert np.array(results).tolist() == [[n, 2 * n] for n in range(8)]


@pytest.mark.parametrize("contended", [True, False])
def test_a_call_that_is_stopped_part_way_changes_no_later_result(bench: Bench, contended: bool) -> None:
    steps = " ".join(f"v{i + 1} = MatMul(v{i}, v{i})" for i in range(40))
    engine = bench.load(f"(float[n, n] v0) => (float[n, n] v40) {{ {steps} }}")
    for _ in range(4):
        small = engine.prepare({"v0": np.eye(3, dtype=np.float32)}, {"v40": None}).run(contended)[0]
        np.testing.assert_array_equal(small, np.eye(3))
        call = engine.prepare({"v0": np.zeros((500, 500), np.float32)}, {"v40": None})
        (timer := threading.Timer(0.02, call.stop)).start()
        with suppress(Cancelled):
            call.run(contended)
        timer.join()
        with pytest.raises(Cancelled):
            call.run(contended)


@pytest.mark.parametrize(("contended", "threads"), [(False, 1), (False, 4), (True, 1), (True, 4)])
def test_runs_that_fail_part_way_change_no_other_result(bench: Bench, contended: bool, threads: int) -> None:
    ports = "(float[n, 4] x, float[m, 4] b) => (float[n, 4] h, float[n, 8] y)"
    engine = bench.load(f"{ports} {{ h = Softmax(x) c = Concat<axis = 1>(h, b) y = Neg(c) }}")

    def run(turn):
        x, b = np.ones((7 if turn % 5 == 3 else 2, 4), np.float32), np.full((2, 4), turn, np.float32)
        with suppress(RunFailed):
            return engine.prepare({"x": x, "b": b}, {"h": None, "y": None}).run(contended)[1].tolist()

    with ThreadPoolExecutor(threads) as pool:
        wanted = [None if turn % 5 == 3 else [[-0.25] * 4 + [-turn] * 4] * 2 for turn in range(100)]
        assert list(pool.map(run, range(100))) == wanted


@pytest.mark.parametrize("contended", [True, False])
def test_stopping_a_finished_call_leaves_later_ones_alone(bench: Bench, contended: bool) -> None:
    engine = bench.load(DOUBLE)
    for size in (3, 500, 1):
        call = engine.prepare({"x": np.full(size, size, np.float32)}, {"y": None})
        assert call.run(contended)[0].tolist() == [2 * size] * size
        call.stop()


@pytest.mark.parametrize("contended", [True, False])
def test_a_bad_request_fails_alone(bench: Bench, contended: bool) -> None:
    engine = bench.load("(float[n] x) => (float[2, m] y) <int64[2] s = {2, -1}> { y = Reshape(x, s) }")
    with pytest.raises(RunFailed) as failure:
        engine.prepare({"x": np.ones(3, np.float32)}, {"y": np.ones((2, 1), np.float32)}).run(contended)
    assert ".cpp" not in str(failure.value)
    assert np.array(engine.prepare({"x": np.ones(4, np.float32)}, {"y": None}).run(contended)).shape == (1, 2, 2)


def test_an_integer_that_would_be_cut_short_is_refused(bench: Bench) -> None:
    call = bench.load(DOUBLE.replace("float", "int64")).prepare({"x": np.array([2**40])}, {"y": None})
    with pytest.raises(Unsupported, match="beyond 32 bits"):
        call.run(contended=False)


def test_an_initializer_may_be_left_out_but_not_supplied(bench: Bench) -> None:
    engine = bench.load("(float[1] x, float[1] w) => (float[1] y) <float[1] w = {3}> { y = Add(x, w) }")
    x = np.ones(1, np.float32)
    assert engine.prepare({"x": x}, {"y": None}).run(contended=False) == [4]
    with pytest.raises(Unsupported, match="initializer 'w'"):
        engine.prepare({"x": x, "w": x}, {"y": None})


@pytest.mark.parametrize("size", [0, 1, 8])
def test_a_size_below_the_lower_bound_runs(bench: Bench, size: int) -> None:
    engine = bench.load(DOUBLE, bounds={"n": Range(lower=4, upper=8)})
    assert np.array(engine.prepare({"x": np.ones(size, np.float32)}, {"y": None}).run(contended=False)).shape == (
        1,
        size,
    )


def test_a_fixed_dimension_reaches_the_compiler(bench: Bench) -> None:
    with pytest.raises(RunFailed):
        bench.load(DOUBLE, dims={"n": 2}).prepare({"x": np.ones(3, np.float32)}, {"y": None}).run(contended=False)


def test_the_precision_is_the_models_own_unless_less_is_asked_for(bench: Bench) -> None:
    assert bench.compile(DOUBLE, provider_options={"CPU_DENORMALS_OPTIMIZATION": "false"}).precision == "f32"
    with pytest.raises(Unsupported, match="cannot compute in f64"):
        bench.compile(DOUBLE.replace("float", "double"))
    assert bench.compile(DOUBLE.replace("float", "double"), precision="F32").precision == "f32"


@pytest.mark.parametrize(
    ("graph", "options", "error", "words"),
    [
        (DOUBLE, {"weightless": True}, Unsupported, "weightless"),
        (DOUBLE, {"host_compile": True}, Unsupported, "host_compile"),
        (DOUBLE, {"provider_options": {"CACHE_DIR": "x"}}, InvalidArgument, "CACHE_DIR"),
        (DOUBLE, {"provider_options": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "x"}}, InvalidArgument, "number"),
        ("(string[n] x) => (string[n] y) { y = Identity(x) }", {}, Unsupported, "'x'"),
        ("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x) }", {}, Unsupported, "'y'"),
        ("(float[] x) => (float[] y) { y = Relu(x) }", {}, Unsupported, "rank"),
        ("(float[n] x) => (float[n] y) { y = Unheard(x) }", {}, CompileError, "Unheard"),
    ],
)
def test_what_cannot_be_done_is_refused(
    bench: Bench, graph: str, options: dict[str, Any], error: type[Exception], words: str
) -> None:
    with pytest.raises(error, match=words):
        bench.compile(graph, **options)
    assert [path.name for path in bench.folder.iterdir()] == ["source"]


def test_a_blob_that_is_no_blob_is_an_invalid_model(bench: Bench) -> None:
    record = bench.compile(DOUBLE)
    (bench.folder / record.main).write_bytes(b"x" * 4096)
    with pytest.raises(InvalidModel):
        loader.open_driver(bench.device, Settings()).load(bench.folder, record)


@pytest.mark.parametrize(
    ("addresses", "locations"),
    [
        ({"GPU.0": "A", "GPU.1": "A", "GPU.2": "B"}, ["A/0", "A/1", "B"]),
        ({"GPU.0": "A", "GPU.0.0": "A", "GPU.0.1": "A"}, ["A", "A/0", "A/1"]),
        ({"GPU.0": "", "GPU.1": ""}, ["", ""]),
    ],
)
def test_the_tiles_of_a_card_have_locations_of_their_own(addresses: dict[str, str], locations: list[str]) -> None:
    gpus = [Device(selector={"device": name}, location=address) for name, address in addresses.items()]
    locate_tiles(gpus)
    assert [gpu.location for gpu in gpus] == locations


def test_an_npu_needs_f16_asked_for_and_host_compile_names_its_missing_library(
    bench: Bench, monkeypatch: pytest.MonkeyPatch
) -> None:
    """No NPU can be had, so OpenVINO's core is replaced by one that answers as it does for one."""

    def compile_model(_model: object, _device: str, properties: dict[str, str]) -> None:
        assert properties["NPU_COMPILATION_MODE"] == "HostCompile_Interpreter"
        raise RuntimeError('Cannot load library "libopenvino_intel_npu_vm_runtime.so"')

    core = SimpleNamespace(get_property=lambda *_: ["FP16", "INT8"], compile_model=compile_model)
    monkeypatch.setattr(library, "core", lambda: core)
    bench.device = Device(name="openvino:npu", type="npu", selector={"device": "NPU"})
    with pytest.raises(Unsupported, match="cannot compute in f32; set precision to one of 'f16'"):
        bench.compile(DOUBLE)
    assert bench.compile(DOUBLE, precision=CompileOptions.F16).kind == Record.PER_SHAPE
    with pytest.raises(CompileError, match=r"which no wheel has.*leave host_compile out"):
        bench.compile(DOUBLE, precision=CompileOptions.F16, host_compile=True, bounds={"n": Range(upper=8)})


def test_the_npu_plugin_knows_the_mode_that_host_compile_asks_for(cpu: Device) -> None:
    plugins = list(Path(library.module().__file__).parent.glob("libs/libopenvino_intel_npu_plugin.so"))
    if not plugins:
        pytest.skip("this build of OpenVINO has no NPU plugin")
    assert f"selecting '{npu.HOST_COMPILE}'".encode() in plugins[0].read_bytes()
