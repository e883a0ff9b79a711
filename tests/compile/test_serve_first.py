"""A model answers before it has been analysed. The analysis follows, and is cached."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cotile
from tests import models
from tests.compile.support import ENDLESS, entries, flip, jobs, total
from tests.daemon import until

#: Its shapes take algebra, which no load waits for.
DOUBLED = models.parse("g (float[b,n] x) => (float[b,m] y) { y = Concat<axis = 1>(x, x) }")
X = np.ones((2, 3), np.float32)


def obstacle(daemon):
    [model] = daemon.status()["models"]
    return model["not_merged"]


@pytest.mark.slow
def test_the_first_answer_comes_before_the_analysis_which_then_reaches_the_client_and_the_cache(start, transport):
    daemon = start()
    with daemon.connect(transport=transport) as client:
        model = client.load(DOUBLED)
        assert model._handle.pending and model.run({"x": X})["y"].shape == (2, 6)
        until(lambda: not model._handle.pending and not obstacle(daemon))
        with pytest.raises(cotile.InvalidArgument, match="too small"):
            client.queue().run(model, {"x": X}, into={"y": client.alloc(4)})
    for damaged in (False, True):
        daemon.stop()
        if damaged:
            flip(entries(daemon.cache)[0] / "analysis")
        with daemon.start().connect(transport=transport) as client:
            model = client.load(DOUBLED)
            assert model._handle.pending == damaged and total(daemon, "compiles") == 0
            assert model.output_shapes({"x": (2, 3)}) == {"y": (2, 6)}


def test_buckets_wait_for_the_analysis_and_batching_starts_after_it(start):
    daemon = start("--batch-wait", "200ms")
    with daemon.connect() as client, ThreadPoolExecutor(2) as pool:
        batching = client.load(DOUBLED, batching=True)
        assert batching.run({"x": X})["y"].shape == (2, 6)
        assert not client.load(DOUBLED, buckets={"b": [4]})._handle.pending
        assert [each["y"].shape for each in pool.map(batching.run, [{"x": X}] * 2)] == [(2, 6)] * 2
        until(lambda: daemon.status()["models"][0]["usage"]["merged"])


def test_a_failed_analysis_is_logged_and_not_cached_and_the_model_still_runs(start):
    daemon = start()
    with daemon.connect() as client:
        model, compiler = client.load(DOUBLED), jobs(daemon)
        [analyser] = until(lambda: [job for job in jobs(daemon) if job not in compiler])
        os.kill(analyser.pid, signal.SIGKILL)
        until(lambda: daemon.events("a model could not be analysed"))
        assert model.output_shapes({"x": (2, 3)}) == {"y": None} and model.run({"x": X})["y"].shape == (2, 6)
        until(lambda: "its graph could not be analysed" in obstacle(daemon))
    assert not (entries(daemon.cache)[0] / "analysis").exists()


def test_a_load_that_passes_its_time_out_is_cancelled(start, transport):
    daemon = start()
    with daemon.connect(transport=transport) as client:
        with pytest.raises(cotile.Timeout):
            client.load(ENDLESS, timeout=1)
        until(lambda: not total(daemon, "compiling"))
        assert client.load(models.add(), timeout=60).run({"x": [1]})["y"] == [2]
