"""What each safety policy costs, and what the daemon costs a launch."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from benchmarks import workloads
from benchmarks.crowd import Crowd, interleave
from benchmarks.figures import Figure, ratio
from tests.daemon import Daemon
from tests.kernels import SAXPY

_FLAGS = {"none": (), "lts": ("--lts",), "sync": ("--sync-each-submission",)}
_BURST, _STREAM = 16, 2048


def measure(rounds: int) -> Iterator[Figure]:
    unused = workloads.tiny()  # The kernels check their own results.
    with ExitStack() as stack:
        crowd, bare = stack.enter_context(Crowd(8)), stack.enter_context(Crowd(1))
        daemons = {name: stack.enter_context(Daemon(*flags)) for name, flags in _FLAGS.items()}
        measures = {}
        for name, daemon in daemons.items():
            for size, items in (("small", 256), ("large", 1 << 18)):
                key = f"{name} {size}"
                crowd.open(
                    key, unused, "kernels", first={"frees": True}, address=daemon.address, launches=_BURST, items=items
                )
                measures[key] = partial(crowd.round, key, 0.5)
        rate = {key: [each.rate * _BURST for each in results] for key, results in interleave(measures, rounds).items()}
        for size, words in (("small", "256-item"), ("large", "262,144-item")):
            what = f"8 clients, one freeing all the time, {words} launches/s"
            yield ratio(f"{what}: `--lts` / no policy", rate[f"lts {size}"], rate[f"none {size}"], ">= 0.9", "/s")
            yield ratio(
                f"{what}: no policy / `--sync-each-submission`",
                rate[f"none {size}"],
                rate[f"sync {size}"],
                "<= 3",
                "/s",
            )

        daemon = daemons["none"]
        with daemon.connect("sycl:cpu") as client:
            (spirv := daemon.folder / "saxpy.spv").write_bytes(client.build(SAXPY).spirv)
        crowd.open("one", unused, "kernels", 1, address=daemon.address, launches=_STREAM, items=256)
        bare.open("bare", unused, "dpctl", spirv=str(spirv), launches=_STREAM, items=256)
        took = interleave(
            {"one": partial(crowd.round, "one", 0.7, 1), "bare": partial(bare.round, "bare", 0.7)}, rounds
        )
        ours, theirs = ([each.rate * _STREAM for each in results] for results in took.values())
        yield ratio("1 client, small launches/s on a batched queue / bare dpctl", ours, theirs, ">= 0.143", "/s")
