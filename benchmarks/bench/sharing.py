"""Eight processes on one MiniLM, against eight that each have their own."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks import workloads
from benchmarks.crowd import Crowd, cpu_seconds, interleave, pss
from benchmarks.figures import Figure, ratio
from tests.daemon import Daemon


def measure(rounds: int) -> Iterator[Figure]:
    work = workloads.minilm()
    with Daemon() as daemon, Crowd(8) as crowd, Crowd(8) as own:
        pid = daemon.process.pid
        own.open("own", work, "in_process", path=work.path, threads=1)
        for name in ("plain", "batching"):
            crowd.open(name, work, "cotile", path=work.path, address=daemon.address, batching=name == "batching")
        measures = {name: partial(crowd.round, name, 1.0) for name in ("plain", "batching")}
        took = interleave(measures | {"own": partial(own.round, "own", 1.0)}, rounds)
        rate = {name: [each.rate for each in results] for name, results in took.items()}
        yield ratio("MiniLM, 8 clients, requests/s / 8 in-process", rate["plain"], rate["own"], ">= 0.9", "/s")
        yield ratio("the same with `batching=True`", rate["batching"], rate["own"], ">= 1.25", "/s")
        yield ratio(
            "memory (PSS), daemon and 8 clients / 8 in-process",
            [pss(pid, *crowd.pids)],
            [pss(*own.pids)],
            "<= 0.45",
            "B",
        )
        before = cpu_seconds(pid)
        time.sleep(10)
        yield Figure("an idle daemon with those clients, percent of a core", [(cpu_seconds(pid) - before) * 10], "<= 1")
