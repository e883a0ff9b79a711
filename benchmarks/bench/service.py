"""Recovery, leaks, and many clients."""

import os
import signal
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.crowd import Crowd, interleave, pss
from benchmarks.figures import Figure, ratio
from benchmarks.peers import servers
from benchmarks.settling import await_final_entries
from tests.daemon import Daemon, until


def _recovery(rounds: int) -> Figure:
    feed, took = workloads.tokens(np.random.default_rng(0)), []
    with Daemon() as daemon, daemon.connect() as client:
        model = client.load(workloads.minilm().path)
        [right] = model.run(feed).values()
        for _ in range(min(rounds, 5)):
            worker, began = daemon.worker(), time.monotonic()
            os.kill(worker, signal.SIGKILL)
            [answer] = model.run(feed).values()
            took.append(time.monotonic() - began)
            assert np.array_equal(answer, right)
    return Figure("seconds from a worker's death to the next MiniLM answer", took, "<= 1.5")


def _cycles() -> Figure:
    feed, marks = workloads.tokens(np.random.default_rng(0)), []
    with Daemon() as daemon, daemon.connect() as client:
        for cycle in range(1, 201):
            with client.load(workloads.minilm().path, name="cycled") as model:
                model.run(feed)
            client.unload("cycled")  # A copy that loses its name, and that nobody holds, goes at once.
            until(lambda: not client.status()["models"])
            if cycle in (20, 200):
                time.sleep(4)  # Until the compile process and the last copy have gone.
                marks.append(pss(daemon.process.pid))
    return ratio(
        "the daemon's memory after 200 loads and unloads of MiniLM / after 20", marks[1:], marks[:1], "<= 1.1", "B"
    )


def measure(rounds: int) -> Iterator[Figure]:
    yield _recovery(rounds)
    yield _cycles()
    minilm, tiny, marks = workloads.minilm(), workloads.tiny(), []
    with Daemon() as daemon, Crowd(128) as crowd, servers.bare(tiny) as bare:
        for count in (8, 64):
            crowd.open("MiniLM", minilm, "cotile", count, path=minilm.path, address=daemon.address)
            await_final_entries(daemon)
            crowd.round("MiniLM", 4, count)
            marks.append(pss(daemon.process.pid))
        yield ratio("the daemon's memory with 64 MiniLM clients / with 8", marks[1:], marks[:1], "<= 1.3", "B")
        for name, work in (("MiniLM", minilm), ("tiny model", tiny)):
            crowd.open(name, work, "cotile", path=work.path, address=daemon.address)
        crowd.open(limit := "tiny model on a bare Python loop", tiny, "bare", address=bare.url)
        for name, target in (("MiniLM", ">= 0.7"), ("tiny model", ">= 0.7"), (limit, "")):
            took = interleave(
                {str(count): partial(crowd.round, name, 1.5, count) for count in (128, 8)}, min(rounds, 5)
            )
            many, few = ([each.rate for each in results] for results in took.values())
            yield ratio(f"{name}, requests/s with 128 clients / with 8", many, few, target, "/s")
