"""Kernel launches. A turn's launches go to the driver's queue together, and are waited for once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import checks
from cotile_proto.text import listed
from cotile_proto.v1.tile_pb2 import Launch
from cotiled.drivers.base import KernelArgument, LocalMemory, Stream
from cotiled.tile.memory.allocator import Buffer
from cotiled.tile.scheduling.executor import client_error_or_exit
from cotiled.tile.scheduling.queues import BATCH_SIZE, Queue
from cotiled.tile.scheduling.task import Task

if TYPE_CHECKING:
    from cotiled.tile.server.channel import Channel
    from cotiled.tile.server.client import Client

#: A turn holds about this much of a client's launches. Once with the driver, they cannot be cancelled.
_TURN_SECONDS = 0.004


class BoundLaunch:
    """A Launch message, checked against the kernel's signature. A repeated message reuses it."""

    footprint = 0

    def __init__(self, client: Client, message: Launch) -> None:
        self.grant = client.grant(message.program)
        model = self.grant.model
        if model.program is None or message.kernel not in model.kernels:
            raise InvalidArgument(f"there is no kernel {message.kernel!r}; the program has {listed(model.kernels)}")
        checks.check_launch(model.kernels[message.kernel], message)
        self.buffers: list[Buffer] = []
        arguments = [self._argument(client, argument) for argument in message.arguments]
        wide, local = tuple(message.global_range), tuple(message.local_range)
        self.launch = model.program.prepare(message.kernel, wide, local, arguments)
        # An integer argument is often a loop's count, so launches are timed by its order of magnitude.
        scale = [int(value).bit_length() for value in arguments if isinstance(value, np.integer)]
        self.cost = model.cost((message.kernel, wide, *scale))

    def _argument(self, client: Client, argument: Launch.Argument) -> KernelArgument:
        if argument.HasField("buffer"):
            self.buffers.append(client.buffer(argument.buffer))
            return self.buffers[-1].memory
        if argument.local_bytes:
            return LocalMemory(argument.local_bytes)
        data = argument.integer or argument.floating
        scalar: np.generic = np.frombuffer(data, f"<{'u' if argument.integer else 'f'}{len(data)}")[0]
        return scalar


class LaunchTask(Task):
    def __init__(
        self, client: Client, channel: Channel, request: int, bound: BoundLaunch, queue: Queue, stream: Stream
    ) -> None:
        self.client, self.channel, self.request, self.cost = client, channel, request, bound.cost
        self._bound, self._stream, self.buffers = bound, stream, bound.buffers
        self.counters, self.group = bound.grant.model.counters, queue
        self.share = max(bound.cost.seconds / _TURN_SECONDS, 1 / BATCH_SIZE)

    def execute(self, dispatch: Sequence[Task], wide: bool) -> None:
        events, submit = [], self._stream.submit
        for task in cast("Sequence[LaunchTask]", dispatch):
            try:
                events.append(submit(task._bound.launch))
            except Exception as error:
                task.error = client_error_or_exit(error)
        if events:
            self._stream.wait(events)
