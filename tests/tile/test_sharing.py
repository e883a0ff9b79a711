"""Priorities, expiry, the queue cap, and merging requests."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cotile
from cotiled import host
from tests import models
from tests.daemon import until
from tests.tile.rigs import ADD, NARROW, ModelRig, on, value


@contextmanager
def tile_taken(daemon):
    """Nothing runs within the block, so all that is submitted there is waiting at its end."""
    with daemon.connect(sync_each_submission=True) as holder, ModelRig(holder).hold(holder.queue()):
        holder.alloc(1)
        yield


def status_of(daemon, model):
    return next(m for m in daemon.status()["models"] if (m["digest"], m["device"]) == (model.digest, model.device))


def together(daemon, source, feeds, **options):
    """Each feed comes from a client of its own. Returns the results or errors, and the model's status."""
    with ExitStack() as stack:
        clients = [stack.enter_context(daemon.connect(None, ("direct", "grpc")[n == 1])) for n in range(len(feeds))]
        loaded = [client.load(source, **{"batching": True} | options) for client in clients]
        before, events, outcomes = status_of(daemon, loaded[0])["usage"], [], []
        with tile_taken(daemon):
            for client, model, feed in zip(clients, loaded, feeds, strict=True):
                events.append(client.queue().run(model, feed))
                client.alloc(1)  # A round trip: the worker has the run.
        for event in events:
            try:
                outcomes.append(event.result(30))
            except cotile.Error as error:
                outcomes.append(error)
        until(lambda: status_of(daemon, loaded[0])["usage"]["requests"] == before["requests"] + len(feeds))
        status = status_of(daemon, loaded[0])
        return outcomes, status["usage"]["merged"] - before["merged"], status["not_merged"]


def test_high_priority_goes_first_and_low_does_not_starve(daemon_with):
    # Each run takes a ticket from a counter. Under sync-each the tickets are the order on the tile.
    text = "g (float[1] count, float[300,300] x) => (float[1] next, float[1] ticket, float[1,1] load) {"
    text += "next = Add(count, one) ticket = Neg(count) square = MatMul(x, x) load = ReduceSum(square) }"
    daemon = daemon_with("--sync-each-submission")
    with daemon.connect() as client:
        model = client.load(models.parse(text, one=np.ones(1, np.float32)))
        inputs = {"count": client.alloc(1), "x": client.alloc((300, 300))}
        queues = {priority: client.queue(priority=priority) for priority in ("low", "high")}
        model.run(inputs)
        with tile_taken(daemon):
            events = {
                priority: [queue.run(model, inputs, {"next": inputs["count"]}) for _ in range(100)]
                for priority, queue in queues.items()
            }
            client.alloc(1)
        low, high = ([-event.result(30)["ticket"][0] for event in events[priority]] for priority in queues)
    assert 1 <= sum(ticket < high[-1] for ticket in low) < 50


def test_a_session_takes_a_priority(daemon_with):
    address = daemon_with().address
    assert cotile.InferenceSession(ADD, address=address, priority="high").run(None, {"x": [1]})[0] == 2
    with pytest.raises(cotile.InvalidArgument, match="priority"):
        cotile.InferenceSession(ADD, address=address, priority="urgent")


def test_expired_and_cancelled_requests_never_reach_the_device(daemon_with, transport):
    with daemon_with(*NARROW).connect(None, transport) as client:
        rig, queue = ModelRig(client), client.queue(in_order=False)
        x, y, add = rig.buffer(1), rig.buffer(), rig.add
        with tile_taken(daemon_with(*NARROW)):
            expired, cancelled = queue.run(add, {"x": x}, {"y": y}, timeout=0.01), rig.step(queue, x, y)
            with pytest.raises(cotile.Timeout, match="passed its time-out"):
                expired.wait(30)
            with pytest.raises(cotile.Timeout):
                add.run({"x": [1]}, timeout=0.01)
            assert cancelled.cancel()
        rig.step(queue, x, x).wait(30)
        assert value(y) == 0


def test_at_its_cap_a_client_is_held_back_and_one_that_ignores_the_cap_is_told(daemon_with, transport):
    daemon = daemon_with(*NARROW)
    with daemon.connect(None, transport) as client, ThreadPoolExecutor() as threads:
        model, queue, events = client.load(ADD), client.queue(), []
        with tile_taken(daemon):
            flood = threads.submit(lambda: [events.append(queue.run(model, {"x": [n]})) for n in range(100)])
            until(lambda: status_of(daemon, model)["usage"]["queued"] == 32)
            assert len(events) == 32
        flood.result(30)
        assert [event.result(30)["y"][0] for event in events] == list(range(1, 101))

        queue._worker.calls.credits = 1000
        with tile_taken(daemon), pytest.raises(cotile.LimitExceeded, match="max_client_queued"):
            [queue.run(model, {"x": [n]}) for n in range(33)][-1].wait(30)


def test_finished_work_behind_a_slow_submission_is_not_kept(daemon_with):
    with daemon_with().connect() as client:
        rig, queue = ModelRig(client), client.queue(in_order=False, batched=True)
        with rig.hold(queue):
            for _ in range(300):
                queue.run(rig.add, {"x": [1]}).cancel()
            assert len(queue._work) < 100


def test_requests_that_are_already_waiting_merge_with_no_wait_configured(daemon_with):
    with daemon_with().connect() as client:
        model, queue = client.load(models.matmul(seed=3), batching=True), client.queue(in_order=False, batched=True)
        inputs = [models.weights(1, 16, seed=n) for n in range(64)]
        for x, event in [(x, queue.run(model, {"x": x})) for x in inputs]:
            assert_allclose(event.result(30)["y"], models.matmul_of(x, 3), atol=1e-5)
        until(lambda: status_of(daemon_with(), model)["usage"]["merged"] or host.usable_cores() >= 64)


@pytest.mark.parametrize(
    ("options", "merged"), [({}, 3), ({"batching": False}, 0), ({"bounds": {"batch": (1, 11)}}, 0)], ids=str
)
def test_batches_of_10_2_and_10_get_their_own_rows_and_merge_if_asked_and_within_bounds(daemon_with, options, merged):
    inputs, seed = [models.weights(rows, 16, seed=n) for n, rows in enumerate((10, 2, 10))], 4 + len(str(options))
    results, *status = together(daemon_with(*NARROW), models.matmul(seed=seed), [{"x": x} for x in inputs], **options)
    for x, result in zip(inputs, results, strict=True):
        assert_allclose(result["y"], models.matmul_of(x, seed), atol=1e-5, strict=True)
    assert status == [merged, ""]


@pytest.mark.parametrize(
    ("graph", "why"),
    [
        ("(float[4,batch] y) { y = Transpose(x) }", "first axis"),
        ("(float[batch,4] y) { y = Softmax <axis = 0> (x) }", "Softmax"),
        ("(uint8[batch,4] y) { y, scale, zero = DynamicQuantizeLinear(x) }", "DynamicQuantizeLinear"),
    ],
)
def test_a_model_whose_rows_are_not_independent_is_never_merged_and_status_says_why(daemon_with, graph, why):
    source = models.parse(f"g (float[batch,4] x) => {graph}")
    feeds = [{"x": models.weights(2, 4, seed=n) * outlier} for n, outlier in enumerate((1, 1000))]
    results, merged, reason = together(daemon_with(*NARROW), source, feeds)
    for feed, result in zip(feeds, results, strict=True):
        assert_allclose(result["y"], onnxruntime.InferenceSession(source).run(None, feed)[0], 1e-6, strict=True)
    assert (merged, why in reason) == (0, True)


def test_the_first_merges_are_checked_against_running_alone(daemon_with):
    # Its rows are independent. But a short tensor takes scalar code and a long one vector code, which round
    # differently on x86-64 at least, and the model blows that difference up.
    text = "g (float[batch,3] x) => (float[batch,3] y) { a = Log(x) b = Sin(a) c = Mul(b, k) y = Sin(c) }"
    source = models.parse(text, k=np.float32(1e7))
    daemon, feeds = daemon_with(*NARROW), [{"x": np.abs(models.weights(1, 3, seed=n))} for n in range(8)]
    results, merged, reason = together(daemon, source, feeds)
    with daemon.connect() as client:
        for feed, result in zip(feeds, results, strict=True):
            assert_allclose(result["y"], client.load(source).run(feed)["y"], atol=1e-3)
    assert merged == 8 or "differed from running alone" in reason


def test_only_the_bad_request_of_a_merged_batch_fails(daemon_with):
    daemon = daemon_with(*NARROW)
    assert together(daemon, models.LOOKUP, [{"index": [1, 2]}, {"index": [3]}])[1] == 2
    first, bad, last = together(daemon, models.LOOKUP, [{"index": [1, 2]}, {"index": [99]}, {"index": [7]}])[0]
    assert_array_equal([*first["y"], *last["y"]], [10, 20, 70])
    assert "out of data bounds" in str(bad)


@pytest.fixture(scope="module")
def sentences():
    """MiniLM's file, and feeds of mixed length with the embeddings that each gives alone."""
    path, feeds = models.minilm(), [models.tokens(1, n, seed=n) for n in (3, 16, 9, 5, 12, 30, 17, 21)]
    session = onnxruntime.InferenceSession(path)
    return path, feeds, [session.run(None, feed)[0] for feed in feeds]


@pytest.mark.parametrize("device", [on("ort:cpu"), on("openvino:cpu")])
@pytest.mark.slow
def test_minilm_merged_and_padded_gives_each_caller_its_own_embedding(daemon_with, sentences, device):
    daemon, (path, feeds, expected) = daemon_with(*NARROW), sentences
    with daemon.connect(device) as one, daemon.connect(device) as other:
        loaded = [client.load(path, batching=True, buckets={"sequence_length": [16, 32]}) for client in (one, other)]
        queues = [client.queue(in_order=False, batched=True) for client in (one, other)]
        events = [queues[n % 2].run(loaded[n % 2], feed) for n, feed in enumerate(feeds)]
        for queue in queues:
            queue.flush()
        for event, alone in zip(events, expected, strict=True):
            assert_allclose(event.result(60)["last_hidden_state"], alone, atol=1e-4, rtol=0, strict=True)
        until(lambda: status_of(daemon, loaded[0])["usage"]["requests"] == 8)
        status = status_of(daemon, loaded[0])
        assert (status["usage"]["merged"] >= 7, status["not_merged"]) == (True, "")
