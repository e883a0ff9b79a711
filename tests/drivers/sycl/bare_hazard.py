"""Frees a buffer that a running kernel will write to by its address, on the bare driver.

    python -m tests.drivers.sycl.bare_hazard drain|no-drain

Exits with 0 only if the next allocations stayed clean: with 1 if one was corrupted, or by a signal.
"""

import argparse
import sys

import numpy as np

from tests import kernels
from tests.drivers.sycl import bare

SIZE = 1 << 20
STEPS = 200_000_000


def stays_clean(drain: bool) -> bool:
    driver = bare.open_cpu()
    program = bare.load(driver, kernels.ADDRESS_OF + kernels.LATE_WRITE)
    stream = driver.stream(in_order=True)
    victim, out = driver.allocate(SIZE), driver.allocate(8)
    stream.wait([stream.submit(program.prepare("address_of", [1], [], [victim, out]))])
    [address] = bare.download(out, np.uint64)

    late = stream.submit(program.prepare("late_write", [1], [], [np.uint64(STEPS), address, np.uint64(SIZE)]))
    if drain:
        stream.wait([late])
    victim.free()
    successors = [driver.allocate(SIZE) for _ in range(4)]
    for memory in successors:
        memory.zero()
    stream.wait([late])
    return not any(bare.download(memory, np.uint8).any() for memory in successors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["drain", "no-drain"])
    clean = stays_clean(parser.parse_args().mode == "drain")
    print("clean" if clean else "corrupted")
    sys.exit(0 if clean else 1)
