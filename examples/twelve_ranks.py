"""Twelve processes share one tile, as the ranks of an MPI job would. Each checks its own results.

    cotiled --lts &                              # optional: without a daemon, the first rank starts one
    python examples/twelve_ranks.py [DEVICE]     # sycl:cpu, or for example sycl:gpu.0

Each rank diffuses heat along a ring of its own, and allocates and frees a buffer at every step: the
pattern that faults on an LTS driver when ranks open the tile for themselves.
"""

import multiprocessing
import sys
from functools import partial

import numpy as np

import cotile

RANKS, CELLS, STEPS = 12, 4096, 20

SOURCE = """
kernel void diffuse(float rate, global const float *now, global float *next) {
    size_t i = get_global_id(0), n = get_global_size(0);
    next[i] = now[i] + rate * (now[(i + n - 1) % n] - 2 * now[i] + now[(i + 1) % n]);
}
"""


def run_rank(device: str, rank: int) -> str:
    rate = np.float32(0.02 * (rank + 1))
    expected = np.random.default_rng(rank).random(CELLS, np.float32)
    with cotile.connect(device=device) as client, client.queue() as queue:
        diffuse = client.build(SOURCE)["diffuse"]  # Compiled once, whichever rank asks first.
        heat = client.alloc(CELLS, "float32")
        heat.write(expected)
        for _ in range(STEPS):
            before, heat = heat, client.alloc(CELLS, "float32")
            queue.launch(diffuse, CELLS, [rate, before, heat])
            before.free()  # Safe, although the kernel may not have run yet.
            expected += rate * (np.roll(expected, 1) - 2 * expected + np.roll(expected, -1))
        np.testing.assert_allclose(heat.read(), expected, atol=1e-5)
        return f"rank {rank:2}: {STEPS} steps on {client.device} are right"


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else "sycl:cpu"
    with multiprocessing.get_context("fork").Pool(RANKS, maxtasksperchild=1) as ranks:
        print(*ranks.map(partial(run_rank, device), range(RANKS), chunksize=1), sep="\n")


if __name__ == "__main__":
    main()
