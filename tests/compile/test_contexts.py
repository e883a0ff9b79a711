"""Results for shipping, on the real QNN and OpenVINO plugins."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import cotile
from tests import models
from tests.compile.support import X, check, flip, half_made, need, tree
from tests.daemon import Daemon

QNN, PLUGIN = "ort:qnn", "ort:openvino.cpu"
PROVIDERS = {QNN: "QNNExecutionProvider", PLUGIN: "OpenVINOExecutionProvider", "ort:cpu": "CPUExecutionProvider"}
CHIPS = [f"{QNN},htp_arch={arch},soc_model={soc}" for arch, soc in ((73, 43), (75, 57), (81, 87))]


def plain(daemon, device, tmp_path, *results):
    np.save(tmp_path / "x.npy", X)
    ran = daemon.python(Path(__file__).with_name("plain.py"), PROVIDERS[device], tmp_path / "x.npy", *results)
    assert ran.returncode == 0, ran.stderr
    return np.array(json.loads(next(line for line in ran.stdout.splitlines() if line.startswith("[[["))))


def without_compatibility(package, tmp_path):
    """The QNN plugin's check of these strings crashes now and then, while onnxruntime chooses a variant."""
    manifest = json.loads((package / "manifest.json").read_text())
    for variant in manifest["components"]["model"]["variants"].values():
        del variant["compatibility_string"]
    copy = shutil.copytree(package, tmp_path / "unchecked")
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


def contexts(path):
    return [node for node in onnx.load(path, load_external_data=False).graph.node if node.op_type == "EPContext"]


@pytest.fixture
def source(tmp_path):
    return models.save_external(models.matmul(), tmp_path / "source" / "net.onnx")


@pytest.mark.parametrize("device", [QNN, PLUGIN])
def test_aot_and_jit_embedded_and_external_run_without_their_source(daemon, device, source, tmp_path):
    need(daemon, device)
    results = []
    with daemon.connect(device) as client:
        for mode in ("aot", "jit"):
            for embed in (False, True):
                out = tmp_path / f"{mode}-{embed}"
                result = client.compile(source, out, mode=mode, embed=embed, dims={"batch": 2})
                assert (result.path, result.kind, result.targets) == (out / "model.onnx", "ep_context", [device])
                assert sorted(out.iterdir()) == result.files and len(result.files) == (1 if embed else 2)
                assert list(result.placement) == [PROVIDERS[device]] and contexts(result.path)
                results.append(out.rename(tmp_path / f"shipped-{mode}-{embed}") / "model.onnx")
    shutil.rmtree(source.parent)
    for transport, paths in (("direct", results), ("grpc", [path.parent for path in results])):
        with daemon.connect(device, transport) as client:
            for path in paths:
                check(client.load(path), tolerance=1e-4)
    np.testing.assert_allclose(plain(daemon, device, tmp_path, *results), [models.matmul_of(X)] * 4, atol=1e-4)


@pytest.fixture(scope="module")
def package(daemon, tmp_path_factory):
    need(daemon, QNN)
    folder = tmp_path_factory.mktemp("package")
    source = models.save_external(models.matmul(), folder / "source" / "net.onnx")
    targets = [word for chip in CHIPS for word in ("--target", chip.partition(",")[2])]
    ran = daemon.cli("compile", source, "-o", folder / "out", "--device", QNN, "--dim", "batch=2", *targets)
    assert ran.returncode == 0, ran.stderr
    shutil.rmtree(source.parent)
    return folder / "out"


def variants(package):
    return json.loads((package / "manifest.json").read_text())["components"]["model"]["variants"]


def test_three_htp_architectures_in_one_call_give_three_binaries_with_their_records(package):
    found = variants(package)
    assert len({(package / name / "model_qnn.bin").read_bytes() for name in found}) == 3
    for chip, variant in zip(CHIPS, found.values(), strict=True):
        ours = variant["additional_metadata"]["cotile"]
        assert ours["device"]["target"] == chip
        assert chip.split("=")[1][:2] in variant["compatibility_string"].split(":")
        assert (ours["record"]["format"], ours["record"]["kind"], ours["record"]["dynamic"]) == (1, "EP_CONTEXT", False)
        assert {"cotile", "onnxruntime", "QNNExecutionProvider"} <= set(ours["record"]["built_by"])
        assert ours["record"]["precision"] == "f16"
        assert "cpu" not in ours["record"]["built_by"]


def test_a_package_runs_through_cotile_and_in_plain_onnxruntime(daemon, package, tmp_path):
    with daemon.connect(QNN) as client:
        check(client.load(package), tolerance=0.05)  # A chip computes in 16 bits.
    files = [without_compatibility(package, tmp_path), *(package / name / "model.onnx" for name in variants(package))]
    np.testing.assert_allclose(plain(daemon, QNN, tmp_path, *files), [models.matmul_of(X)] * 4, atol=0.05)


def test_a_package_gives_each_device_its_own_variant(daemon, source, tmp_path):
    need(daemon, QNN)
    with daemon.connect() as client:
        result = client.compile(source, tmp_path / "out", ["cpu", QNN], dims={"batch": 2})
        assert (result.kind, result.path) == ("package", tmp_path / "out")
        check(client.load(result.path))
    with daemon.connect(QNN) as client:
        check(client.load(result.path))
    np.testing.assert_allclose(plain(daemon, "ort:cpu", tmp_path, result.path), [models.matmul_of(X)], atol=1e-4)


def test_weights_that_variants_have_in_common_are_stored_once(daemon, tmp_path):
    need(daemon, QNN)
    # QNN has no such Einsum, so its weights stay outside the contexts.
    text = """g (float[2,16] x) => (float[2,16] y) {
        h = MatMul(x, w) r = Relu(h) y = Einsum<equation="ab,cde->ab">(r, mean)
    }"""
    model = models.parse(text, w=models.weights(16, 16), mean=np.full((16, 16, 16), 1 / 4096, np.float32))
    source = models.save_external(model, tmp_path / "source" / "net.onnx")
    with daemon.connect(QNN) as client:
        result = client.compile(source, tmp_path / "out", CHIPS[:2])
        assert "fall back" in result.warnings[0]
        [weights] = [path for path in result.files if path.suffix == ".weights"]
        assert weights.parent.parent.name == "shared_assets"
        with pytest.warns(RuntimeWarning, match="fall back"):
            check(client.load(result.path), tolerance=0.05)
    copy = without_compatibility(result.path, tmp_path)
    np.testing.assert_allclose(plain(daemon, QNN, tmp_path, copy), [models.matmul_of(X)], atol=0.05)


def rewrite(package, old, new):
    text = (package / "manifest.json").read_text()
    assert old in text
    (package / "manifest.json").write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda package: [flip(path) for path in package.glob("*/*.bin")], "damaged"),
        (lambda package: rewrite(package, '"format": 1', '"format": 2'), "format version 2"),
        (lambda package: rewrite(package, '"dynamic": false', '"dynamic": true'), "does not describe"),
        (lambda package: rewrite(package, "EP_CONTEXT", "SPIRV"), "does not describe"),
        (lambda package: rewrite(package, '"cotile": {', '"other": {'), "load one variant"),
        (lambda package: rewrite(package, ': "ort-qnn-htp_arch-73-soc_model-43/', ': "../'), "inside its folder"),
    ],
)
def test_a_package_that_its_record_does_not_describe_is_refused(daemon, package, tmp_path, harm, words):
    harm(copy := shutil.copytree(package, tmp_path / "copy"))
    with daemon.connect(QNN) as client, pytest.raises(cotile.InvalidModel, match=words):
        client.load(copy)


def test_what_was_compiled_for_another_device_is_refused_by_name(daemon, package):
    with daemon.connect() as client:
        with pytest.raises(cotile.NotFound, match=r"no variant for ort:cpu.*htp_arch=73"):
            client.load(package)
        with pytest.raises(cotile.Unsupported, match="compiled by 'QNNExecutionProvider"):
            client.load(package / next(iter(variants(package))))


def test_shapes_and_models_share_their_weights_in_one_context(daemon, tmp_path):
    need(daemon, QNN)
    model = models.matmul(512)
    with daemon.connect(QNN) as client:
        alone = client.compile(model, tmp_path / "alone", dims={"batch": 2})
        shared = client.compile([model, model], tmp_path / "shared", dims=[{"batch": 2}, {"batch": 4}])
        *graphs, binary = shared.files
        assert [path.name for path in graphs] == ["model.onnx", "model_1.onnx", "model_2.onnx", "model_3.onnx"]
        assert [onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value for path in graphs] == [2, 4] * 2
        assert binary.stat().st_size < 1.5 * alone.files[1].stat().st_size
        if shared.warnings:  # The emulator would crash on it.
            with pytest.raises(cotile.Unsupported, match="real HTP"):
                client.load(graphs[1])
        else:
            check(client.load(graphs[0]), x=models.weights(2, 512), tolerance=0.5)


@pytest.mark.parametrize("mode", ["aot", "jit"])
def test_nodes_that_fall_back_to_the_cpu_are_reported_or_refused(daemon, tmp_path, mode):
    need(daemon, QNN)
    text = "g (float[16,16] x) => (float y) { [product] h = MatMul(x, w) [last] y = Det(h) }"
    model = models.parse(text, w=models.weights(16, 16))
    with daemon.connect(QNN) as client:
        with pytest.raises(cotile.CompileError, match=r"(?i)fallback to CPU"):
            client.compile(model, tmp_path / "out", mode=mode, disable_cpu_fallback="true")
        assert not tree(tmp_path)
        result = client.compile(model, tmp_path / "out", mode=mode, disable_cpu_fallback="false")
    assert result.placement == {"QNNExecutionProvider": ["MatMul product"], "CPUExecutionProvider": ["Det last"]}
    assert "Det last" in result.warnings[0]


@pytest.mark.parametrize(
    ("model", "options", "error", "words"),
    [
        (models.parse("g (float[4,4] x) => (float y) { y = Det(x) }"), {}, cotile.CompileError, "compiled nothing"),
        (models.matmul(), {}, cotile.InvalidArgument, "static shapes only.*batch.*--dim"),
        (models.matmul(batch=2), {"weightless": True}, cotile.Unsupported, "no weightless mode"),
        (models.matmul(batch=2), {"provider_options": {"backend_path": "x"}}, cotile.InvalidArgument, "backend_path"),
        (models.matmul(batch=2), {"provider_options": {"htp_arch": 74}}, cotile.InvalidArgument, "not one of"),
    ],
    ids=["no-nodes", "dynamic", "weightless", "path", "enum"],
)
def test_what_qnn_cannot_compile_is_refused_and_leaves_nothing(daemon, tmp_path, model, options, error, words):
    need(daemon, QNN)
    with daemon.connect("") as client, pytest.raises(error, match=words):
        client.compile(model, tmp_path / "new" / "out", QNN, **options)
    assert not tree(tmp_path) and not half_made(daemon.cache)


def test_a_weightless_context_needs_external_weights(daemon, tmp_path):
    need(daemon, npu := "ort:openvino.npu.5010")
    with daemon.connect("") as client, pytest.raises(cotile.Unsupported, match="needs a model with external data"):
        client.compile(models.matmul(batch=2), tmp_path, npu, weightless=True)


def test_a_virtual_npu_is_listed_cannot_run_and_is_one_target_however_it_is_spelt(daemon, tmp_path):
    need(daemon, npu := "ort:openvino.npu.5010")
    assert any(npu in line and "compile only" in line for line in daemon.cli("devices").stdout.splitlines())
    with pytest.raises(cotile.Unsupported, match="cannot run"):
        daemon.connect(npu)
    with daemon.connect("") as client:
        for keys in ("id=0xb03e", "id=0x00B03E", "id=45118", "type=npu,npu_platform=5010"):
            with pytest.raises(cotile.InvalidArgument, match=f"{npu}.* is given twice"):
                client.compile(models.matmul(batch=2), tmp_path, ["ort:openvino,id=B03E", f"ort:openvino,{keys}"])
        with pytest.raises(cotile.InvalidArgument, match=r"several devices.*643E.*B03E"):
            client.compile(models.matmul(batch=2), tmp_path, "ort:openvino,type=npu")
        with pytest.raises(cotile.NotFound, match=r"id=1234.*B03E"):
            client.compile(models.matmul(batch=2), tmp_path, "ort:openvino,id=1234")


def test_a_missing_npu_compiler_is_reported_with_what_to_install(daemon, source, tmp_path):
    need(daemon, "ort:openvino.npu.5010")
    ran = daemon.cli("compile", source, "-o", tmp_path / "out", "--target", "ort:openvino,id=B03E", "--dim", "batch=2")
    if ran.returncode == 0:
        assert contexts(tmp_path / "out" / "model.onnx")
        pytest.skip("this machine has Intel's NPU compiler")
    assert ran.returncode == 1 and "install intel-driver-compiler-npu" in ran.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("mode", ["aot", "jit"])
def test_a_result_for_the_cpu_holds_nothing_particular_to_this_cpu(daemon, tmp_path, mode):
    text = "g (float[1,16,8,8] x) => (float[1,16,6,6] y) { h = Conv(x, w) y = Relu(h) }"
    source = models.save_external(models.parse(text, w=models.weights(16, 16, 3, 3)), tmp_path / "source" / "m.onnx")
    with daemon.connect() as client:
        result = client.compile(source, tmp_path / "out", mode=mode, optimization="all")
        feed = {"x": models.weights(1, 16, 8, 8)}
        np.testing.assert_allclose(
            client.load(result.path).run(feed)["y"], client.load(source).run(feed)["y"], atol=1e-4
        )
    shipped = onnx.load(result.path, load_external_data=False)
    assert not any("nchwc" in node.domain for node in shipped.graph.node)
    assert {entry.key for tensor in shipped.graph.initializer for entry in tensor.external_data} <= {
        "location",
        "offset",
        "length",
    }


def test_webgpu_runs_models_from_several_threads_and_has_no_context_to_ship(tmp_path):
    with Daemon(env={"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}) as daemon:
        need(daemon, "ort:webgpu")
        try:
            daemon.connect("ort:webgpu").close()
        except cotile.Unsupported as error:
            if "No supported adapters" not in str(error) or "VK_ICD_FILENAMES" in os.environ:
                raise
            pytest.skip("this machine has Vulkan's loader, but no driver for it")
        with daemon.connect("ort:webgpu") as client, ThreadPoolExecutor(2) as pool:
            loaded = [client.load(models.matmul(seed=seed)) for seed in (0, 1)]
            list(pool.map(lambda turn: check(loaded[turn % 2], turn % 2, 1e-4), range(40)))
            with pytest.raises(cotile.Unsupported, match="makes no context"):
                client.compile(models.matmul(), tmp_path)


def test_discovery_unregisters_only_what_it_registered(daemon):
    need(daemon, QNN)
    code = """if True:
        import onnxruntime as ort, onnxruntime_qnn
        from cotiled.drivers import loader
        from cotiled.config import settings
        loader.discover("ort", settings.Settings())
        print({device.ep_name for device in ort.get_ep_devices()} & {"QNNExecutionProvider"})
        ort.register_execution_provider_library("QNNExecutionProvider", onnxruntime_qnn.get_library_path())
        loader.discover("ort", settings.Settings())
        print({device.ep_name for device in ort.get_ep_devices()} & {"QNNExecutionProvider"})
    """
    assert daemon.python("-c", code).stdout.split() == ["set()", "{'QNNExecutionProvider'}"]
