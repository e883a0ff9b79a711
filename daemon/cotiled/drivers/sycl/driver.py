"""The driver and its streams."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cotile_proto.errors import Unsupported
from cotile_proto.v1.model_pb2 import Device, Record
from cotiled.drivers.base import Driver, Memory, Program, Stream
from cotiled.drivers.sycl.context import Context, Queue
from cotiled.drivers.sycl.memory import CpuMemory, DeviceMemory
from cotiled.drivers.sycl.program import SyclProgram


class SyclDriver(Driver):
    # A slot mostly waits, so a few keep the device fed and let short work pass long work.
    slots = 4

    def __init__(self, device: Device) -> None:
        self._context = Context(device)
        self._memory = CpuMemory if device.type == "cpu" else DeviceMemory

    def allocate(self, size: int) -> Memory:
        return self._memory(self._context, size)

    def load(self, folder: Path, record: Record, seed: int | None = None) -> Program:
        if record.kind != Record.SPIRV:
            raise Unsupported(f"{self._context.name} runs kernels, not models; use an ort or openvino device")
        return SyclProgram(self._context, folder, record)

    def stream(self, in_order: bool) -> Stream:
        return (_InOrderStream if in_order else _OutOfOrderStream)(self._context)


def _submit(context: Context, queue: Queue, launch: Any) -> object:
    event = launch.function(launch.kernel, queue.ref, *launch.rest)
    if not event:
        raise context.refused(f"to launch {launch.name}, which may declare too much local memory")
    return event


class _InOrderStream(Stream):
    def __init__(self, context: Context) -> None:
        self._context, self._queue = context, Queue(context, in_order=True)

    def submit(self, launch: Any) -> object:
        return _submit(self._context, self._queue, launch)

    def wait(self, events: Sequence[Any]) -> None:
        if events:
            self._context.finish(events[-1])


class _OutOfOrderStream(Stream):
    """A stream with a queue for each thread. A runtime may run even an out-of-order queue's work serially."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queues: dict[int, Queue] = {}

    def submit(self, launch: Any) -> object:
        if not (queue := self._queues.get(thread := threading.get_ident())):
            queue = self._queues[thread] = Queue(self._context, in_order=False)
        return _submit(self._context, queue, launch)

    def wait(self, events: Sequence[Any]) -> None:
        # The last is likely to end last, so this thread sleeps once.
        for event in reversed(events):
            self._context.finish(event)
