"""One workload at one number of clients: every contestant in turn, round after round."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import median
from typing import Any

from benchmarks.crowd import Crowd, Round, first_answer, interleave, pss
from benchmarks.peers import servers
from benchmarks.workloads import Workload
from cotiled import host
from tests.daemon import Daemon

OWN, COTILE, TRITON, MLSERVER = "in-process", "cotile", "Triton", "MLServer"
BATCHING, OPENVINO, TRITONCLIENT = "cotile, batching", "cotile, batching, openvino:cpu", "cotile, tritonclient"
EMPTY = "cotile, client.empty"
#: These two are no way to serve. They show how far any Python server, and any batcher, could get.
BARE, FULL = "a bare Python loop", "in-process, full batches"


@dataclass
class Result:
    rounds: list[Round] = field(default_factory=list)
    #: Of the server and its clients.
    memory: float = 0.0
    first_answer: float = 0.0
    note: str = ""

    def each(self, name: str) -> list[float]:
        return [getattr(one, name) for one in self.rounds]

    def typical(self, name: str) -> float:
        return median(self.each(name))


@dataclass(frozen=True)
class _Contestant:
    crowd: Crowd
    kind: str
    settings: dict[str, Any]
    servers: tuple[int, ...] = ()
    note: str = ""


def _best_triton(work: Workload, crowd: Crowd, clients: int) -> tuple[str, bool]:
    """Tries each configuration, with and without shared memory. A lone client has nothing to batch."""
    variants = [name for name, (_, batching) in servers.TRITON_VARIANTS.items() if clients > 1 or not batching]
    with servers.triton_server(work, variants) as server:
        trials = {}
        for variant, shared in product(variants, (False, True)):
            settings: dict[str, Any] = {"url": server.url, "model": servers.model_name(variant)}
            crowd.open(key := f"{variant} {shared}", work, "tritonclient", shared_memory=shared, **settings)
            trials[key] = variant, shared
        took = interleave({key: partial(crowd.round, key, 0.4) for key in trials}, 2)
        for key in trials:
            crowd.close(key)
    return trials[max(took, key=lambda key: sum(each.rate for each in took[key]))]


@contextmanager
def _contestants(
    work: Workload, clients: int, standard: Crowd, triton: tuple[str, bool]
) -> Iterator[dict[str, _Contestant]]:
    with ExitStack() as stack:
        own, sdk = stack.enter_context(Crowd(clients)), stack.enter_context(Crowd(clients))
        entered = {OWN: _Contestant(own, "in_process", {"path": work.path, "threads": 0 if clients == 1 else 1})}
        ours: dict[str, dict[str, Any]] = {COTILE: {}}
        if clients > 1 and work.name == "MiniLM":
            ours |= {BATCHING: {"batching": True}, OPENVINO: {"batching": True, "device": "openvino:cpu"}}
        for name, keywords in ours.items():
            daemon = stack.enter_context(Daemon())
            entered[name] = _Contestant(
                sdk, "cotile", {"path": work.path, "address": daemon.address} | keywords, (daemon.process.pid,)
            )
        if work.name == "602KB":
            daemon = stack.enter_context(Daemon())
            entered[EMPTY] = _Contestant(
                sdk, "cotile_empty", {"path": work.path, "address": daemon.address}, (daemon.process.pid,)
            )
        url = f"127.0.0.1:{servers.free_port()}"
        daemon = stack.enter_context(Daemon("--listen", url, "--models", f"model={work.path}"))
        entered[TRITONCLIENT] = _Contestant(
            standard, "tritonclient", {"url": url, "model": "model"}, (daemon.process.pid,)
        )
        variant, shared = triton
        server = stack.enter_context(servers.triton_server(work, [variant]))
        settings = {"url": server.url, "model": servers.model_name(variant), "shared_memory": shared}
        entered[TRITON] = _Contestant(
            standard, "tritonclient", settings, (server.pid,), variant + ", shared memory" * shared
        )
        server = stack.enter_context(servers.mlserver(work))
        entered[MLSERVER] = _Contestant(standard, "tritonclient", {"url": server.url, "model": "model"}, (server.pid,))
        if clients == 8 and work.name in ("tiny", "602KB"):
            server = stack.enter_context(servers.bare(work))
            entered[BARE] = _Contestant(sdk, "bare", {"address": server.url}, (server.pid,))
        if clients == 8 and work.name == "MiniLM":
            cores = stack.enter_context(Crowd(host.usable_cores()))
            entered[FULL] = _Contestant(cores, "in_batches", {"path": work.path, "rows": clients})
        yield entered


def contest(
    work: Workload, clients: int, standard: Crowd, rounds: int, triton: tuple[str, bool] | None
) -> tuple[dict[str, Result], tuple[str, bool]]:
    """Returns the results, and the configuration of Triton: the one given, or else the best."""
    triton = triton or _best_triton(work, standard, clients)
    with _contestants(work, clients, standard, triton) as entered:
        for name, one in entered.items():
            one.crowd.open(name, work, one.kind, **one.settings)
        seconds = 0.5 if clients == 1 else 1.0
        took = interleave(
            {name: partial(one.crowd.round, name, seconds, None, one.servers) for name, one in entered.items()}, rounds
        )
        results = {
            name: Result(took[name], pss(*one.servers, *one.crowd.pids), note=one.note) for name, one in entered.items()
        }
        for name, one in entered.items():
            if clients == 1:
                results[name].first_answer = median(first_answer(work, one.kind, **one.settings) for _ in range(3))
            one.crowd.close(name)
    return results, triton
