"""The checks that are too slow for `make test`. `make sycl-models` runs them."""

import json
import socket
import subprocess
from functools import cache

import numpy as np
import pytest

import cotile
from benchmarks import workloads
from tests import models
from tests.gpu import standins
from tests.gpu.daemon import GpuDaemon
from tests.sycl_models import conformance, edge_values
from tests.sycl_models.support import NET, WIDTH, assert_right, generator_of, rows

pytestmark = pytest.mark.timeout(1800)
GENERATORS = {"llvm": 43, "translator": 6}
DIMENSIONS = {"minilm": {"batch_size": 1, "sequence_length": 16}, "resnet": {"batch": 1}}


@pytest.fixture(scope="module")
def compiled(daemon, lts_daemon, tmp_path_factory):
    """A model's folder, and the daemon that has compiled it. The translator is what --lts chooses."""

    @cache
    def get(name, generator):
        chosen, folder = lts_daemon if generator == "translator" else daemon, tmp_path_factory.mktemp(name)
        with chosen.connect("sycl:cpu") as client:
            client.compile(getattr(workloads, name)().path, folder, dims=DIMENSIONS[name])
        assert generator_of(folder / "model.spv") == GENERATORS[generator]
        return folder, chosen

    return get


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("name", DIMENSIONS)
def test_it_is_within_1e_4_of_ort_cpu(compiled, name, generator):
    (folder, daemon), workload = compiled(name, generator), getattr(workloads, name)()
    with daemon.connect("sycl:cpu") as client, daemon.connect("ort:cpu") as cpu:
        model, reference = client.load(folder / "model.onnx"), cpu.load(workload.path)
        for case in map(np.load, workload.cases[:3]):
            inputs = {key.removeprefix("in:"): case[key] for key in case if key.startswith("in:")}
            for result, right in zip(model.run(inputs).values(), reference.run(inputs).values(), strict=True):
                np.testing.assert_allclose(result, right, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("name", DIMENSIONS)
def test_its_module_compiles_for_pvc(compiled, name, generator, tmp_path):
    module = compiled(name, generator)[0] / "model.spv"
    try:
        command = standins.ocloc("compile", "-spirv_input", "-file", module, "-device", "pvc", "-out_dir", tmp_path)
    except standins.Unavailable as error:
        pytest.skip(f"no ocloc: {error}")
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert any(binary.stat().st_size for binary in tmp_path.glob("*.bin"))


def test_minilm_takes_sentences_of_any_length_in_a_bucket(client):
    model = client.load(models.minilm(), dims={"batch_size": 2}, buckets={"sequence_length": [8]})
    for length in (5, 8):
        assert_right(model.run(inputs := models.tokens(2, length)), models.minilm(), inputs, atol=1e-4)


def test_a_sample_of_the_node_cases_is_right_or_refused_under_lts(lts_daemon):
    with lts_daemon.connect("sycl:cpu") as client:
        names = conformance.check(conformance.counted(conformance.conformance.all_cases(), 100), client)
    assert not names["wrong"]
    assert len(names["right"]) >= 70


@pytest.mark.parametrize("which", ["daemon", "lts_daemon"])
def test_values_that_no_sample_has_give_onnxruntimes_answers(request, which):
    with request.getfixturevalue(which).connect("sycl:cpu") as client:
        edge_values.check(client, edge_values.ALL, atol=1e-6)


def test_tuning_keeps_the_answer_and_is_done_once(start):
    daemon, stages = start(), []
    options = {"dims": {"batch": 64}, "provider_options": {"tune": "1"}}
    with daemon.connect("sycl:cpu") as client:
        first = client.compile(NET, daemon.folder / "out", progress=stages.append, **options)
        assert_right(client.load(first.path).run({"x": rows(64)}), NET, {"x": rows(64)})
        assert "tuning, round 5 of 5" in stages
        assert client.compile(NET, daemon.folder / "again", **options).cached


def test_several_shapes_ship_with_one_copy_of_the_weights(client, tmp_path):
    client.compile(NET, tmp_path, dims=[{"batch": 1}, {"batch": 2}])
    assert len(list(tmp_path.glob("weights/*"))) == 2
    for count, name in ((1, "model.onnx"), (2, "model_1.onnx")):
        assert_right(client.load(tmp_path / name).run({"x": rows(count)}), NET, {"x": rows(count)})


def test_a_package_holds_a_graph_beside_another_target(daemon, client, tmp_path):
    client.compile(NET, tmp_path, ["sycl:cpu", "ort:cpu"], dims={"batch": 1})
    with daemon.connect("ort:cpu") as cpu:
        for each in (client, cpu):
            assert_right(each.load(tmp_path).run({"x": rows(1)}), NET, {"x": rows(1)})


def test_the_cache_keeps_the_generators_and_the_policies_apart(start, tmp_path):
    for flags in ((), ("--spirv-generator", "translator"), ("--lts",)):
        with start("--cache-dir", tmp_path, *flags).connect("sycl:cpu") as client:
            client.load(NET, dims={"batch": 1})
    assert sorted(map(generator_of, tmp_path.glob("compiled-v1/*/files/model.spv"))) == [6, 6, 43]


def test_on_level_zero_only_the_worker_opens_the_gpu_unless_the_model_is_tuned():
    with GpuDaemon(standins.LevelZero(), "--lts", stand_in=True) as daemon, daemon.connect() as client:
        x = client.alloc((2, WIDTH), "float32")
        x.write(rows(2))
        before = daemon.gpu.counters()
        model = client.load(NET)
        y = model.run({"x": x}, keep=["y"])["y"]
        assert not daemon.gpu.counters(before)["contexts"]
        before = daemon.gpu.counters()
        client.queue().run(model, {"x": x}, into={"y": y}).wait(60)
        moved = daemon.gpu.counters(before)
        assert moved["launches"]
        assert not any(moved[name] for name in ("bytes_to_device", "bytes_from_device", "allocations"))
        assert_right({"y": y.read()}, NET, {"x": rows(2)})
        tuned = client.load(NET, provider_options={"tune": "1"})
        assert_right(tuned.run({"x": x}), NET, {"x": rows(2)})
        assert daemon.gpu.counters(before)["contexts"]


def test_it_runs_where_there_is_no_compiler_and_is_native_code(start, shipped, tmp_path):
    for package in ("tinygrad", "llvmlite"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    daemon = start("--listen", address, env={"PYTHONPATH": str(tmp_path)})
    with daemon.connect("sycl:cpu") as client, cotile.connect(address, "sycl:cpu") as guest:
        assert_right(client.load(shipped / "model.onnx").run({"x": rows(3)}), NET, {"x": rows(3)})
        with pytest.raises(cotile.PermissionDenied, match="native_code"):
            guest.load(shipped / "model.onnx")
        # A guest may send a source, so what stops this one is the missing compiler.
        with pytest.raises(cotile.Unsupported, match="no compiler of models"):
            guest.load(NET)


def test_an_open_dimension_cannot_be_shipped(client, tmp_path):
    with pytest.raises(cotile.InvalidArgument, match="'batch' is not fixed"):
        client.compile(NET, tmp_path)


@pytest.mark.parametrize("pattern", ["model.graph", "model.spv", "weights/*"])
def test_a_damaged_file_is_named(client, shipped, pattern):
    file = next(shipped.glob(pattern))
    file.write_bytes(file.read_bytes()[:-64])
    with pytest.raises(cotile.InvalidModel, match=f"{file.name}.* damaged"):
        client.load(shipped / "model.onnx")


def test_a_later_format_is_refused_by_its_version(client, shipped):
    with (shipped / "model.graph").open("wb") as file:
        np.savez(file, json=np.frombuffer(json.dumps({"format": 2}).encode(), np.uint8))
    with pytest.raises(cotile.InvalidModel, match="format version 2"):
        client.load(shipped / "model.onnx")


@pytest.mark.parametrize("options", [{"precision": "f16"}, {"provider_options": {"tune": "yes"}}])
def test_an_option_that_cannot_be_honoured_is_refused(client, options):
    with pytest.raises((cotile.Unsupported, cotile.InvalidArgument), match=r"precision|tune"):
        client.load(NET, **options)
