"""What a request costs, against the first release's client and daemon."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.crowd import Crowd, Round, interleave
from benchmarks.figures import Figure, ratio
from tests import releases
from tests.daemon import Daemon

#: Each case's caller, the number of its clients, and what is compared.
_CASES = {
    "tiny model, 1 client": ("tiny", 1, "p50"),
    "tiny model, 8 clients": ("tiny", 8, "rate"),
    "602 KB each way, 1 client": ("large", 1, "p50"),
    "tiny model on gRPC, 1 client": ("grpc", 1, "p50"),
    "tiny model, 16 queued runs": ("queued", 1, "rate"),
    "MiniLM 1x16, 1 client": ("minilm", 1, "p50"),
    "tiny model from tritonclient, 1 client": ("triton", 1, "p50"),
    "tiny model from tritonclient, 8 clients": ("triton", 8, "rate"),
}
#: Each side is started afresh this often: where a process's memory happens to lie moves it by several percent.
_STARTS = 3


def _start(stack: ExitStack, env: Mapping[str, str]) -> Crowd:
    tiny, large, minilm = workloads.tiny(), workloads.large(), workloads.minilm()
    daemon = stack.enter_context(Daemon("--models", f"tiny={tiny.path}", env=dict(env)))
    crowd, address = stack.enter_context(Crowd(8, env=env)), daemon.address
    crowd.open("tiny", tiny, "cotile", path=tiny.path, address=address)
    crowd.open("triton", tiny, "tritonclient", url=address, model="tiny")
    crowd.open("large", large, "cotile", 1, path=large.path, address=address)
    crowd.open("grpc", tiny, "cotile", 1, path=tiny.path, address=address, transport="grpc")
    crowd.open("queued", tiny, "queued", 1, path=tiny.path, address=address, depth=16)
    crowd.open("minilm", minilm, "cotile", 1, path=minilm.path, address=address)
    return crowd


def measure(rounds: int) -> Iterator[Figure]:
    took: dict[tuple[str, str], list[Round]] = {}
    with tempfile.TemporaryDirectory() as folder:
        sides = {"now": {}, "release": releases.install(releases.FIRST, Path(folder))}
        for _ in range(_STARTS):
            with ExitStack() as stack:
                crowds = {side: _start(stack, env) for side, env in sides.items()}
                for case, (key, count, _measure) in _CASES.items():
                    measures = {side: partial(crowd.round, key, 0.3, count) for side, crowd in crowds.items()}
                    for side, results in interleave(measures, -(-rounds // _STARTS)).items():
                        took.setdefault((case, side), []).extend(results)
    for case, (_key, _count, measured) in _CASES.items():
        now, then = ([each.p50 if measured == "p50" else 1 / each.rate for each in took[case, side]] for side in sides)
        what = "p50" if measured == "p50" else "time for each request"
        yield ratio(f"{case}, {what} / the first release's", now, then, "" if "triton" in case else "<= 1.05", "s")
