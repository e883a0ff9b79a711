"""Workers that die, stop and hang."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cotile
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, alive, until
from tests.load import Load, configured, queued, reload
from tests.raw import Raw

X = np.arange(4, dtype=np.float32)


@pytest.fixture(scope="module")
def frail():
    with Daemon() as own:
        yield own
        assert not internal_errors(own)


def replaced(daemon, pid):
    return until(lambda: not alive(pid) and daemon.worker() != pid and daemon.worker())


def in_pool(call, *arguments):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(call, *arguments)
    finally:
        pool.shutdown(wait=False)


@pytest.mark.parametrize(
    ("how", "logged"),
    [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSEGV, "killed by SIGSEGV"), (signal.SIGSTOP, "stopped")],
    ids=["killed", "crashed", "stopped"],
)
def test_plain_inference_on_both_transports_sees_only_a_delay_when_the_worker_is(frail, how, logged):
    with Load(frail, lambda client: client.load(models.add(3))) as load:
        load.advance()
        before, pid = frail.status(), frail.worker()
        os.kill(pid, how)
        assert frail.status()["pid"] == frail.process.pid
        replaced(frail, pid)
        load.advance()
    after = frail.status()
    assert load.amounts == {3}
    assert after["devices"][0]["restarts"] == before["devices"][0]["restarts"] + 1
    assert after["totals"]["compiles"] == before["totals"]["compiles"]
    lost = frail.events("a worker was lost")[-1]
    assert logged in lost["how"] and "request" not in lost
    assert not frail.events("a model cost a worker")


def test_what_lived_on_the_device_ends_in_device_lost(frail, transport):
    with frail.connect(transport=transport) as client:
        adding, counting = client.load(models.add(3)), client.load(models.COUNT)
        buffer, queue = client.alloc(4), client.queue()
        buffer.write(X)
        running = queue.run(counting, models.count(models.FOREVER))
        waiting = queue.run(adding, {"x": buffer})
        until(lambda: queued(frail) == 2)
        os.kill(frail.worker(), signal.SIGKILL)
        for _ in ("before the new worker", "after it"):
            for use in (
                running.wait,
                waiting.result,
                buffer.read,
                lambda: buffer.write(X),
                lambda: queue.run(adding, {"x": X}).wait(),
                lambda: adding.run({"x": buffer}),
            ):
                with pytest.raises(cotile.DeviceLost):
                    use()
            fresh = client.alloc(4)  # It may get the old buffer's number.
            assert not fresh.read().any()
        buffer.free()
        np.testing.assert_array_equal(client.queue().run(adding, {"x": fresh}).result()["y"], [3] * 4)


def test_a_held_model_comes_back_before_anyone_asks_for_it(frail):
    with frail.connect() as client:
        model = client.load(models.add(3))
        os.kill(pid := frail.worker(), signal.SIGKILL)
        replaced(frail, pid)
        until(lambda: [copy["digest"] for copy in frail.status()["models"]] == [model.digest])


def test_a_crash_fails_a_request_only_when_it_ran_alone(start, transport):
    daemon = start()
    with (
        daemon.connect(transport=transport) as client,
        Load(daemon, lambda client: client.load(models.add(3))) as innocent,
    ):
        counting = client.load(models.COUNT)
        culprit = in_pool(counting.run, models.count(models.FOREVER))

        def signal_under_the_culprit(how):
            until(lambda: queued(daemon, counting) == 1 and daemon.status()["devices"][0]["usage"]["queued"])
            innocent.stall() if daemon.events("a worker was lost") else innocent.advance()
            assert not culprit.done()
            os.kill(pid := daemon.worker(), how)
            replaced(daemon, pid)

        signal_under_the_culprit(signal.SIGSEGV)  # Beside other work.
        assert not daemon.events("a model cost a worker")
        signal_under_the_culprit(signal.SIGSEGV)
        with pytest.raises(cotile.DeviceLost, match="SIGSEGV while it ran this request alone"):
            culprit.result(30)
        innocent.advance()
        assert counting.run(models.count(5))["y"] == 5
    [strike] = daemon.events("a model cost a worker")
    assert strike["client"] and not strike["set_aside"]


@pytest.mark.slow
def test_a_request_whose_worker_is_killed_again_and_again_fails_in_the_end(start):
    """As when it exhausts memory."""
    daemon = start()
    with daemon.connect() as client:
        greedy = in_pool(client.load(models.COUNT).run, models.count(models.FOREVER))
        for _ in range(6):
            until(lambda: queued(daemon))
            assert not greedy.done()
            os.kill(pid := daemon.worker(), signal.SIGKILL)
            replaced(daemon, pid)
        with pytest.raises(cotile.DeviceLost, match="SIGKILL while it ran this request alone"):
            greedy.result(30)


@pytest.mark.slow
@pytest.mark.parametrize("hanging", ["a retry", "queued work"])
def test_a_first_retry_does_not_wait_for_work_that_hangs_and_is_not_blamed_for_it(start, hanging):
    daemon = start("--submission-timeout", 3, "--max-exclusive", 0.3)
    with daemon.connect() as culprit, Raw(daemon) as raw:
        counting, forever = culprit.load(models.COUNT, "count"), models.count(models.FOREVER)
        if hanging == "a retry":
            endless = in_pool(counting.run, forever)
            until(lambda: queued(daemon))
            os.kill(pid := daemon.worker(), signal.SIGKILL)
            replaced(daemon, pid)
        else:
            endless = culprit.queue().run(counting, forever)
        until(lambda: queued(daemon))
        worker, model = raw.open("worker"), raw.ask(raw.front, load={"name": "count"}).loaded.handle

        def retry(steps):
            """As that of a client which was slow to reconnect."""
            inputs = [
                {"name": "steps", "tensor": {"dtype": 7, "raw": steps.to_bytes(8, "little")}},
                {"name": "x", "tensor": {"dtype": 1, "shape": [1], "raw": bytes(4)}},
            ]
            return {"model": model, "inputs": inputs, "submission": {"retries": 1, "ticket": 1}}

        assert raw.ask(worker, run=retry(5)).outputs.values[0].tensor.raw == np.float32(5).tobytes()
        raw.send(worker, run=retry(models.FOREVER))
        with pytest.raises(cotile.DeviceLost, match="ran this request alone" if hanging == "a retry" else None):
            endless.result(30)
        until(lambda: "submission_timeout" in "".join(each["how"] for each in daemon.events("a worker was lost")))
        assert counting.run(models.count(1))["y"] == 1
    assert len(daemon.events("a model cost a worker")) == (hanging == "a retry")


@pytest.mark.slow
def test_a_model_that_keeps_hanging_is_set_aside_and_others_carry_on(start):
    daemon = start("--submission-timeout", "0.7")
    with (
        daemon.connect(transport="direct") as direct,
        daemon.connect(transport="grpc") as remote,
        Load(daemon, lambda client: client.load(models.add(3))) as innocent,
    ):
        one, other = direct.load(models.COUNT, "count"), remote.load(models.COUNT)
        for run in [in_pool(model.run, models.count(models.FOREVER)) for model in (one, other, one)]:
            with pytest.raises(cotile.DeviceLost, match=r"submission_timeout \(0.7 s\) while it ran this request"):
                run.result(120)
        for use in (lambda: one.run(models.count(1)), lambda: remote.load(models.COUNT)):
            with pytest.raises(cotile.InvalidModel, match=r"set aside.*`cotile reload`"):
                use()
        innocent.advance()
        [warning] = daemon.status()["warning_details"]
        assert warning["kind"] == "quarantine" and "named 'count' is set aside" in warning["problem"]
        reload(daemon)
        assert not daemon.status()["warnings"]
        assert other.run(models.count(2))["y"] == 2
    assert [strike["set_aside"] for strike in daemon.events("a model cost a worker")] == [False, False, True]


def test_a_worker_that_crashes_as_it_starts_ends_in_an_error_and_not_in_a_wait(start, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    daemon = start(env={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(cotile.Unsupported, match="SIGABRT while it started, 3 times in a row"):
        daemon.connect("cpu")
    (tmp_path / "onnxruntime.py").unlink()
    with daemon.connect("cpu") as client:
        assert not client.alloc(4).read().any()


#: Makes the worker's library misbehave: loads wait while a file exists, and SIGUSR1 takes the GIL for good.
STICKY_LIBRARY = """
import ctypes, os, signal, sys, time, weakref
if "cotiled.tile" in sys.orig_argv:
    import onnxruntime
    gate, create = os.path.dirname(__file__) + "/gate", onnxruntime.InferenceSession.__init__
    def slowly(session, *arguments, **options):
        if arguments and isinstance(arguments[0], bytes):  # The driver's own, made as the worker starts.
            return create(session, *arguments, **options)
        if os.path.exists(gate):
            weakref.finalize(session, lambda: open(gate + ".dropped", "w").close())
            open(gate + ".reached", "w").close()
        while os.path.exists(gate):
            time.sleep(0.01)
        create(session, *arguments, **options)
    onnxruntime.InferenceSession.__init__ = slowly
    signal.signal(signal.SIGUSR1, lambda *_: ctypes.PyDLL(None).sleep(1000))
"""


@pytest.fixture(scope="module")
def sticky(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sticky")
    (folder / "sitecustomize.py").write_text(STICKY_LIBRARY)
    (folder / "cotile.toml").write_text("")
    with Daemon("--model-idle", 0, "--config", folder / "cotile.toml", env={"PYTHONPATH": str(folder)}) as own:
        yield own, folder
        assert not internal_errors(own)


def test_a_worker_that_falls_silent_is_replaced(sticky):
    daemon, folder = sticky
    with Load(daemon, lambda client: client.load(models.add(3))) as load:
        load.advance()
        with configured(daemon, folder / "cotile.toml", "worker_timeout = 1.5"):
            os.kill(pid := daemon.worker(), signal.SIGUSR1)
            until(lambda: not alive(pid))
        load.advance()
    assert "worker_timeout (1.5 s)" in daemon.events("a worker was lost")[0]["how"]


def test_a_load_whose_client_left_leaves_nothing_in_the_worker(sticky):
    daemon, folder = sticky
    with daemon.connect("cpu") as client:
        until(lambda: not daemon.status()["models"])
        (folder / "gate").touch()
        loading = in_pool(client.load, models.matmul(256))
        until((folder / "gate.reached").exists)
    assert loading.exception(30)
    until(lambda: not daemon.status()["clients"])
    (folder / "gate").unlink()
    until((folder / "gate.dropped").exists)


def test_a_model_whose_load_keeps_hanging_is_set_aside(sticky):
    daemon, folder = sticky
    with daemon.connect() as client:
        client.load(models.add(4)).close()
        until(lambda: not daemon.status()["models"])
        (folder / "gate").touch()
        with (
            configured(daemon, folder / "cotile.toml", "compile_timeout = 0.1"),
            pytest.raises(cotile.InvalidModel, match="set aside"),
        ):
            client.load(models.add(4))
        (folder / "gate").unlink()
        assert client.load(models.add(4)).run({"x": X})["y"][0] == 4
    assert "compile_timeout" in daemon.events("a worker was lost")[-1]["how"]


def test_a_load_that_has_not_begun_does_not_put_off_the_watchdog(sticky):
    daemon, folder = sticky
    with daemon.connect("cpu") as client:
        client.load(models.add(5)).close()
        until(lambda: not daemon.status()["models"])
        with configured(daemon, folder / "cotile.toml", "worker_timeout = 1.5"):
            os.kill(pid := daemon.worker(), signal.SIGUSR1)
            until(lambda: "nanosleep" in Path(f"/proc/{pid}/wchan").read_text() or not alive(pid))
            assert client.load(models.add(5), timeout=30).run({"x": X})["y"][0] == 5
    assert "worker_timeout" in daemon.events("a worker was lost")[-1]["how"]


def test_after_a_loss_the_model_that_is_asked_for_comes_back_first(frail):
    with frail.connect() as client:
        held = [client.load(models.add(100 + amount)) for amount in range(8)]
        ids = [next(each["id"] for each in client.status()["models"] if each["digest"] == m.digest) for m in held]
        before = len(frail.events("loaded"))
        os.kill(frail.worker(), signal.SIGKILL)
        assert held[-1].run({"x": X})["y"][0] == 107

        def order():
            return [event["id"] for event in frail.events("loaded")[before:] if event["id"] in ids]

        until(lambda: len(order()) == len(ids))
        assert order().index(ids[-1]) < 4
