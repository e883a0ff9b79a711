"""What one client's mistakes can make the worker hold or do is bounded, and the others go on."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

import cotile
from cotiled import host
from tests import models, neighbours
from tests.daemon import until
from tests.neighbours import convolution, expansion
from tests.tile.rigs import KernelRig, memory, needs, value

MiB = 1 << 20
X = np.ones(4, np.float32)
SMALL = ("--max-run-memory", "400MiB", "--max-client-memory", "16MiB", "--max-exclusive", 0.5)

SUSPENDED = """
import os, signal, sys, cotile
from tests.neighbours import EXPAND, expansion
client = cotile.connect()
model, queue = client.load(EXPAND), client.queue(batched=True)
events = [queue.run(model, expansion(4 << 20)) for _ in range(20)] + [queue.run(model, expansion(4))]
print(flush=True), input()
queue.flush()
os.kill(os.getpid(), signal.SIGSTOP)
for event in events:
    try:
        print(event.result()["y"].size)
    except cotile.LimitExceeded as error:
        print(error)
"""


def private(pid):
    return (held := psutil.Process(pid).memory_info()).rss - held.shared


def test_a_run_past_the_cap_fails_alone_and_what_a_large_one_took_goes_back(daemon_with, transport):
    daemon = daemon_with(*SMALL)
    with daemon.connect(None, transport) as client:
        model, buffer, worker = client.load(neighbours.EXPAND_AND_REDUCE), client.alloc(4), daemon.worker()
        with pytest.raises(cotile.LimitExceeded, match=r"needs 1 TiB more.*max_run_memory \(400 MiB\)"):
            model.run(expansion(1 << 40))
        before = private(worker)
        assert model.run(expansion(80 * MiB))["y"] == model.run(expansion(200 * MiB))["y"] == 1
        until(lambda: model.run(expansion(4))["y"] == 1 and private(worker) < before + 50 * MiB)
        assert daemon.worker() == worker
        assert not buffer.read().any()


def test_a_large_run_leaves_the_whole_cap_to_later_runs_of_its_model(daemon_with):
    text = "own (float[1] x, int64[1] count) => (float y) { k = Expand(x, count) y = ReduceMax<keepdims = 0>(k) }"
    with daemon_with(*SMALL).connect() as client:
        model = client.load(models.parse(text))
        assert [model.run(expansion(size * MiB))["y"] for size in (300, 150, 150)] == [1] * 3


def test_intermediates_that_pass_the_cap_only_together_are_refused_too_even_just_after_a_large_run(daemon_with):
    text = """g (float[1] x, int64[1] count) => (float y) {
        a = Expand(x, count) b = CumSum(a, zero) c = Max(a, b) y = ReduceMax<keepdims = 0>(c) }"""
    with daemon_with(*SMALL).connect() as client:
        assert client.load(neighbours.EXPAND_AND_REDUCE).run(expansion(300 * MiB))["y"] == 1
        with pytest.raises(cotile.LimitExceeded, match="max_run_memory"):
            client.load(models.parse(text, zero=np.array(0))).run(expansion(210 * MiB))


def test_runs_that_each_fit_under_the_cap_do_not_fail_one_another(daemon_with):
    def run_large(_):
        with daemon_with(*SMALL).connect() as client:
            model = client.load(neighbours.EXPAND_AND_REDUCE)
            return [model.run(expansion(220 * MiB))["y"] for _ in range(3)]

    daemon_with(*SMALL)
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(run_large, range(3))) == [[1] * 3] * 3


@pytest.mark.slow
def test_a_request_that_gets_the_worker_killed_for_memory_costs_two_workers(start):
    daemon, ended = start(), threading.Event()

    def kill_large_workers():
        while not ended.wait(0.01):
            with suppress(psutil.Error):
                for child in psutil.Process(daemon.process.pid).children():
                    if private(child.pid) > 450 * MiB:
                        child.kill()

    with daemon.connect() as client, ThreadPoolExecutor() as threads:
        model = client.load(neighbours.EXPAND_AND_REDUCE)
        threads.submit(kill_large_workers)
        try:
            with pytest.raises(cotile.DeviceLost, match="killed for lack of memory"):
                model.run(expansion(2048 * MiB))
        finally:
            ended.set()
        assert len(daemon.events("a worker was lost")) == 2
        assert model.run(expansion(4))["y"] == 1


def test_unread_replies_are_counted_shown_and_limited(daemon_with):
    daemon = daemon_with(*SMALL)
    with daemon.connect() as client, daemon.spawn(SUSPENDED) as reader:
        try:
            reader.stdout.readline()
            os.kill(worker := daemon.worker(), signal.SIGSTOP)  # So that it has read nothing when it stops.
            try:
                print(file=reader.stdin, flush=True)
                until(lambda: psutil.Process(reader.pid).status() == psutil.STATUS_STOPPED)
            finally:
                os.kill(worker, signal.SIGCONT)
            shown = until(lambda: [each for each in client.status()["clients"] if each["usage"]["failures"] >= 16])
            assert 12 * MiB <= shown[0]["memory"]["unread_bytes"] <= 16 * MiB
        finally:
            reader.send_signal(signal.SIGCONT)
        first, *_, refused, last = reader.stdout.read().splitlines()
        assert (first, last) == (str(MiB), "1")
        assert "replies unread" in refused
        until(lambda: memory(client, "unread_bytes") == 0)


def test_a_reply_larger_than_the_limit_reaches_a_client_that_reads(daemon_with, transport):
    with daemon_with(*SMALL).connect(None, transport) as client:
        model, queue = client.load(neighbours.EXPAND), client.queue()
        for _ in range(3):
            assert queue.run(model, expansion(20 * MiB)).result()["y"].size == 5 * MiB


def test_a_client_with_nothing_running_gets_a_start_beside_any_number_of_long_runs(daemon_with):
    daemon = daemon_with()
    with ExitStack() as stack:
        events = []
        for _ in range(host.usable_cores() + 3):
            client = stack.enter_context(daemon.connect())
            assert client.load(models.add()).run({"x": X}, timeout=30)["y"][0] == 2
            events.append(client.queue().run(client.load(models.COUNT), models.count(models.FOREVER)))
        urgent = stack.enter_context(daemon.connect(priority="high"))
        assert urgent.load(models.add()).run({"x": X}, timeout=30)["y"][0] == 2
        assert not any(event.done() for event in events)


def test_a_run_that_cannot_be_stopped_is_shown_and_holds_no_slot(start):
    daemon = start()
    with daemon.connect() as client:
        model, add, queue = client.load(neighbours.CONVOLVE), client.load(models.add()), client.queue()
        for _ in range(host.usable_cores()):
            with pytest.raises(cotile.Timeout):
                model.run(convolution(3000), timeout=0.5)
        until(lambda: any("nobody waits for" in warning for warning in client.status()["warnings"]))
        assert queue.run(add, {"x": X}).result(30)["y"][0] == 2  # Its own client's next run starts, too.
        with client.sync_each_submission():
            assert add.run({"x": X}, timeout=30)["y"][0] == 2


def test_an_exclusive_request_neither_waits_nor_runs_at_the_others_cost(daemon_with):
    daemon = daemon_with(*SMALL)
    with daemon.connect() as busy, daemon.connect(sync_each_submission=True) as careful, daemon.connect() as other:
        add, forever = other.load(models.add()), models.count(models.FOREVER)
        endless = busy.queue().run(busy.load(models.COUNT), forever)
        busy.queue().close()
        waiting = careful.queue().run(careful.load(models.add()), {"x": X})
        careful.queue().close()
        for _ in range(20):
            add.run({"x": X}, timeout=30)
        assert not waiting.done()
        endless.cancel()
        waiting.wait(30)
        endless = careful.queue().run(careful.load(models.COUNT), forever)
        time.sleep(0.1)
        add.run({"x": X}, timeout=30)
        assert endless.cancel()


@needs("sycl:cpu")
def test_on_a_device_of_kernels_an_exclusive_launch_keeps_others_out_for_max_exclusive(daemon_with):
    daemon = daemon_with(*SMALL)
    with daemon.connect("sycl:cpu", sync_each_submission=True) as careful, daemon.connect("sycl:cpu") as other:
        holder, passer, queue = KernelRig(careful), KernelRig(other), other.queue()
        passer.step(queue, x := passer.buffer(), x).wait(30)
        with holder.hold(careful.queue()) as held:
            passer.step(queue, x, x).wait(30)
            assert not held.done()
        assert value(x) == 2


def test_many_strings_keep_their_place_in_the_clients_order(daemon_with, transport):
    words = np.array([f"word {index}" for index in range(50_000)], object)
    echo = models.parse("g (string[n] x) => (string[n] y) { y = Identity(x) }")
    with daemon_with().connect(None, transport) as client:
        model, add, queue = client.load(echo), client.load(models.add()), client.queue()
        first = queue.run(model, {"x": words})
        client.queue().run(add, {"x": X}, after=[first]).wait(30)
        assert first.done()
        assert np.array_equal(first.result()["y"], words)
        assert np.array_equal(model.run({"x": words})["y"], words)
        with pytest.raises(cotile.InvalidArgument, match="not UTF-8"):
            model.run({"x": np.array([*words, b"\xff"], object)})
        assert np.array_equal(model.run({"x": words[:2]})["y"], words[:2])
