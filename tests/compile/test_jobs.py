"""Compile jobs: progress, cancellation, deaths and limits."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cotile
from tests import models
from tests.compile.support import ENDLESS, Terminal, check, entries, half_made, jobs, serving, slow, total, tree
from tests.daemon import alive, until

STAGE = "compiling for ort:cpu"


@pytest.fixture(scope="module")
def own():
    with serving("--compile-jobs", 1) as daemon:
        yield daemon


def at_rest(daemon):
    until(lambda: not total(daemon, "compiling") and not half_made(daemon.cache))


def busy_job(daemon):
    """The job that has the heavy part of ENDLESS under way."""
    return until(lambda: [job for job in jobs(daemon) if job.memory_info().rss > 150 << 20])[0]


@contextmanager
def command(daemon, *arguments):
    """`cotile compile`, once its job is compiling."""
    line = [sys.executable, "-m", "cotile", "compile", *map(str, arguments), "--address", daemon.address]
    with subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            assert any(STAGE in said for said in process.stderr)
            yield process
        finally:
            process.kill()


def test_progress_comes_in_order_on_the_callers_thread_and_a_repeat_comes_from_the_cache(own, transport, tmp_path):
    model, heard = models.matmul(seed=len(transport)), []
    with own.connect("", transport) as client:
        first = client.compile(model, tmp_path, progress=lambda stage: heard.append((stage, threading.get_ident())))
        assert not first.cached and client.compile(model, tmp_path).cached
    stages, threads = zip(*heard, strict=True)
    assert stages.index("reading the model") < stages.index(STAGE) < stages.index("storing")
    assert set(threads) == {threading.get_ident()}


def test_an_exception_from_the_progress_callback_cancels_the_job(own, transport, tmp_path):
    running = []

    def give_up(stage):
        if stage == STAGE:
            running.append(busy_job(own))
            raise KeyboardInterrupt

    with own.connect("", transport) as client:
        with pytest.raises(KeyboardInterrupt):
            client.compile(ENDLESS, tmp_path / "out", progress=give_up)
        at_rest(own)
        assert not alive(running[0].pid) and not tree(tmp_path)
        assert client.status()


@pytest.mark.parametrize("progress", [None, print])
def test_a_time_out_cancels_the_job(own, tmp_path, progress):
    with own.connect("") as client:
        with pytest.raises(cotile.Timeout):
            client.compile(ENDLESS, tmp_path, timeout=0.5, progress=progress)
        at_rest(own)


def test_a_terminal_shows_the_stage_and_ctrl_c_cancels(own, tmp_path):
    (tmp_path / "m.onnx").write_bytes(ENDLESS)
    with Terminal(own, "-m", "cotile", "compile", tmp_path / "m.onnx", "-o", tmp_path / "out") as terminal:
        assert f"m.onnx: {STAGE}" in terminal.read(STAGE)
        terminal.process.send_signal(signal.SIGINT)
        shown = terminal.read()
        assert terminal.process.wait() == 130 and "Traceback" not in shown
        assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l"), "the cursor stays hidden"
    at_rest(own)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("victim", "products"), [("job", 13), ("client", 14), ("daemon", 15)])
@pytest.mark.slow
def test_after_a_kill_half_way_nothing_is_left_and_the_same_command_works(own, tmp_path, victim, products):
    (tmp_path / "m.onnx").write_bytes(slow(products))
    arguments, before = (tmp_path / "m.onnx", "-o", tmp_path / "out"), entries(own.cache)
    with command(own, *arguments) as process:
        working = jobs(own)
        for job in working if victim != "job" else ():
            job.suspend()
        if victim == "job":
            for job in working:
                job.kill()
            assert "killed by SIGKILL" in process.stderr.read() and process.wait() == 1
        elif victim == "daemon":
            own.stop(signal.SIGKILL)
            assert half_made(own.cache)
    if victim == "daemon":
        own.start()
    at_rest(own)
    until(lambda: not any(alive(job.pid) for job in working))
    assert entries(own.cache) == before and not (tmp_path / "out").exists()
    again = own.cli("compile", *arguments)
    assert again.returncode == 0, again.stderr
    with own.connect() as client:
        np.testing.assert_allclose(client.load(tmp_path / "out").run({"x": np.ones(1, np.float32)})["y"], [2])


def test_a_slow_compile_has_its_share_of_the_cores_and_holds_up_only_its_own_client(own, tmp_path):
    with own.connect() as slow_client, own.connect(transport="grpc") as other, ThreadPoolExecutor() as pool:
        loaded, stages = other.load(models.matmul()), []
        endless = pool.submit(slow_client.compile, ENDLESS, tmp_path / "out")
        try:
            job = busy_job(own)
            same = os.getpriority(os.PRIO_PROCESS, own.worker())
            assert all(os.getpriority(os.PRIO_PROCESS, thread.id) == same for thread in job.threads())
            job.suspend()
            check(loaded)
            waiting = pool.submit(slow_client.compile, models.add(7), tmp_path / "next", progress=stages.append)
            until(lambda: "waiting for other compiles" in stages)
            check(other.load(models.matmul(seed=77), timeout=60), 77)
            assert alive(job.pid) and not waiting.done()
        finally:
            job.kill()
        assert waiting.result().path.exists() and endless.exception()


def test_eight_clients_that_ask_at_once_cause_one_compile_and_share_one_copy(own, tmp_path):
    model, before, gate = slow(5), total(own, "compiles"), threading.Barrier(8)
    (tmp_path / "eight.onnx").write_bytes(model)

    def ask(number):
        client = own.connect(transport=("direct", "grpc")[number % 2])
        gate.wait()
        return client, client.load(tmp_path / "eight.onnx")

    with ThreadPoolExecutor(8) as pool:
        held = list(pool.map(ask, range(8)))
        assert total(own, "compiles") == before + 1
        assert [copy["clients"] for copy in own.status()["models"] if copy["label"] == "eight.onnx"] == [8]
        results = list(pool.map(lambda pair: pair[0].compile(model, tmp_path / "out"), held))
        assert total(own, "compiles") == before + 2
    assert sorted((tmp_path / "out").iterdir()) == results[0].files
    for client, loaded in held:
        np.testing.assert_allclose(loaded.run({"x": np.ones(1, np.float32)})["y"], [2])
        client.close()


def test_a_compile_goes_on_for_those_who_still_wait_when_the_first_leaves(own, tmp_path):
    (tmp_path / "m.onnx").write_bytes(slow(12))
    before = total(own, "compiles")
    with own.connect("") as client, ThreadPoolExecutor() as pool:
        stages = []
        with command(own, tmp_path / "m.onnx", "-o", tmp_path / "first"):
            for job in (working := jobs(own)):
                job.suspend()
            second = pool.submit(
                client.compile, tmp_path / "m.onnx", tmp_path / "out", progress=stages.append, timeout=90
            )
            until(lambda: STAGE in stages)
        until(lambda: len(own.status()["clients"]) == 1)
        for job in working:
            job.resume()
        assert second.result().path.exists()
    assert "reading the model" not in stages and total(own, "compiles") == before + 1


@pytest.mark.parametrize(("setting", "value"), [("compile_timeout", 1.5), ("compile_memory", "200M")])
@pytest.mark.slow
def test_a_job_beyond_its_limit_is_ended_and_the_error_names_the_setting(start, setting, value):
    daemon = start(f"--{setting.replace('_', '-')}", value)
    with daemon.connect() as client, pytest.raises(cotile.LimitExceeded, match=setting):
        client.load(ENDLESS)
    assert not jobs(daemon) and not half_made(daemon.cache) and not entries(daemon.cache)
