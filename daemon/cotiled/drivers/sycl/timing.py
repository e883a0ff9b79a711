"""A program that times kernels for the tuner. It reads the arguments of `measure` as JSON.

The runtime reads its environment once in a process, and the device must be free again when the compile ends. So the
compile job does not open the device itself.
"""

import ctypes
import json
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from google.protobuf import json_format

from cotile_proto.errors import InvalidArgument, RunFailed
from cotile_proto.v1.model_pb2 import Device, Kernel, Record
from cotiled.config.settings import Settings
from cotiled.drivers.base import Operation, Program, Stream
from cotiled.drivers.sycl.runtime import open_driver

_PR_SET_PDEATHSIG = 1
#: A kernel's time is the least of so many launches, or of those that fit in these seconds.
_LAUNCHES, _SECONDS = 20, 0.05


def measure(
    device: str,
    settings: str,
    module: str,
    launches: Sequence[tuple[str, list[int], list[int], list[int]]],
    deadline: float,
    answer: str,
) -> None:
    """Writes each launch's seconds to the file `answer`. `deadline` is by the monotonic clock."""
    driver = open_driver(json_format.Parse(device, Device()), Settings.from_json(settings))
    record = Record(kind=Record.SPIRV, main=Path(module).name, kernels=[Kernel(name=each[0]) for each in launches])
    program, stream = driver.load(Path(module).parent, record), driver.stream(in_order=True)
    assert isinstance(program, Program)
    places = range(max(len(sizes) for *_, sizes in launches))
    blocks = [driver.allocate(max(sizes[place] for *_, sizes in launches if place < len(sizes))) for place in places]
    for block in blocks:
        block.zero()  # No number is then denormal.
    times = [math.inf] * len(launches)
    for index, (name, global_range, local_range, sizes) in enumerate(launches):
        with suppress(InvalidArgument, RunFailed):
            if time.monotonic() < deadline:
                times[index] = _seconds(program.prepare(name, global_range, local_range, blocks[: len(sizes)]), stream)
    Path(answer).write_text(json.dumps(times))


def _seconds(launch: Operation, stream: Stream) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _LAUNCHES and sum(times) < _SECONDS):
        began = time.perf_counter()
        stream.wait([stream.submit(launch)])
        times.append(time.perf_counter() - began)
    return min(times)


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    measure(**json.load(sys.stdin))
    os._exit(0)
