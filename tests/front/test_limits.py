"""Past each limit comes an error that names it, and what was within it goes on working."""

import os
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import cotile
from cotile_proto.v1.service_pb2 import ReloadRequest, Request
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until
from tests.load import configured
from tests.raw import Raw

MiB = 1 << 20
FIXED = "max_message = '1MiB'\nmax_request = '4MiB'\nmax_client_queued = 8\n"


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    config = tmp_path_factory.mktemp("limits") / "cotile.toml"
    config.write_text(FIXED)
    with Daemon("--config", config) as own:
        with own.connect() as client:
            client.load(models.add(3), "add")
            client.load(models.COUNT, "count")
        own.config = config
        yield own
        assert not internal_errors(own)


@pytest.fixture
def connect(limited, transport):
    with ExitStack() as clients:
        yield lambda: clients.enter_context(limited.connect("cpu", transport))
    until(lambda: not limited.status()["clients"] and not limited.status()["memory"]["allocated_bytes"])


@contextmanager
def limit(daemon, name, value):
    """Sets it while the daemon runs, and gives what expects the refusal."""
    with configured(daemon, daemon.config, f"{name} = {value!r}"):
        yield lambda: pytest.raises(cotile.LimitExceeded, match=name)


@pytest.mark.parametrize("name", ["max_connections", "max_user_connections"])
def test_connections(limited, connect, name):
    with limit(limited, name, 3) as refusal:
        first = connect()
        with Raw(limited), Raw(limited), refusal():
            connect()
        assert first.model("add").run({"x": np.zeros(1, np.float32)})["y"] == 3
        until(lambda: len(first.status()["clients"]) == 1)
        connect()


def test_a_few_administrators_can_still_manage_a_daemon_that_is_at_max_connections(limited, connect, transport):
    with limit(limited, "max_connections", 1) as refusal, ExitStack() as stack:
        until(lambda: not limited.status()["clients"])
        filler = stack.enter_context(limited.connect("cpu", "direct"))
        administrator = stack.enter_context(limited.connect("", transport))
        assert administrator._ask(Request(reload=ReloadRequest())).HasField("reloaded")
        with refusal():
            administrator.model("add")
        with refusal(), ExitStack() as crowd:
            for _ in range(8):
                crowd.enter_context(limited.connect("", "direct"))
        filler.close()
        until(lambda: not administrator.status()["clients"])
        assert administrator.model("add").run({"x": np.zeros(1, np.float32)})["y"] == 3


@pytest.mark.parametrize("name", ["max_memory", "max_user_memory", "max_client_memory"])
def test_memory(limited, connect, name):
    with limit(limited, name, "3MiB") as refusal:
        client, other = connect(), connect()
        first = client.alloc(2 * MiB, "uint8")
        with refusal():
            client.alloc(2 * MiB, "uint8")
        with refusal() if name != "max_client_memory" else ExitStack():
            other.alloc(2 * MiB, "uint8").free()
        first.free()
        assert not client.alloc(2 * MiB, "uint8").read().any()


def test_the_tensors_of_a_plain_run_count_as_memory(limited, connect):
    with limit(limited, "max_client_memory", "1MiB") as refusal:
        model = connect().model("add")
        with refusal():
            model.run({"x": np.zeros(MiB // 2, np.float32)})
        assert model.run({"x": np.zeros(1, np.float32)})["y"] == 3


@pytest.mark.parametrize("name", ["max_user_handles", "max_client_handles"])
def test_handles(limited, connect, name):
    with limit(limited, name, 3) as refusal:
        client, other = connect(), connect()
        held = [client.alloc(1), client.queue(), client.model("add")]
        for more in (lambda: client.alloc(1), client.queue, lambda: client.model("add")):
            with refusal():
                more()
        with refusal() if name == "max_user_handles" else ExitStack():
            other.alloc(1)
        held[0].free()
        client.model("add")


@pytest.mark.parametrize(("name", "value"), [("max_user_models", 3), ("max_user_model_size", "30KiB")])
def test_one_users_models(limited, connect, name, value):
    first, second = models.matmul(64, 1), models.matmul(64, 2)
    with limit(limited, name, value) as refusal:
        client, other = connect(), connect()
        held = client.load(first)
        with refusal():
            other.load(second)
        assert other.model("add") and other.load(first).digest == held.digest
        size = sum(map(len, (models.add(3), models.COUNT, first)))  # This user named the first two.
        assert client.status()["users"] == [{"user": f"uid-{os.getuid()}", "models": 3, "model_bytes": size}]
        held.close()
        until(lambda: client.status()["users"][0]["models"] == 2)
        other.load(second)


def test_one_users_queued_work(limited, connect):
    with limit(limited, "max_user_queued", 2) as refusal:
        client, other = connect(), connect()
        queue, model = client.queue(), client.model("count")
        events = [queue.run(model, models.count(steps)) for steps in (models.FOREVER, 4)]
        client.queue()  # Answered after those have been accepted.
        with refusal():
            other.queue().run(other.model("count"), models.count(1)).wait()
        events[0].cancel()
        until(lambda: all(event.done() for event in events))
        assert other.queue().run(other.model("count"), models.count(1)).result()["y"] == 1


def test_a_client_that_ignores_its_credits_meets_max_client_queued(limited):
    with Raw(limited) as raw:
        assert raw.welcome.credits == 8
        worker = raw.open("worker")
        queue = raw.ask(worker, create_queue={"batched": True}).handle.handle
        x = {"name": "x", "tensor": {"dtype": 1, "shape": [1], "raw": bytes(4)}}
        run = {"model": raw.ask(raw.front, load={"name": "add"}).loaded.handle, "inputs": [x]}
        run["submission"] = {"queue": queue}
        for _ in range(8):
            raw.send(worker, run=run)
        with pytest.raises(cotile.LimitExceeded, match="max_client_queued"):
            raw.ask(worker, run=run)


def test_max_pool(limited):
    with limit(limited, "max_pool", "2MiB"), limited.connect() as client:
        for buffer in [client.alloc(size * MiB, "uint8") for size in (1, 1, 1, 3)]:
            buffer.free()
        kept = client.alloc(1, "uint8")  # Figures that show this alone are from after the frees.
        memory = until(lambda: (now := client.status()["memory"])["allocated_bytes"] == 1 and now)
        assert 0 < memory["pooled_bytes"] <= 2 * MiB
        kept.free()


@pytest.mark.parametrize(("rows", "merged"), [(2, True), (3, False)])
def test_max_batch(limited, rows, merged):
    inputs = models.weights(4, rows, 16)
    with configured(limited, limited.config, "max_batch = 4\nbatch_wait = 0.05"), limited.connect() as client:
        model, queue = client.load(models.matmul(seed=rows), batching=True), client.queue(in_order=False, batched=True)
        for x, event in [(x, queue.run(model, {"x": x})) for x in inputs]:
            np.testing.assert_allclose(event.result(30)["y"], models.matmul_of(x, rows), atol=1e-5)

        def usage():
            return next(copy["usage"] for copy in client.status()["models"] if copy["digest"] == model.digest)

        until(lambda: usage()["requests"] == 4)
        assert bool(usage()["merged"]) == merged


def test_max_request(connect):
    model = connect().model("add")
    with pytest.raises(cotile.LimitExceeded, match="max_request"):
        model.run({"x": np.zeros(2 * MiB, np.float32)})
    assert (model.run({"x": np.zeros(MiB // 2, np.float32)})["y"] == 3).all()


def test_max_message(limited, connect):
    client = connect()
    with pytest.raises(cotile.LimitExceeded, match="max_message"):
        client.model("x" * 2 * MiB)
    assert client.model("add")
    with Raw(limited) as raw, pytest.raises(cotile.LimitExceeded, match="max_message"):
        raw.ask(raw.front, load={"name": "x" * 2 * MiB})


@pytest.mark.parametrize("name", ["max_upload", "max_store"])
def test_uploads(limited, connect, name):
    with limit(limited, name, "100KiB") as refusal:
        client = connect()
        with refusal():
            client.load(models.matmul(256))
        client.load(models.add(3))


@pytest.mark.parametrize(("name", "value"), [("compile_timeout", "1us"), ("compile_memory", "1MiB")])
def test_compiles(limited, name, value):
    folded = "a = ConstantOfShape(size) b = MatMul(a, a) c = MatMul(b, b) d = MatMul(c, c) e = ReduceSum(d)"
    slow = models.parse(f"g (float[1,1] x) => (float[1,1] y) {{ {folded} y = Add(x, e) }}", size=[4000, 4000])
    with limit(limited, name, value) as refusal, limited.connect() as client, refusal():
        client.load(slow)
