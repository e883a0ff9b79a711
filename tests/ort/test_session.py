"""cotile.InferenceSession, beside the real onnxruntime's."""

import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import cotile
from tests import models
from tests.daemon import until

X = models.weights(3, 16, seed=5)
CPU = "CPUExecutionProvider"
GELU = models.parse(
    """g (float[n] x) => (float[n] y) {
        h = Div(x, root) e = Erf(h) p = Add(e, one) m = Mul(x, p) y = Mul(m, half)
    }""",
    opset=17,
    root=np.float32(2**0.5),
    one=np.float32(1),
    half=np.float32(0.5),
)


@pytest.fixture(autouse=True)
def address(daemon, monkeypatch):
    monkeypatch.setenv("COTILE_ADDRESS", daemon.address)


@pytest.fixture
def session(transport):
    return cotile.InferenceSession(models.matmul(), transport=transport)


def close(actual, x=X):
    np.testing.assert_allclose(actual, models.matmul_of(x), atol=1e-4)


def ports(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


def test_importing_cotile_loads_nothing_heavy_on_the_direct_transport(daemon):
    code = (
        "import cotile, sys; cotile.InferenceSession(sys.stdin.buffer.read()); print(*sys.modules); cotile.aio.connect"
    )
    loaded = daemon.python(
        "-c", code, input=models.add().decode("latin1"), encoding="latin1", check=True
    ).stdout.split()
    assert "cotile" in loaded
    assert not {"grpc", "asyncio", "onnxruntime", "rich", "typer", "concurrent.futures"} & set(loaded)


def test_a_session_describes_and_runs_a_model_as_onnxruntime_does(tmp_path):
    text = "g (float[b,?,2] x, float[1] k) => (float[b,?,2] y, int64[3] s) { y = Mul(x, k) s = Shape(x) }"
    model = onnx.load_from_string(models.parse(text, k=np.float32([3])))
    model.producer_name, model.domain, model.doc_string, model.model_version = "me", "org", "words", 7
    model.graph.doc_string = "more"
    onnx.helper.set_model_props(model, {"labels": "é,b"})
    onnx.save(model, path := tmp_path / "m.onnx")
    ours, theirs = (kind(path, None, [CPU], [{}]) for kind in (cotile.InferenceSession, ort.InferenceSession))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert ports(getattr(ours, method)()) == ports(getattr(theirs, method)())
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert (ours.get_providers(), ours.get_provider_options()) == (
        theirs.get_providers(),
        theirs.get_provider_options(),
    )
    assert (ours._model_path, ours._model_bytes) == (theirs._model_path, theirs._model_bytes)
    x = np.ones((1, 2, 2), np.float32)
    for names in (None, [], ["s"], ["s", "y"]):
        for feed in ({"x": x}, {"x": x.tolist(), "k": np.float32([5])}, {"x": ort.OrtValue.ortvalue_from_numpy(x)}):
            np.testing.assert_equal(ours.run(names, feed), theirs.run(names, feed))


def test_every_public_method_of_onnxruntimes_session_works_or_refuses_clearly():
    assert {name for name in dir(ort.InferenceSession) if name[0] != "_"} <= set(dir(cotile.InferenceSession))
    with pytest.raises(cotile.Unsupported, match="get_tuning_results needs an engine in this process"):
        cotile.InferenceSession(models.matmul()).get_tuning_results()


def test_the_first_provider_that_exists_is_taken_and_a_fall_back_is_reported():
    wanted = [("CUDAExecutionProvider", {"device_id": 1, "user_compute_stream": "7"}), (CPU, {"use_arena": 0})]
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider, so this session runs on ort:cpu"):
        session = cotile.InferenceSession(models.matmul(), providers=wanted)
    assert session.get_providers() == [CPU]
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider"):
        session.set_providers(["CUDAExecutionProvider"])
    close(session.run(None, {"x": X})[0])


def test_openvinos_device_type_picks_the_device(daemon):
    with daemon.connect() as client:
        if "ort:openvino.cpu" not in [device["name"] for device in client.devices()]:
            pytest.skip("the OpenVINO plugin offers no CPU device here")
    with pytest.raises(cotile.NotFound, match=r"no device matches 'ort:openvino\.GPU\.9'"):
        cotile.InferenceSession(models.matmul(), providers=[("OpenVINOExecutionProvider", {"device_type": "GPU.9"})])


@pytest.mark.parametrize("library", [ort, cotile])
def test_tuning_options_are_accepted_and_those_that_change_results_are_honoured(library, recwarn):
    def configured(library):
        options = library.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena, options.log_severity_level = 1, False, 3
        options.execution_mode = library.ExecutionMode.ORT_PARALLEL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
        options.add_free_dimension_override_by_name("n", 48)
        return options

    feed = {"x": X.ravel()}
    ours, theirs = cotile.InferenceSession(GELU, configured(library)), ort.InferenceSession(GELU, configured(ort))
    assert ports(ours.get_inputs()) == ports(theirs.get_inputs()) == [("x", "tensor(float)", [48])]
    np.testing.assert_array_equal(ours.run(None, feed), theirs.run(None, feed))
    assert not np.array_equal(ours.run(None, feed), ort.InferenceSession(GELU).run(None, feed))
    unoptimised = configured(library)
    unoptimised.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert not np.array_equal(ours.run(None, feed), cotile.InferenceSession(GELU, unoptimised).run(None, feed))
    assert not recwarn


@pytest.mark.parametrize(
    ("method", "arguments", "named"),
    [
        ("add_initializer", ("w", ort.OrtValue.ortvalue_from_numpy(X)), "add_initializer"),
        ("add_external_initializers", (["w"], [ort.OrtValue.ortvalue_from_numpy(X)]), "add_external_initializers"),
        ("add_free_dimension_override_by_denotation", ("DATA_BATCH", 1), "by_name"),
        ("add_session_config_entry", ("session.qdq_matmulnbits_block_size", "64"), "block_size"),
        ("add_session_config_entry", ("session.from_the_future", "1"), "from_the_future"),
    ],
)
def test_an_option_that_would_change_results_and_is_not_honoured_is_an_error(method, arguments, named):
    getattr(options := ort.SessionOptions(), method)(*arguments)
    with pytest.raises(cotile.Error, match=named):
        cotile.InferenceSession(models.matmul(), options)


@pytest.mark.parametrize("first", ["import cotile", ""])
def test_options_are_watched_from_cotiles_import_and_older_ones_are_reported(daemon, first):
    code = f"""{first}
import onnxruntime
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.qdq_matmulnbits_block_size", "64")
import cotile
cotile.InferenceSession({models.add()!r}, options)"""
    said = daemon.python("-c", code).stderr
    assert "'session.qdq_matmulnbits_block_size' is not among" in said.splitlines()[-1]
    assert ("older than `import cotile`" in said) == (not first)


def test_an_override_of_a_dimension_that_the_model_lacks_is_passed_over():
    options = cotile.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 3)
    options.add_free_dimension_override_by_name("anothers", 7)
    assert cotile.InferenceSession(models.matmul(), options).get_inputs()[0].shape == [3, 16]
    with pytest.raises(cotile.InvalidArgument, match="no dimension 'mistyped'"):
        cotile.InferenceSession(models.matmul(), options, dims={"mistyped": 1})


def test_a_file_that_will_not_be_written_is_reported():
    with pytest.warns(UserWarning, match="optimized_model_filepath is ignored"):
        cotile.InferenceSession(models.matmul(), cotile.SessionOptions(optimized_model_filepath="optimized.onnx"))


@pytest.mark.parametrize(
    ("model", "feed"),
    [
        ("/no/such.onnx", {}),
        (b"not a model", {}),
        (models.parse("g (float[1] x) => (float[1] y) { y = Nothing(x) }"), {}),
        (models.LOOKUP, {}),
        (models.LOOKUP, {"index": np.float32([1])}),
        (models.LOOKUP, {"index": np.int64([[1]])}),
        (models.LOOKUP, {"index": np.int64([99])}),
    ],
    ids=["no file", "no model", "no operator", "no input", "dtype", "rank", "at run time"],
)
def test_a_handler_for_onnxruntimes_exception_catches_ours(model, feed):
    with pytest.raises(Exception) as theirs:
        ort.InferenceSession(model).run(None, feed)
    with pytest.raises(theirs.type) as ours:
        cotile.InferenceSession(model).run(None, feed)
    assert isinstance(ours.value, cotile.Error)
    assert type(pickle.loads(pickle.dumps(ours.value))) is ours.type


@pytest.mark.parametrize("library", [ort, cotile])
def test_terminate_stops_a_run_in_the_daemon(library, transport, daemon):
    session, options = cotile.InferenceSession(models.COUNT, transport=transport), library.RunOptions()
    assert session.run(None, models.count(3), options) == [3]
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.run, None, models.count(models.FOREVER), options)
        try:
            until(lambda: running(daemon))
        finally:
            options.terminate = True
        assert isinstance(run.exception(30), ort_errors.Fail) and isinstance(run.exception(), cotile.Cancelled)
    until(lambda: not running(daemon))
    with pytest.raises(cotile.Cancelled, match="terminate flag"):
        session.run(None, models.count(3), options)
    options.terminate = False
    assert session.run(None, models.count(4), options) == [4]


def running(daemon):
    return any(device["usage"]["queued"] for device in daemon.status()["devices"] if device["worker_pid"])


def test_run_async_calls_back_on_another_thread_with_results_or_an_error():
    session, heard = cotile.InferenceSession(models.LOOKUP), queue.Queue()
    for index in (2, 99):
        session.run_async(None, {"index": [index]}, lambda *told: heard.put((*told, threading.get_ident())), index)
        results, data, error, thread = heard.get(timeout=30)
        assert (results, data, bool(error)) == (([20], 2, False) if index == 2 else ([], 99, True))
        assert thread != threading.get_ident()
    with pytest.raises(ValueError, match="index"):
        session.run_async(None, {}, print, None)


def test_ort_values_go_in_and_come_out(session):
    [y] = session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert isinstance(y, ort.OrtValue)
    close(session.run_with_ort_values(None, {"x": y})[0].numpy(), y.numpy())
    close(y.numpy())


def test_a_binding_reads_and_fills_host_memory_at_each_run(session):
    x, y, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x *= 2
    session.run_with_iobinding(binding)
    close(y, x)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    close(binding.copy_outputs_to_cpu()[0])
    close(binding.get_outputs()[0].numpy())
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(-X))
    binding.bind_ortvalue_output("y", value := ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32))
    session.run_with_iobinding(binding)
    close(value.numpy(), -X)
    binding.bind_cpu_input("x", X[:1])
    with pytest.raises(cotile.InvalidArgument, match=r"float32\[1, 16\], and is bound to float32\[3, 16\]"):
        session.run_with_iobinding(binding)
    with pytest.raises(cotile.Unsupported, match="'cuda' belongs to this process"):
        binding.bind_output("y", "cuda")
    binding.bind_input("x", "cpu", 0, ml_dtypes.float8_e4m3fn, x.shape, x.ctypes.data)
    with pytest.raises(cotile.Unsupported, match="cannot be bound by address"):
        binding.bind_input("x", "cpu", 0, ml_dtypes.int4, x.shape, x.ctypes.data)


def test_a_subclass_keeps_its_own_attributes_and_overrides():
    class Doubling(cotile.InferenceSession):
        def __init__(self, model):
            super().__init__(model, providers=[CPU])
            self._model = self._options = "mine"

        def run(self, names, feed):
            return super().run(names, {"x": 2 * feed["x"]})

    close(Doubling(models.matmul()).run(None, {"x": X})[0], 2 * X)


def test_many_threads_each_get_their_own_results(session):
    def work(seed):
        x = models.weights(1 + seed % 5, 16, seed=seed)
        close(session.run(None, {"x": x}, cotile.RunOptions() if seed % 2 else None)[0], x)

    with ThreadPoolExecutor(80) as pool:
        list(pool.map(work, range(400)))


FORKS = """
import os, sys, threading, numpy as np, cotile
session, stop = cotile.InferenceSession(sys.argv[1], transport=sys.argv[2]), threading.Event()
def check(value):
    assert session.run(None, {"x": np.float32([value])}) == [value + 1]
def carry_on():
    while not stop.wait(0.001):
        check(-5)
(parent := threading.Thread(target=carry_on)).start()
pids = []
for index in range(8):
    if not (pid := os.fork()):
        for step in range(10):
            check(100 * index + step)
        sys.exit(0)
    pids.append(pid)
print(*(os.waitpid(pid, 0)[1] for pid in pids), parent.is_alive())
stop.set()
check(7)
"""


def test_forked_children_work_and_the_parent_carries_on(daemon, transport, tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(models.add())
    done = daemon.python("-c", FORKS, path, transport)
    assert (done.returncode, done.stdout) == (0, "0 " * 8 + "True\n"), done.stderr
    assert "skipping fork() handlers" not in done.stderr


def test_a_pickled_session_runs_in_another_process_with_the_weights_it_was_loaded_with(daemon, transport, tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(models.add(1))
    session = cotile.InferenceSession(path, ort.SessionOptions(), transport=transport)
    path.write_bytes(models.add(2))
    code = f"import pickle; print(*pickle.loads({pickle.dumps(session)!r}).run(None, {{'x': [4]}}))"
    done = daemon.python("-c", code, env={"COTILE_ADDRESS": ""})
    assert done.stdout == "[5.]\n", done.stderr
