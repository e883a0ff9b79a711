"""Waits for a daemon's work in the background, which is not what the benchmarks measure."""

import time
from collections.abc import Callable

from benchmarks.crowd import cpu_seconds
from tests.daemon import Daemon, until


def settle(daemon: Daemon) -> None:
    """Waits until the daemon and its jobs have nothing to do."""

    def is_idle() -> bool:
        before = cpu_seconds(daemon.process.pid)
        time.sleep(0.3)
        return abs(cpu_seconds(daemon.process.pid) - before) < 0.015

    until(is_idle, 300)


def await_final_entries(daemon: Daemon) -> None:
    """A model's analysis and its final cache entry follow its first answer."""

    def count(event: str) -> int:
        return sum(each["targets"] == ["ort:cpu"] for each in daemon.events(event))

    until(lambda: count("finalised") >= count("compiled"), 300)
    settle(daemon)


def warm_batching(daemon: Daemon, load: Callable[[], object]) -> None:
    """Applies a load until the variants that it calls for are built, and their first batches checked."""
    await_final_entries(daemon)
    variants: list[int] = []
    while len(variants) < 3 or variants[-3] != variants[-1]:
        load()
        settle(daemon)
        variants.append(len(daemon.events("loaded a variant for batching")))
