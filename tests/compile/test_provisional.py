"""What makes a large model's first load quick: an upload in shared memory, an outline and a provisional entry."""

import json
import os
import random
import signal
from contextlib import contextmanager, suppress

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest
from google.protobuf.message import DecodeError
from onnx import numpy_helper

import cotile
from cotile_proto import blobs
from cotile_proto.ipc import packets
from cotiled.drivers.common.model_file import ModelFile
from cotiled.drivers.common.outline import outline
from tests import models
from tests.compile.support import entries, total
from tests.daemon import until
from tests.raw import Raw, descriptors

SIZE = 2048
PACKED_BYTES = 4 * SIZE * SIZE
FEED = {"x": models.weights(3, SIZE, seed=5), "row": np.array([7, 0, 3])}
#: The outline keeps a tensor of up to so many bytes.
SMALL = 64 << 10


@pytest.fixture(scope="module")
def large():
    """One weight is packed, one is read where it lies, and optimising makes a third. Its shapes take algebra."""
    text = f"""g (float[b,{SIZE}] x, int64[b] row) => (float[n,{SIZE}] y) {{
        h = MatMul(x, w) p = Gather(table, row) made = Neg(table) q = Gather(made, row) y = Concat<axis = 0>(h, p, q)
    }}"""
    model = models.parse(text, w=models.weights(SIZE, SIZE), table=models.weights(16, SIZE, seed=1))
    return model, ort.InferenceSession(model).run(None, FEED)[0]


def is_provisional(daemon):
    [entry] = entries(daemon.cache)
    return json.loads((entry / "record.json").read_text()).get("provisional", False)


def run_until_final(daemon, model, expected):
    """Runs the model until it reads its packed weights from the cache's file, and the old engine has gone."""
    worker = psutil.Process(daemon.worker())

    def final():
        np.testing.assert_array_equal(model.run(FEED)["y"], expected)
        mapped = {part.path: part.rss for part in worker.memory_maps() if str(daemon.cache) in part.path}
        packed = sum(size for path, size in mapped.items() if path.endswith("packed.bin"))
        return packed >= PACKED_BYTES and all(path.startswith(str(entries(daemon.cache)[0])) for path in mapped)

    until(final, 90)
    assert not is_provisional(daemon)


def test_a_provisional_entry_is_replaced_while_it_serves_and_no_answer_changes(start, large):
    daemon, (data, expected) = start(), large
    with daemon.connect() as client:
        model = client.load(data)
        assert model._handle.loaded.record.provisional
        run_until_final(daemon, model, expected)
    [entry] = entries(daemon.cache)
    assert (entry / "files/source.bin").samefile(daemon.cache / "models-v1" / model.digest / "data")
    assert (total(daemon, "compiles"), total(daemon, "uploaded_bytes")) == (1, len(data))
    assert daemon.cli("cache", "verify").returncode == 0


@pytest.mark.slow
def test_a_provisional_entry_serves_after_a_restart_and_is_replaced_then(start, large, tmp_path):
    daemon, (data, expected) = start(), large
    path = models.save_external(data, tmp_path / "model.onnx")
    with daemon.connect() as client:
        client.load(path)
        daemon.stop(signal.SIGKILL)
    assert is_provisional(daemon)
    for provisional in (True, False):
        with daemon.start().connect() as client:
            model = client.load(path)
            assert model._handle.loaded.record.provisional == provisional and total(daemon, "compiles") == 0
            assert model._handle.pending == provisional
            assert model.output_shapes({"x": (3, SIZE), "row": (3,)}) == {"y": (9, SIZE)}
            run_until_final(daemon, model, expected)
            until((entries(daemon.cache)[0] / "analysis").exists)
        daemon.stop()


def random_model(rng):
    """Its tensors lie on both sides of the outline's limit, in the graph, in a node and in a subgraph."""

    def tensor(name):
        dtype = np.dtype(rng.choice(["f4", "f2", "u1", "i4", "u4", "i8"]))
        size = rng.choice([0, 8, SMALL - 64, SMALL, SMALL + 8, 3 * SMALL])
        array = np.frombuffer(rng.randbytes(size), dtype)
        if dtype.kind != "f" and rng.random() < 0.2:
            return onnx.helper.make_tensor(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), array.shape, array)
        made = numpy_helper.from_array(array, name)
        made.doc_string = "after the data" * rng.randrange(2)
        if rng.random() < 0.3:
            made.data_location = made.DEFAULT
        return made

    inner = onnx.GraphProto(initializer=[tensor("inner")])
    node = onnx.helper.make_node("Any", [], ["y"], value=tensor("value"), body=inner, alpha=0.5)
    graph = onnx.GraphProto(node=[node], initializer=[tensor(f"w{index}") for index in range(rng.randrange(5))])
    model = onnx.helper.make_model(graph, doc_string="d" * rng.choice([0, 2 * SMALL]))
    # Fields of a later ONNX: a varint, eight bytes and four bytes.
    return model.SerializeToString() + rng.choice([b"", b"\xf0\x07\xac\x02\xf1\x0712345678\xf5\x071234"])


def without_weights(data):
    """What the outline must hold, by onnx's own parser, and the data that it must leave out."""
    model, weights = onnx.load_from_string(data), {}
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > SMALL and tensor.data_type not in (tensor.INT64, tensor.UINT64, tensor.UINT32):
            weights[tensor.name] = tensor.raw_data
            tensor.ClearField("raw_data")
    return model, weights


def test_an_outline_is_the_model_without_its_large_weights_or_with_their_places(tmp_path):
    path, left_out = tmp_path / "model.onnx", 0
    for seed in range(100):
        path.write_bytes(data := random_model(random.Random(seed)))
        expected, weights = without_weights(data)
        assert onnx.load_from_string(outline(path)) == expected, seed
        referring, found = onnx.load_from_string(outline(path, "here")), {}
        for tensor, plain in zip(referring.graph.initializer, expected.graph.initializer, strict=True):
            if tensor.data_location == tensor.EXTERNAL:
                place = onnx.external_data_helper.ExternalDataInfo(tensor)
                assert place.location == "here"
                found[tensor.name] = data[place.offset : place.offset + place.length]
                tensor.ClearField("external_data")
                tensor.data_location = plain.data_location = tensor.DEFAULT
        assert referring == expected and found == weights, seed
        left_out += len(weights)
    assert left_out > 25


def test_a_damaged_file_is_refused_if_onnx_refuses_it_and_otherwise_read_as_onnx_reads_it(tmp_path):
    path, sound, rng, refused = tmp_path / "model.onnx", models.matmul(160), random.Random(0), 0
    weights = sound.index(models.weights(160, 160).tobytes())
    structure = [*range(weights), *range(weights + 4 * 160 * 160, len(sound))]
    for _ in range(400):
        data = bytearray(sound)
        if rng.random() < 0.2:
            del data[rng.choice([*structure, weights + 9]) :]
        else:
            data[rng.choice(structure)] = rng.randrange(256)
        path.write_bytes(data)
        expected = onnx.ModelProto()
        with suppress(DecodeError):
            expected, _ = without_weights(bytes(data))
        if expected.HasField("graph") and expected.opset_import:
            assert ModelFile.read(path).proto == expected
        else:
            refused += 1
            with pytest.raises(cotile.InvalidModel, match=r"empty|truncated or damaged|not an ONNX model"):
                ModelFile.read(path)
    assert 40 < refused < 360


@contextmanager
def memfd(data, *, sealed=True):
    fd = packets.new_memfd()
    try:
        packets.write_at(fd, 0, data)
        if sealed:
            packets.seal(fd)
        yield fd
    finally:
        os.close(fd)


def upload(raw, blob, offset, data, **how):
    with memfd(data, **how) as fd:
        raw.ask(raw.front, fd, upload={"blob": blob, "offset": offset})


def test_pieces_may_come_in_shared_memory_or_in_the_message(daemon):
    blob, cut = blobs.of_bytes(data := random.Random(1).randbytes(3 << 19)), (1 << 20) + 3
    with Raw(daemon) as raw:
        upload(raw, blob, 0, data[:cut])
        raw.ask(raw.front, upload={"blob": blob, "offset": cut, "data": data[cut : cut + 100]})
        upload(raw, blob, cut + 100, data[cut + 100 :])
        assert (daemon.cache / "models-v1" / blob.digest / "data").read_bytes() == data


def test_a_wrong_piece_in_shared_memory_is_refused_and_leaves_nothing(daemon):
    blob, front = blobs.of_bytes(data := random.Random(2).randbytes(1000)), daemon.process.pid
    with Raw(daemon) as raw:
        before = descriptors(front)
        for _ in range(10):
            with pytest.raises(cotile.InvalidArgument, match="sealed against shrinking"):
                upload(raw, blob, 0, data, sealed=False)
            with pytest.raises(cotile.InvalidArgument, match="end within its size"):
                upload(raw, blob, 0, data + b"more")
            with pytest.raises(cotile.InvalidModel, match="has changed"):
                upload(raw, blob, 0, data[::-1])
        assert descriptors(front) < before + 10 and not (daemon.cache / "models-v1" / blob.digest).exists()


def test_a_model_of_a_few_megabytes_takes_twice_its_size_on_disk(daemon):
    def on_disk():
        return {(found := path.stat()).st_ino: found.st_size for path in daemon.cache.rglob("*") if path.is_file()}

    data, x, before = models.matmul(768, seed=41), models.weights(2, 768), on_disk()
    with daemon.connect() as client, client.load(data) as model:
        assert not model._handle.loaded.record.provisional
        np.testing.assert_array_equal(model.run({"x": x})["y"], ort.InferenceSession(data).run(None, {"x": x})[0])
        assert 1.9 < sum(size for inode, size in on_disk().items() if inode not in before) / len(data) < 2.1


def test_the_weights_that_optimising_makes_are_aligned_for_vector_loads(start):
    text = """g (float[1,128,6,6] x) => (float[1,128,2,2] y) {
        a = Neg(first) b = Neg(second) h = Conv(x, a) y = Conv(h, b) }"""
    first, second = (models.weights(128, 128 * 9, seed=seed).reshape(128, 128, 3, 3) for seed in (1, 2))
    data, feed = models.parse(text, first=first, second=second), {"x": models.weights(128, 36).reshape(1, 128, 6, 6)}
    with (daemon := start()).connect() as client:
        np.testing.assert_array_equal(client.load(data).run(feed)["y"], ort.InferenceSession(data).run(None, feed)[0])
    [entry] = entries(daemon.cache)
    tensors = onnx.load(entry / "files/model.onnx", load_external_data=False).graph.initializer
    places = map(onnx.external_data_helper.ExternalDataInfo, tensors)
    assert [place.offset % 64 for place in places if place.location == "optimized.bin"] == [0, 0]
