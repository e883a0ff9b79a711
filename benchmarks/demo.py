"""`make demo`: eight processes embed sentences through one daemon, beside eight that each load the model."""

import itertools
import json
import sys
import time
from typing import Any

import numpy as np

SENTENCES = [
    "The cat is asleep on the windowsill.",
    "How do I reset my password?",
    "Heavy rain is expected all weekend.",
    "The central bank raised interest rates again.",
    "She scored twice in the second half.",
    "Simmer the onions until they turn golden.",
    "The train to Lyon leaves at nine.",
    "The job ran out of GPU memory.",
    "A kitten naps by the window.",
    "I forgot my login and cannot sign in.",
    "Take an umbrella on Saturday and Sunday.",
    "Borrowing became dearer after the rate rise.",
    "Her two late goals won the match.",
    "Cook the onion gently until it browns.",
    "There is a 9 a.m. rail service to Lyon.",
    "Training crashed because the accelerator's memory was full.",
]
PROCESSES = 8
#: Long enough for the daemon's compile process to have left when memory is measured.
SECONDS = 4.0


def embed(session: Any, ids: list[int]) -> Any:
    """The same for both kinds of session."""
    tokens = np.array([ids])
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    vector = session.run(None, feed)[0][0].mean(axis=0)
    return vector / np.linalg.norm(vector)


def open_session(path: str, address: str | None, batching: bool) -> Any:
    if address:
        import cotile

        return cotile.InferenceSession(
            path, address=address, batching=batching, buckets={"sequence_length": [12, 16]} if batching else None
        )
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Eight processes with a thread for every core would fight.
    return onnxruntime.InferenceSession(path, options)


def work() -> None:
    """One of the eight processes."""
    order = json.loads(input())
    session = open_session(order["path"], order["address"], order["batching"])
    print(json.dumps([embed(session, ids).tolist() for ids in order["sentences"]]), flush=True)
    for line in sys.stdin:
        end, count = json.loads(line)["until"], 0
        while time.monotonic() < end:
            embed(session, order["sentences"][count % len(order["sentences"])])
            count += 1
        print(count, flush=True)


def main() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    from benchmarks.crowd import Crowd, pss
    from benchmarks.workloads import MINILM
    from tests.daemon import Daemon

    path = hf_hub_download(MINILM, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json")).compile()
    ids = [list(encoding.ids[: sum(encoding.attention_mask)]) for encoding in map(tokenizer.encode, SENTENCES)]

    def run(name: str, daemon: Daemon | None, batching: bool = False) -> Any:
        order = {"path": path, "address": daemon and daemon.address, "batching": batching}
        with Crowd(PROCESSES, "benchmarks.demo", "work") as crowd:
            shares = crowd.ask(lambda index: order | {"sentences": ids[2 * index : 2 * index + 2]})
            end = time.monotonic() + SECONDS
            rate = sum(crowd.ask(lambda _: {"until": end})) / SECONDS
            memory = pss(*crowd.pids, *([daemon.process.pid] if daemon else []))
        print(f"  {name:<38}{rate:>12,.0f}{memory / 1e6:>12,.0f} MB", flush=True)
        return np.concatenate(shares)

    print(f"\n{PROCESSES} processes embed sentences with {MINILM}\n\n  {'':<38}{'sentences/s':>12}{'memory (PSS)':>15}")
    own = run("each with its own onnxruntime session", None)
    with Daemon() as daemon:
        vectors = run("through one cotile daemon", daemon)
        merged = run("the same, with batching", daemon, batching=True)
    errors = [abs(found - own).max() for found in (vectors, merged)]
    print(f"\nLargest difference from in-process: {errors[0]:.1g}, and {errors[1]:.1g} with batching.")
    print("\nThe nearest pairs, by the daemon's embeddings:")
    pairs = sorted(
        itertools.combinations(range(len(SENTENCES)), 2), key=lambda pair: -vectors[pair[0]] @ vectors[pair[1]]
    )
    for one, other in pairs[:6]:
        print(f"  {vectors[one] @ vectors[other]:.2f}  {SENTENCES[one]:<48}{SENTENCES[other]}")
    if not max(errors) < 1e-4:
        sys.exit("The daemon's embeddings differ from the in-process ones.")


if __name__ == "__main__":
    work() if sys.argv[1:] == ["work"] else main()
