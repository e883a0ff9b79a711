"""What the compile cache and the shared copy save, and what a compile costs others."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module

import numpy as np

from benchmarks import workloads
from benchmarks.crowd import Crowd, first_answer, interleave
from benchmarks.figures import Figure, ratio
from benchmarks.settling import await_final_entries
from benchmarks.workloads import Workload
from tests.daemon import Daemon, until

_JOIN = """
import sys, time, cotile
began = time.monotonic()
session = cotile.InferenceSession(sys.argv[1])
print(time.monotonic() - began)
"""


def _cold(device: str, work: Workload) -> float:
    command = [sys.executable, "-m", "benchmarks.bench.cold", device, work.path]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(next(line for line in reversed(printed.splitlines()) if line[:1].isdigit()))


def _cached(daemon: Daemon, device: str, work: Workload) -> float:
    until(lambda: not daemon.status()["models"])
    os.kill(former := daemon.worker(device), signal.SIGKILL)
    until(lambda: all(each["worker_pid"] != former for each in daemon.status()["devices"]))
    with daemon.connect(device) as client, np.load(work.cases[0]) as case:
        compiles, began = client.status()["totals"]["compiles"], time.monotonic()
        model = client.load(work.path)
        took = time.monotonic() - began
        assert client.status()["totals"]["compiles"] == compiles
        for name, y in model.run({key[3:]: case[key] for key in case if key.startswith("in:")}).items():
            np.testing.assert_allclose(y, case[f"out:{name}"], 1e-3, 1e-3)
    return took


def measure(rounds: int) -> Iterator[Figure]:
    minilm, static = workloads.minilm(), workloads.layers("static", 4, 512, 8, batch="4")
    for device, work, name in (
        ("ort:cpu", minilm, "MiniLM"),
        ("openvino:cpu", minilm, "MiniLM"),
        ("ort:qnn", static, "8 MatMuls"),
    ):
        with Daemon("--model-idle", 0) as daemon:
            with daemon.connect(device) as client:
                client.load(work.path)
            took = interleave(
                {"ours": partial(_cached, daemon, device, work), "own": partial(_cold, device, work)}, min(rounds, 5)
            )
        yield ratio(
            f"{device}, {name}: a cached load on a fresh worker / a cold one in-process",
            took["ours"],
            took["own"],
            "<= 1",
            "s",
        )

    with Daemon() as daemon, Crowd(1) as runner:
        runner.open("run", minilm, "cotile", path=minilm.path, address=daemon.address)
        await_final_entries(daemon)
        took = interleave(
            {
                "join": lambda: float(daemon.python("-c", _JOIN, minilm.path).stdout),
                "load": partial(_cold, "ort:cpu", minilm),
                "ours": partial(first_answer, minilm, "cotile", path=minilm.path, address=daemon.address),
                "own": partial(first_answer, minilm, "in_process", path=minilm.path, threads=0),
            },
            rounds,
        )
        yield ratio(
            "a new process joins a loaded MiniLM / an in-process load", took["join"], took["load"], "<= 0.3", "s"
        )
        yield ratio(
            "a new process, start to first MiniLM answer / in-process", took["ours"], took["own"], "<= 0.7", "s"
        )

        def beside_a_compile() -> float:
            with daemon.connect() as client:
                compiles = import_module("tests.neighbours").slow_compiles(client)  # It has no annotations.
                loading = threading.Thread(target=next, args=[compiles])
                loading.start()
                until(lambda: client.status()["totals"]["compiling"])
                p50 = runner.round("run", 1.0).p50
                assert client.status()["totals"]["compiling"]
                loading.join()
                until(lambda: not client.status()["totals"]["compiling"])
            return p50

        took = interleave({"beside": beside_a_compile, "alone": lambda: runner.round("run", 1.0).p50}, min(rounds, 5))
        yield ratio(
            "a running MiniLM client's p50 during a compile / before", took["beside"], took["alone"], "<= 2", "s"
        )
