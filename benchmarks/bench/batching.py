"""Programs with different prompts and lengths under `batching=True`, against as many one-thread sessions."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import cotile
from benchmarks import decoder, exports, workloads
from benchmarks.crowd import Crowd, Round, family, interleave, pss
from benchmarks.figures import Figure, ratio, show
from benchmarks.settling import await_final_entries, settle, warm_batching
from benchmarks.workloads import Workload
from cotiled import host
from cotiled.drivers.common.variants import SIZES
from tests.daemon import Daemon, until

_SECONDS = 1.5


def measure(rounds: int) -> Iterator[Figure]:
    yield from distilgpt2(rounds)
    yield from smollm2(rounds)
    yield from minilm(rounds)


def distilgpt2(rounds: int) -> Iterator[Figure]:
    work = workloads.decoding("distilgpt2", exports.path("distilgpt2"), 20, 200)
    with Daemon() as daemon:
        took = _decoders(daemon, work, rounds)
        yield _speed("8 distilgpt2 decoders, caches of 20-200, tokens/s / in-process", took, "own", ">= 2.3")
        if find_spec("openvino"):
            took = _decoders(daemon, work, rounds, device="openvino:cpu")
            yield _speed("the same on `openvino:cpu`", took, "own", "")


def smollm2(rounds: int) -> Iterator[Figure]:
    path = exports.path("smollm2")
    with Daemon() as daemon:
        memory = _memory(daemon, path)
        took = _decoders(daemon, workloads.decoding("SmolLM2", path, 40, 200), rounds)
        yield _speed("8 SmolLM2 decoders, caches of 40-200, tokens/s / in-process", took, "own", ">= 1.8")
        took = _decoders(daemon, workloads.decoding("SmolLM2", path, 968, 1032, prompts=4), rounds)
        yield _speed("4 of those at 1,000 tokens / in-process", took, "own", ">= 1.1")
    yield memory


def minilm(rounds: int) -> Iterator[Figure]:
    f32, int8 = (hf_hub_download(workloads.MINILM, f"onnx/{name}.onnx") for name in ("model", "model_quantized"))
    with Daemon() as daemon, Crowd(8, "benchmarks.mixed") as crowd:
        took = _sentences(daemon, crowd, workloads.sentences("MiniLM 4-24", f32, 4, 24), rounds, "batching")
        yield _speed("MiniLM, 8 clients, 4-24 tokens, requests/s / in-process", took, "own", ">= 1.25")
        for name, path in (("f32", f32), ("int8", int8)):
            work = workloads.sentences(f"MiniLM {name} 5-200", path, 5, 200)
            took = _sentences(daemon, crowd, work, 2 * rounds, "batching", "plain")  # The targets are near the noise.
            yield _speed(f"MiniLM in {name}, 8 clients, 5-200 tokens / without batching", took, "plain", ">= 0.97")
            yield _speed("the same / in-process", took, "own", ">= 0.95")


def _decoders(daemon: Daemon, work: Workload, rounds: int, **keywords: Any) -> dict[str, list[Round]]:
    with Crowd(len(work.cases)) as crowd:
        crowd.open("batching", work, "decoding", path=work.path, address=daemon.address, batching=True, **keywords)
        crowd.open("own", work, "decoding", through="in_process", path=work.path, threads=1)
        return _compare(daemon, crowd, ["batching", "own"], rounds, _SECONDS)


def _sentences(daemon: Daemon, crowd: Crowd, work: Workload, rounds: int, *names: str) -> dict[str, list[Round]]:
    common: dict[str, Any] = {"path": work.path, "cases": work.cases}
    for name in names:
        crowd.open(name, work, "cotile", address=daemon.address, batching=name == "batching", **common)
    crowd.open("own", work, "in_process", threads=1, **common)
    # The long sentences make few requests, whose mix varies.
    return _compare(daemon, crowd, [*names, "own"], rounds, 2.5 if "plain" in names else _SECONDS)


def _compare(daemon: Daemon, crowd: Crowd, names: list[str], rounds: int, seconds: float) -> dict[str, list[Round]]:
    """It leaves out the time in which the variants are built, and their first batches are checked."""
    warm_batching(daemon, partial(crowd.round, "batching", _SECONDS))
    measures = {name: partial(crowd.round, name, seconds, None, [daemon.process.pid]) for name in names}
    return interleave(measures, rounds)


def _speed(what: str, took: dict[str, list[Round]], baseline: str, target: str) -> Figure:
    ours, theirs = took["batching"], took[baseline]
    figure = ratio(what, [each.rate for each in ours], [each.rate for each in theirs], target, "/s")
    cpu = " against ".join(show(statistics.median(each.cpu for each in side), "s") for side in (ours, theirs))
    return replace(figure, detail=f"{figure.detail}; {cpu} of processor time each")


def _memory(daemon: Daemon, path: str) -> Figure:
    """After the same bursts of steps, without batching and then with it. Each size of burst fills one variant."""
    prompt = decoder.first_step(cotile.InferenceSession(path, address=daemon.address), range(1000, 1040))
    with daemon.connect() as client:
        plain, batching = client.load(path), client.load(path, batching=True)
        *_, step = next(decoder.generate(lambda feed: list(plain.run(feed).values()), prompt))
        queue, sizes = client.queue(in_order=False, batched=True), []

        def burst(model: cotile.Model, size: int) -> None:
            events = [queue.run(model, step) for _ in range(size * host.usable_cores())]
            for one, other in itertools.pairwise(event.result()["logits"] for event in events):
                np.testing.assert_allclose(one, other, atol=1e-3)
            settle(daemon)

        await_final_entries(daemon)
        for model in (plain, batching):
            for size in SIZES:
                burst(model, size)  # It asks for the variant, and the next one runs it.
                burst(model, size)
            until(lambda: len(family(daemon.process.pid)) == 2)  # An idle compile job stays for a moment.
            sizes.append(pss(daemon.process.pid))
        loaded = daemon.status()["models"][0]["variants"]
    if loaded < len(SIZES):
        raise SystemExit(f"only {loaded} variants were loaded")
    return ratio(
        f"memory (PSS) of the daemon with {loaded} variants of SmolLM2 / with none", sizes[1:], sizes[:1], "<= 1.4", "B"
    )
