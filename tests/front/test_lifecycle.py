"""A daemon's start, its stop, its death, and an installation that changes under it."""

import fcntl
import json
import os
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import deepcopy
from pathlib import Path

import numpy as np
import psutil
import pytest

import cotile
from tests import models
from tests.daemon import Daemon, alive, until
from tests.load import Load, queued
from tests.raw import Raw, receive

X = models.weights(2, 16, seed=9)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_a_second_daemon_is_refused_and_the_first_keeps_its_sockets(daemon, transport):
    if transport == "grpc":  # Even where a cleaner of old files has been.
        os.rename(f"{daemon.socket}.lock", f"{daemon.socket}.cleaned")
    second = subprocess.run(daemon.command, capture_output=True, text=True, timeout=60)
    if transport == "grpc":
        os.rename(f"{daemon.socket}.cleaned", f"{daemon.socket}.lock")
    else:
        assert f"(pid {daemon.process.pid})" in second.stderr
    assert second.returncode == 1 and "already running" in second.stderr
    with daemon.connect(transport=transport) as client:
        assert client.status()["pid"] == daemon.process.pid


def test_a_file_that_is_no_socket_is_left_alone():
    own = Daemon()
    try:
        own.socket.write_text("precious")
        ended = subprocess.run(own.command, capture_output=True, text=True, timeout=60)
        assert ended.returncode == 78 and "is not a socket" in ended.stderr
        assert own.socket.read_text() == "precious"
    finally:
        own.close()


def test_the_sockets_and_the_cache_are_private_by_default(daemon):
    with daemon.connect() as client:
        client.load(models.add(3))
    assert mode(daemon.socket) == mode(f"{daemon.socket}.direct") == 0o600
    assert mode(daemon.cache) == 0o700
    assert {mode(folder) for folder in daemon.cache.iterdir()} == {0o700}


def test_after_sigkill_no_child_is_left_and_clients_resume_with_the_same_weights(start, tmp_path):
    daemon = start()
    path = models.save_external(models.matmul(seed=1), tmp_path / "model.onnx")
    with Load(daemon, lambda client: client.load(models.add(3))) as load:
        pinned = [client.load(path) for client in load.clients]
        buffer = load.clients[0].alloc(4)
        (tmp_path / "weights.bin").unlink()
        models.save_external(models.matmul(seed=2), path)
        load.advance()
        children = [child.pid for child in psutil.Process(daemon.process.pid).children(recursive=True)]
        os.kill(daemon.worker(), signal.SIGSTOP)  # So it cannot leave by noticing the end of its socket.
        daemon.stop(signal.SIGKILL)
        until(lambda: not any(map(alive, children)))
        assert daemon.socket.exists()
        daemon.start()
        load.advance()
        for model in pinned:
            np.testing.assert_allclose(model.run({"x": X})["y"], models.matmul_of(X, 1), atol=1e-5)
        with pytest.raises(cotile.DeviceLost):
            buffer.read()
    assert daemon.status()["totals"]["compiles"] == daemon.status()["totals"]["uploaded_bytes"] == 0


def test_what_a_child_started_does_not_outlive_the_front_either(start, tmp_path):
    helper = "import subprocess; print('waiting', flush=True); subprocess.run(['sleep', '100'])"
    (tmp_path / "onnxruntime.py").write_text(helper)  # A library that waits for a program of its own.
    daemon = start(env={"PYTHONPATH": str(tmp_path)})
    front = psutil.Process(daemon.process.pid)
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(daemon.connect, "cpu", reconnect=0)
        [program] = until(lambda: [child for child in front.children(recursive=True) if child.name() == "sleep"])
        until(lambda: "waiting" in str(daemon.events("a library printed")))
        daemon.stop(signal.SIGKILL)
        until(lambda: not alive(program.pid))
        assert isinstance(opening.exception(), cotile.Unavailable)


def test_sigterm_finishes_the_work_in_flight_and_takes_no_more(start):
    daemon = start()
    clients = [daemon.connect(transport=transport, reconnect=0.2) for transport in ("direct", "grpc")]
    held = [client.load(models.COUNT) for client in clients]
    gate = clients[0].queue().run(held[0], models.count(models.FOREVER))
    gathered = [client.queue(batched=True) for client in clients]
    events = [queue.run(model, models.count(7)) for queue, model in zip(gathered, held, strict=True)]
    until(lambda: queued(daemon) == 3)
    worker = daemon.worker()
    daemon.process.send_signal(signal.SIGTERM)
    until(lambda: all(event.done() for event in events))
    assert [event.result()["y"] for event in events] == [7, 7]
    for model in held:
        with pytest.raises(cotile.Unavailable, match="stopping"):
            model.run(models.count(1))
    assert daemon.process.poll() is None and gate.cancel()
    with pytest.raises(cotile.Cancelled):
        gate.wait()
    assert daemon.process.wait(30) == 0
    assert not alive(worker) and not daemon.socket.exists()
    for model in held:
        with pytest.raises(cotile.Unavailable, match=r"within 0.2 s \(COTILE_RECONNECT\)"):
            model.run(models.count(1))
    assert not daemon.events("work in flight is abandoned")


@pytest.mark.parametrize("patience", ["0.3", "1h"], ids=["at stop_timeout", "at a second Ctrl-C"])
def test_a_stop_abandons_endless_work(start, patience):
    daemon = start("--stop-timeout", patience)
    with daemon.connect() as client:
        endless = client.queue().run(client.load(models.COUNT), models.count(models.FOREVER))
        until(lambda: queued(daemon))
        daemon.process.send_signal(signal.SIGINT)
        if patience == "1h":
            until(lambda: daemon.events("stopping"))
            daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(30) == 0
        with pytest.raises(cotile.DeviceLost):
            endless.wait()
    assert daemon.events("work in flight is abandoned")


def test_an_installation_that_changed_is_reported_with_the_remedy(start, tmp_path):
    daemon = start(env={"PYTHONPATH": str(tmp_path)})
    with daemon.connect() as client:
        assert not client.status()["warnings"]
        (tmp_path / "onnxruntime-99.0.dist-info").mkdir()
        [warning] = client.status()["warnings"]
        assert "installation has changed" in warning and "restart" in warning
        with pytest.raises(cotile.Unsupported, match=r"installation has changed.*restart"):
            client.load(models.add(3))


def test_threads_follow_the_daemons_affinity(daemon, start):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, {min(allowed)})
    try:
        narrow = start()
    finally:
        os.sched_setaffinity(0, allowed)
    with narrow.connect("cpu") as client:
        worker = psutil.Process(narrow.worker())
        before = worker.num_threads()
        held = [client.load(models.add(amount)) for amount in range(4)]
        for model in held:
            model.run({"x": X[0]})
        assert worker.cpu_affinity() == [min(allowed)]
        assert worker.num_threads() < before + len(held)  # A session on one core has no threads of its own.


def test_sockets_that_vanish_come_back_and_another_daemons_are_left_alone(start):
    old = start()
    files = [Path(f"{old.socket}{suffix}") for suffix in ("", ".direct", ".lock")]

    def served_by(daemon):
        for transport in ("direct", "grpc"):
            with old.connect(transport=transport) as client:
                assert client.status()["pid"] == daemon.process.pid

    with old.connect(transport="grpc") as early:
        for path in files:
            path.unlink()
        until(lambda: old.events("the daemon's sockets had gone, and are back"))
        served_by(old)
        assert mode(files[0]) == mode(files[1]) == 0o600
        old.process.send_signal(signal.SIGSTOP)
        for path in files:
            path.unlink()
        (new := Daemon()).socket, new.address = old.socket, old.address
        with new:
            old.process.send_signal(signal.SIGCONT)
            until(lambda: old.events("the daemon's sockets have gone, so it gets no new clients"))
            assert early.status()["pid"] == old.process.pid
            assert old.stop() == 0
            served_by(new)
            assert new.stop() == 0
    assert sorted(path.name for path in old.folder.glob("s*")) == ["s.lock"]


def test_a_log_that_nobody_reads_holds_up_nothing_and_says_what_it_dropped():
    own, (output, pipe) = Daemon("--log-level", "debug"), os.pipe()
    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
    own.process = subprocess.Popen(own.command, stderr=pipe)
    os.close(pipe)
    with closing(own), open(output) as log:
        until(own.socket.exists)
        with Raw(own) as raw, own.connect() as client:
            for _ in range(4500):
                raw.send(raw.front, fetch={})
                assert receive(raw.front)[0].HasField("failure")
            model = client.load(models.LOOKUP, timeout=60)
            for _ in range(50):  # The worker logs each.
                with pytest.raises(cotile.Error, match="out of data bounds"):
                    model.run({"index": np.array([99])}, timeout=60)
        assert next(event["lines"] for event in map(json.loads, log) if "were dropped" in event["event"]) > 300


def test_a_time_out_holds_while_the_client_reconnects(start):
    daemon = start()
    with daemon.connect() as client:
        model = client.load(models.add())
        daemon.process.send_signal(signal.SIGSTOP)
        # A copy connects afresh. Without its time-out it would end in Unavailable, for want of a greeting.
        for call in (
            lambda: deepcopy(model).run({"x": X[0]}, timeout=0.1),
            lambda: deepcopy(client).load(b"m", timeout=0.1),
            lambda: deepcopy(client).open_buffer("field", timeout=0.1),
        ):
            with pytest.raises(cotile.Timeout) as caught:
                call()
            assert not isinstance(caught.value.__cause__, cotile.Unavailable)
