"""Selective batching through a daemon: its variants, their checks, what callers are told, and stopping a batch."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from numpy.testing import assert_allclose

import cotile
from cotiled import host
from tests import models
from tests.daemon import alive, until
from tests.tile.rigs import NARROW
from tests.tile.test_sharing import status_of

WIDTH = 384
#: A step of a decoder in small: it attends to its cache and to itself, and returns the longer cache.
DECODER = f"""g (float[1,n,{WIDTH}] x, float[1,past,{WIDTH}] cache)
    => (float[1,n,{WIDTH}] y, float[1,all,{WIDTH}] next) {{
    key = MatMul(x, w) next = Concat <axis = 1> (cache, key) turned = Transpose <perm = [0, 2, 1]> (next)
    scores = MatMul(x, turned) shares = Softmax(scores) seen = MatMul(shares, next) y = MatMul(seen, w) }}"""


def decoder(seed):
    return models.parse(DECODER, w=models.weights(WIDTH, WIDTH, seed=seed) / WIDTH)


def steps(*sizes):
    return [
        {"x": models.weights(1, n, WIDTH, seed=past), "cache": models.weights(1, past, WIDTH, seed=n)}
        for n, past in sizes
    ]


@pytest.fixture
def daemon(daemon_with):
    return daemon_with(*NARROW)


def burst(daemon, client, model, source, feeds):
    """Sends the feeds at once, checks the answers, and returns how many of them were batched."""
    queue, before = client.queue(in_order=False, batched=True), status_of(daemon, model)["usage"]
    alone = onnxruntime.InferenceSession(source)
    for feed, event in [(feed, queue.run(model, feed)) for feed in feeds]:
        for y, right in zip(event.result(30).values(), alone.run(None, feed), strict=True):
            assert_allclose(y, right, atol=1e-5, strict=True)
    until(lambda: status_of(daemon, model)["usage"]["requests"] == before["requests"] + len(feeds))
    return status_of(daemon, model)["usage"]["merged"] - before["merged"]


def test_steps_of_any_lengths_share_a_run_of_a_variant_that_is_cached_and_copies_no_weights(daemon):
    source, feeds = decoder(1), steps((1, 5), (2, 40), (1, 0), (3, 17))

    def loads():
        return [event["cached"] for event in daemon.events("loaded a variant for batching")][earlier:]

    earlier = len(daemon.events("loaded a variant for batching"))
    with daemon.connect() as client:
        model = client.load(source, batching=True)
        assert burst(daemon, client, model, source, feeds) == 0, "no request waits for the variant"
        until(loads)
        with_prefill = [feeds[0], *steps((100, 1)), *feeds[1:]]
        assert until(lambda: burst(daemon, client, model, source, with_prefill)) <= 4, "a prefill runs by itself"
        assert status_of(daemon, model)["not_merged"] == ""

        assert burst(daemon, client, model, source, [*feeds[:3], *steps((0, 3))]) < 4, "no rows fail a variant"

    [variant] = Path(daemon.folder).rglob("batch-*-4.onnx")
    assert variant.stat().st_size < WIDTH * WIDTH // 8
    for cached in (True, False):
        (worker := psutil.Process(daemon.worker())).kill()
        until(lambda worker=worker: not alive(worker.pid))
        with daemon.connect() as client:
            model, count = client.load(source, batching=True), len(loads())
            queue = client.queue(in_order=False, batched=True)
            [event.result(30) for event in [queue.run(model, feed) for feed in feeds]]
            assert until(lambda count=count: loads()[count:]) == [cached]
        variant.write_bytes(b"damaged")


def test_openvino_s_cpu_compiles_two_variants_at_most(daemon):
    source, feeds = decoder(2), steps((1, 5), (2, 40), (1, 3), (3, 17)) * 2

    def refusals():
        return [each["size"] for each in daemon.events("no variant for batching") if "a copy" in each["reason"]]

    with daemon.connect("openvino:cpu") as client:
        model = client.load(source, batching=True)
        until(lambda: burst(daemon, client, model, source, feeds[:2]) == 2)
        assert burst(daemon, client, model, source, steps((1, 0), (2, 0))) == 0, "empty inputs run alone"
        until(lambda: burst(daemon, client, model, source, feeds[:4]) and status_of(daemon, model)["variants"] == 2)
        until(lambda: burst(daemon, client, model, source, feeds) and 8 in refusals())
        assert (status_of(daemon, model)["variants"], status_of(daemon, model)["not_merged"]) == (2, "")


def test_a_large_model_s_variant_maps_the_packed_weights_of_its_final_entry(daemon):
    source = models.parse(
        "g (float[1,n,2560] x) => (float[1,n,2560] y) { y = MatMul(x, w) }", w=np.eye(2560, dtype="f")
    )
    feeds = [{"x": models.weights(1, n, 2560)} for n in (1, 2)]

    def mapped():
        """How many of the worker's sessions map them."""
        maps = psutil.Process(daemon.worker()).memory_maps(grouped=False)
        return sum(each.size for each in maps if "packed.bin" in each.path) // (2560 * 2560 * 4)

    def run(model, burst):
        for feed, event in [(feed, queue.run(model, feed)) for feed in burst]:
            assert_allclose(event.result(30)["y"], feed["x"])

    with daemon.connect() as client:
        model, queue = client.load(source, batching=True), client.queue(in_order=False, batched=True)
        plain, sessions = client.load(source), min(host.usable_cores(), 2)
        until(
            lambda: run(plain, feeds * host.usable_cores()) or mapped() == sessions
        )  # Contention opens the model's second one.
        run(model, feeds)
        until(lambda: status_of(daemon, model)["variants"])
        assert mapped() == sessions + 1


def test_a_variant_that_differs_from_running_alone_is_dropped_and_the_caller_is_told_once(daemon):
    # In 4 bits, one row takes another kernel than several do. The sine blows up any difference in their rounding.
    model = onnx.load_model_from_string(
        models.parse(
            """g (float[1,n,1024] x) => (float[1,n,1024] y) {
                h = com.microsoft.MatMulNBits <K = 1024, N = 1024, bits = 4, block_size = 32> (x, w, scales)
                large = Mul(h, k) y = Sin(large) }""",
            w=np.random.default_rng(0).integers(0, 256, (1024, 32, 16), np.uint8),
            scales=models.weights(1024 * 32),
            k=np.float32(1e5),
        )
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    source, feeds = model.SerializeToString(), [{"x": models.weights(1, 1, 1024, seed=n)} for n in range(2)]
    alone = onnxruntime.InferenceSession(source)
    both = alone.run(["y"], {"x": np.concatenate([feed["x"] for feed in feeds], axis=1)})[0]
    differs = not np.allclose(both[:, :1], alone.run(["y"], feeds[0])[0], atol=1e-4)
    with daemon.connect() as client, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        loaded = client.load(source, batching=True)
        until(lambda: "fixed first dimension" in status_of(daemon, loaded)["not_merged"])
        assert until(lambda: burst(daemon, client, loaded, source, feeds) or len(told)) == (1 if differs else 2)
        burst(daemon, client, loaded, source, feeds)
        assert bool(status_of(daemon, loaded)["variants"]) != differs
    assert ["'y' of a batch differed from running alone" in str(each.message) for each in told] == [True] * differs


@pytest.mark.parametrize(
    ("nodes", "options", "why"),
    [
        ("y = RandomUniformLike(x)", {}, "it has random operators"),
        ("y = Softmax <axis = 0> (x)", {}, r"cannot be stacked \(Softmax.*too small"),
        ("y = Neg(x)", {"sync_each_submission": True}, "sync-each"),
    ],
)
def test_a_caller_who_gets_no_batching_is_told_why_once(daemon, transport, nodes, options, why):
    source = models.parse(f"g (float[b,2] x) => (float[b,2] y) {{ {nodes} }}")
    with daemon.connect(None, transport, **options) as client, pytest.warns(RuntimeWarning, match=why) as told:
        for model in (client.load(source, batching=True), client.load(source)):
            for _ in range(2):
                client.queue().run(model, {"x": [[1, 2]]}).wait(30)
    assert len(told) == 1
    assert not told[0].filename.startswith(cotile.__path__[0])


def test_a_batch_is_stopped_when_its_last_caller_has_gone_and_not_before(daemon):
    nodes = " ".join(f"v{n + 1} = MatMul(v{n}, w)" for n in range(400))
    text = f"g (float[b,n,512] v0) => (float[b,n,512] v400) {{ {nodes} }}"
    with daemon.connect() as client:
        model = client.load(models.parse(text, w=np.eye(512, dtype="f")), batching=True)
        until(lambda: status_of(daemon, model)["not_merged"] == "")

        def start(rows):
            queue, worker = client.queue(in_order=False, batched=True), psutil.Process(daemon.worker())
            events = [queue.run(model, {"v0": np.full((1, rows, 512), n, "f")}) for n in range(2)]
            before = worker.cpu_times().user
            queue.flush()
            until(lambda: worker.cpu_times().user > before + 0.05)
            return events

        gone, kept = start(24)
        gone.cancel()
        assert kept.result(30)["v400"].min() == 1
        until(lambda: status_of(daemon, model)["usage"]["merged"])

        for event in (events := start(8192)):  # Over 3 TFLOP.
            assert event.cancel()
        for event in events:
            with pytest.raises(cotile.Cancelled):
                event.wait(10)


def test_a_cancelled_request_that_loops_for_ever_lets_the_rest_of_its_batch_go(daemon):
    text = f"""g (int64 steps, float[1,n,{WIDTH}] x) => (float[1,n,{WIDTH}] y) {{
        h = MatMul(x, w)
        y = Loop(steps, yes, h) <body = step (int64 i, bool go, float[1,n,{WIDTH}] a)
            => (bool on, float[1,n,{WIDTH}] b) {{ on = Identity(go) b = Neg(a) }}> }}"""
    source, x = models.parse(text, w=np.eye(WIDTH, dtype="f"), yes=np.array(True)), models.weights(1, 1, WIDTH)
    short, endless = ({"steps": np.array(steps), "x": x} for steps in (2, models.FOREVER))
    with daemon.connect() as client:
        model = client.load(source, batching=True)
        until(lambda: burst(daemon, client, model, source, [short, short]))

        def batched_with_the_endless():
            queue = client.queue(in_order=False, batched=True)
            innocent, culprit = queue.run(model, short), queue.run(model, endless)
            try:
                innocent.wait(0.5)
            except cotile.Timeout:
                return innocent
            finally:
                culprit.cancel()

        assert_allclose(until(batched_with_the_endless).result(30)["y"], x)
