"""The compile cache and the model store: damage, keys, caps and sharing."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import cotile
from cotile_proto import blobs
from tests import models
from tests.compile.support import Unshared, all_unloaded, check, entries, flip, half_made, reseal, serving, total
from tests.daemon import until

SEEDS = itertools.count(1)
WIDE = models.weights(1, 256)


@pytest.fixture(scope="module")
def own():
    with serving("--model-idle", 0) as daemon:
        yield daemon


@contextmanager
def compiles(daemon, count):
    before = total(daemon, "compiles")
    yield
    assert total(daemon, "compiles") - before == count


def use(daemon, seed, transport=None, device=None):
    """Loads and runs a model with 256 KiB of weights."""
    with daemon.connect(device, transport) as client:
        check(client.load(models.matmul(256, seed, batch=1)), seed, 1e-3, WIDE)


def fresh_entry(daemon):
    use(daemon, seed := next(SEEDS))
    all_unloaded(daemon)
    return seed, entries(daemon.cache)[-1]


def swap_model(entry, text):
    (entry / "files" / "model.onnx").write_bytes(text)
    reseal(entry)


#: It has the right inputs and outputs, and loads. Every run fails.
THROWS = models.parse(
    """g (float[1,256] x) => (float[1,256] y) {
        size = Abs(x) top = ReduceMax<keepdims=1>(size) far = Mul(top, many) index = Cast<to=7>(far)
        picked = GatherElements(x, index) y = Add(x, picked)
    }""",
    many=np.float32(1000),
)
HARMS = {
    "truncated": lambda entry: os.truncate(entry / "files" / "weights.bin", 1000),
    "flipped": lambda entry: flip(entry / "files" / "weights.bin"),
    "missing": lambda entry: (entry / "files" / "model.onnx").unlink(),
    "record": lambda entry: flip(entry / "record.json"),
    "lock": lambda entry: (entry / "lock").unlink(),
    "format": lambda entry: reseal(entry, format=2),
    "kind": lambda entry: reseal(entry, kind="OPENVINO_BLOB"),
    "does-not-load": lambda entry: swap_model(entry, b"no model"),
    "throws": lambda entry: swap_model(entry, THROWS),
}


@pytest.mark.parametrize(("harm", "transport"), [*((harm, "direct") for harm in HARMS), ("throws", "grpc")])
@pytest.mark.slow
def test_a_damaged_entry_is_dropped_and_compiled_again_once(own, harm, transport):
    seed, entry = fresh_entry(own)
    HARMS[harm](entry)
    with compiles(own, 1):
        use(own, seed, transport)
        all_unloaded(own)
        use(own, seed, transport)
    assert not half_made(own.cache)


def test_requests_that_are_bad_themselves_cost_one_compile_at_most(own):
    with own.connect() as client:
        client.load(THROWS).close()
        with compiles(own, 1):
            for _ in range(2):
                all_unloaded(own)
                model = client.load(THROWS)
                for _ in range(2):
                    with pytest.raises(cotile.RunFailed):
                        model.run({"x": WIDE})
                model.close()


def test_a_damaged_stored_model_is_sent_again(own):
    seed, entry = fresh_entry(own)
    shutil.rmtree(entry)
    flip(own.cache / "models-v1" / blobs.of_bytes(models.matmul(256, seed, batch=1)).digest / "data")
    use(own, seed)


def test_the_cache_commands_list_verify_and_prune_and_spare_what_is_loaded(own, tmp_path):
    (tmp_path / "kept.onnx").write_bytes(models.matmul())
    with own.connect() as client:
        _, damaged = fresh_entry(own)
        flip(damaged / "files" / "weights.bin")
        kept = client.load(tmp_path / "kept.onnx")
        client.compile(models.add(), tmp_path / "out")
        listed = own.cli("cache", "list").stdout.splitlines()
        assert [line.split()[1:3] for line in listed if "in use" in line] == [["kept.onnx", "optimized_onnx"]]
        verified = own.cli("cache", "verify", "--json")
        found = [
            (entry["key"], entry["damage"]) for entry in json.loads(verified.stdout)["entries"] if entry["removed"]
        ]
        assert verified.returncode == 1 and found == [(damaged.name, "weights.bin does not match its checksum")]
        assert own.cli("cache", "prune").returncode == 0
        [record] = [json.loads((entry / "record.json").read_text()) for entry in entries(own.cache)]
        assert (record["label"], record["format"], record["dynamic"]) == ("kept.onnx", 1, True)
        assert {"cotile", "onnxruntime", "cpu"} <= set(record["built_by"])
        check(kept)


def test_the_cap_evicts_the_least_recently_used_and_spares_what_is_loaded(own, start):
    size = sum(path.stat().st_size for path in fresh_entry(own)[1].rglob("*") if path.is_file())
    daemon = start("--model-idle", 0, "--max-cache", int(3.5 * size))

    def visit(seed, compiled):
        with compiles(daemon, compiled):
            use(daemon, seed)
        until(lambda: len(daemon.status()["models"]) == 1)

    with daemon.connect() as client:
        oldest = client.load(models.matmul(256, 1, batch=1))
        [held] = entries(daemon.cache)
        for seed, compiled in ((2, 1), (3, 1), (2, 0), (4, 1), (2, 0), (3, 1)):
            visit(seed, compiled)
        assert len(entries(daemon.cache)) == 3 and held.exists()
        check(oldest, 1, 1e-3, WIDE)


def test_a_full_store_makes_room_from_what_is_not_in_use_or_names_its_limit(start, tmp_path):
    daemon = start("--model-idle", 0, "--max-store", "600K", "--max-upload", "1M", "--max-cache", "1K")
    with daemon.connect() as client:
        held = [client.load(models.matmul(256, seed, batch=1)) for seed in (1, 2)]
        with pytest.raises(cotile.LimitExceeded, match="max_store"):
            use(daemon, 3)
        with pytest.raises(cotile.LimitExceeded, match="max_upload"):
            client.load(models.matmul(600))
        held.pop().close()
        until(lambda: len(daemon.status()["models"]) == 1)
        use(daemon, 3, "grpc")
        check(held[0], 1, 1e-3, WIDE)
        assert client.compile(models.matmul(), tmp_path).path.exists(), "a result larger than the cache still arrives"
    assert sum(path.stat().st_size for path in daemon.cache.glob("models-v1/*/data")) <= 600 << 10
    assert not half_made(daemon.cache)


def test_two_daemons_share_one_cache(own, start):
    other = start("--cache-dir", own.cache)
    seed, entry = fresh_entry(own)
    with other.connect() as client, ThreadPoolExecutor() as pool:
        model = client.load(models.matmul(256, seed, batch=1))
        assert (total(other, "compiles"), total(other, "uploaded_bytes")) == (0, 0)
        assert own.cli("cache", "prune").returncode == 0 and entries(own.cache) == [entry]
        check(model, seed, 1e-3, WIDE)
        for seed in (next(SEEDS), next(SEEDS)):
            list(pool.map(use, (own, other), (seed, seed)))
    assert len(entries(own.cache)) == 3 and not half_made(own.cache)


def test_another_runtime_or_cpu_is_a_miss(own, start, tmp_path):
    seed, _ = fresh_entry(own)
    (tmp_path / "onnxruntime-99.0.dist-info").mkdir()
    upgraded = start("--cache-dir", own.cache, env={"PYTHONPATH": str(tmp_path)})
    with compiles(upgraded, 1):
        use(upgraded, seed)
    (tmp_path / "cpuinfo").write_text("CPU part\t: another\n" + Path("/proc/cpuinfo").read_text())
    with (
        Unshared(f"mount --bind {tmp_path}/cpuinfo /proc/cpuinfo", "--cache-dir", own.cache) as moved,
        compiles(moved, 1),
    ):
        use(moved, seed)


@pytest.mark.slow
def test_a_configured_provider_library_wins_and_another_build_of_it_is_a_miss(own, start, tmp_path):
    library = Path(pytest.importorskip("onnxruntime_qnn", reason="there is no QNN wheel").get_library_path())
    use(own, seed := next(SEEDS), device="ort:qnn")
    (tmp_path / "qnn").mkdir()
    for path in library.parent.glob("lib*"):
        (tmp_path / "qnn" / path.name).symlink_to(path)
    (ours := tmp_path / "qnn" / "libpatched.so").write_bytes(library.read_bytes() + b"\0")
    libraries = ("--provider-libraries", f"qnn={ours},openvino={tmp_path}/absent.so")
    daemon = start("--cache-dir", own.cache, *libraries)
    for needed in library.parent.parent.glob("onnxruntime_qnn.libs"):
        with pytest.raises(cotile.CompileError, match="backend does not load"):
            use(daemon, seed, device="ort:qnn")
        (tmp_path / needed.name).symlink_to(needed)
    with compiles(daemon, 1):
        use(daemon, seed, device="ort:qnn")
    mapped = Path(f"/proc/{daemon.worker('ort:qnn')}/maps").read_text()
    assert str(ours) in mapped and str(library) not in mapped
    with pytest.raises(cotile.NotFound, match=r"absent\.so.*provider_libraries") as caught:
        daemon.connect("ort:openvino.cpu")
    assert str(tmp_path) not in str(caught.value)


def test_a_full_disk_gives_a_clear_error_and_no_half_entry(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    with Unshared(f"mount -t tmpfs -o size=2M none {disk}", "--cache-dir", disk) as daemon:
        inside = Path(f"/proc/{daemon.process.pid}/root{disk}")
        for transport, size, what in (("direct", 1024, "model store"), ("grpc", 600, "compile cache")):
            with daemon.connect(transport=transport) as client:
                with pytest.raises(cotile.StorageError, match=f"{what} cannot be written: No space left"):
                    client.load(models.matmul(size))
                assert not half_made(inside) and not entries(inside)
        with daemon.connect() as client:
            check(client.load(models.matmul()))


def test_a_read_only_cache_serves_what_it_has_and_never_what_is_damaged(own, tmp_path):
    (good, _), (bad, entry) = fresh_entry(own), fresh_entry(own)
    disk = shutil.copytree(own.cache, tmp_path / "disk")
    flip(disk / "compiled-v1" / entry.name / "files" / "weights.bin")
    mounts = f"mount --bind {disk} {disk}; mount -o remount,bind,ro {disk}"
    with Unshared(mounts, "--cache-dir", disk, "--state-dir", tmp_path / "state") as daemon:
        use(daemon, good)
        for seed in (bad, next(SEEDS)):
            with pytest.raises(cotile.StorageError, match="compile cache cannot be written: Read-only"):
                use(daemon, seed)
