"""Queues of runs and launches."""

import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from cotile._api import tensors
from cotile._api.buffer import Buffer
from cotile._api.event import Event, told
from cotile._api.model import Model
from cotile._api.program import Kernel, fingerprint
from cotile._transport.calls import Deadline, Pending
from cotile._transport.connection import Connection
from cotile._transport.link import WorkerConnection
from cotile_proto.errors import Cancelled, DependencyFailed, DeviceLost, InvalidArgument, Timeout
from cotile_proto.tensors import checks
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.service_pb2 import Request

_LAUNCHES_KEPT = 256
_FAILURES_KEPT = 1024
_SWEEP = 64


class Queue:
    """From `Client.queue`. Submitting returns at once, unless the client has used up its credits."""

    def __init__(self, connection: Connection, tile: WorkerConnection, handle: int, *, batched: bool) -> None:
        self._connection, self._tile, self._handle = connection, tile, handle
        self._flush_request = Request(flush=pb.Flush(queue=handle))
        #: What waiting does first. It must not keep the queue alive.
        self._let_go = partial(tile.calls.post, self._flush_request) if batched else _nothing
        self._collect = weakref.finalize(self, tile.calls.post, Request(close_queue=pb.CloseQueue(queue=handle)))
        self._collect.atexit = False
        #: What `synchronize` has to wait for, and the failures that it may have to tell of.
        #: Not their Events, which would keep buffers from being collected.
        self._work: deque[Pending] = deque()
        self._failed: list[Pending] = []
        self._sweep_at = _SWEEP
        self._launches: dict[Hashable, bytes] = {}

    def run(
        self,
        model: Model,
        inputs: Mapping[str, Any],
        into: Mapping[str, Buffer] | None = None,
        after: Iterable[Event] = (),
        *,
        outputs: Iterable[str] | None = None,
        keep: Iterable[str] = (),
        timeout: float | None = None,
    ) -> Event:
        """Inputs are Buffers, or arrays, which are copied before this returns.

        Outputs go to the Buffers in `into`, stay on the device in new ones if named in `keep`, and
        otherwise come with the event's result. Past `timeout` the run is dropped or stopped.
        """
        if not isinstance(into, Mapping | None):
            raise InvalidArgument(f"`into` is a mapping from an output's name to a Buffer, not a {type(into).__name__}")
        tile, into = self._open(), dict(into or {})
        if not isinstance(model, Model) or model._handle.connection is not self._connection:
            raise InvalidArgument("the model is not one that this queue's client loaded")
        model._handle.on(tile)
        form = model._handle.form
        contract, wanted, kept = form.contract, tensors.names(outputs or ()), tensors.names(keep)
        values, shapes = tensors.checked_inputs(contract, inputs, wanted, tile)
        checks.check_stays(contract, wanted or list(contract.outputs), list(into), kept)
        request, packer = Request(run=pb.Run(model=form.handle, outputs=wanted, keep=kept)), tile.packer()
        for name, buffer in into.items():
            if not isinstance(buffer, Buffer):
                raise InvalidArgument(f"into[{name!r}] is a {type(buffer).__name__}, expected a Buffer")
            buffer._check(tile)
            checks.check_type(f"the buffer for output {name!r}", contract.outputs[name].type, buffer)
            if (shape := contract.exact(name, shapes)) is not None:
                checks.check_fit(name, shape, buffer, buffer._dense)
            buffer._describe(request.run.into.add(name=name).tensor)
        for name, value in values.items():
            tensors.write(request.run.inputs.add(name=name), value, packer)
        if doomed := self._fill(request.run.submission, after, timeout):
            return doomed
        pending = tile.calls.submit(request.SerializeToString(), packer)
        for buffer in into.values():
            buffer._allocation.add_writer(pending)
        event = Event(pending, self._let_go, lambda: tensors.read_outputs(pending.reply, pending.tensors, tile, into))
        if kept:  # The new buffers need an owner, even if nobody asks for the result.
            pending.when_done(event._outputs)
        return self._note(event)

    def launch(
        self,
        kernel: Kernel,
        global_range: int | Sequence[int],
        arguments: Sequence[Any],
        local: int | Sequence[int] | None = None,
        after: Iterable[Event] = (),
    ) -> Event:
        """Ranges are in OpenCL's order. Arguments are Buffers, numbers and LocalMemory."""
        tile = self._open()
        if not isinstance(kernel, Kernel) or kernel._handle.connection is not self._connection:
            raise InvalidArgument("the kernel is not from a program that this queue's client built")
        kernel._handle.on(tile)
        if not isinstance(arguments, (list, tuple)):
            raise InvalidArgument(f"a kernel's arguments are a list, not a {type(arguments).__name__}")
        key = (
            kernel._handle.handle,
            kernel.name,
            repr((global_range, local)),
            not self._connection.alone,
            *fingerprint(arguments, tile),
        )
        if after or not (body := self._launches.get(key)):
            request = Request(launch=kernel._launch(tile, global_range, local, arguments))
            if doomed := self._fill(request.launch.submission, after, None):
                return doomed
            body = request.SerializeToString()
            if not after:
                if len(self._launches) >= _LAUNCHES_KEPT:
                    self._launches.clear()
                self._launches[key] = body
        return self._note(Event(tile.calls.submit(body), self._let_go))

    def flush(self) -> None:
        """Lets the work that a batched queue has gathered go."""
        self._open()
        self._let_go()

    def synchronize(self, timeout: float | None = None) -> None:
        """Flushes, and waits for all the work so far. Raises the first failure that no `wait` has raised."""
        deadline, events = Deadline(timeout), self._unsettled()
        try:
            for event in reversed(events):  # In order, the last ends last, and one wake-up does for all.
                event._settle(deadline)
        except Timeout:
            raise
        except BaseException:  # Ctrl-C.
            for event in events:
                event._pending.abandon()
            raise
        self._raise_first()

    def close(self) -> None:
        """Flushes, and returns when the queue's work has ended."""
        if pending := self._start_close():
            pending.settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            for pending in self._work.copy():
                if not pending.done:
                    pending.abandon()
        self.close()
        if not kind:
            self._raise_first()

    def _start_close(self) -> Pending | None:
        with suppress(DeviceLost):
            if self._collect.detach():
                return self._tile.calls.start(Request(close_queue=pb.CloseQueue(queue=self._handle)))
        return None

    def _open(self) -> WorkerConnection:
        if not self._collect.alive:
            raise InvalidArgument("the queue is closed")
        self._tile.calls.check()
        return self._tile

    def _fill(self, submission: pb.Submission, after: Iterable[Event], timeout: float | None) -> Event | None:
        """Returns a failed event if a dependency is known to have failed."""
        submission.queue, submission.alone = self._handle, bool(self._connection.alone)
        if (left := Deadline(timeout).left()) is not None:
            submission.timeout_seconds = left or 1e-9
        for event in after if isinstance(after, Iterable) else [after] if after else ():
            if not isinstance(event, Event) or event._pending.calls is not self._tile.calls:
                if isinstance(event, Event):
                    event._pending.calls.check()
                raise InvalidArgument("`after` takes events of this queue's client")
            if not event.done():
                submission.after.append(event._pending.id)
            elif cause := event._pending.error:
                failed = Pending(self._tile.calls, 0)
                failed.done, failed.error = True, DependencyFailed.because(cause)
                return self._note(Event(failed, _nothing))
        return None

    def _note(self, event: Event) -> Event:
        if len(self._work) >= self._sweep_at or (event._read is not dict and self._work):
            self._prune()  # A run's reply may be large, so it is not left lying.
        self._work.append(event._pending)
        return event

    def _prune(self) -> None:
        """Drops what has ended: from the front, and at times from behind slow work too."""
        work = self._work
        with self._tile.calls.reading:
            ended = []
            while work and work[0].done:
                ended.append(work.popleft())
            if len(work) >= self._sweep_at:
                for pending in [pending for pending in work.copy() if pending.done]:
                    work.remove(pending)
                    ended.append(pending)
                self._sweep_at = len(work) + _SWEEP
            if failed := [pending for pending in ended if pending.error and not isinstance(pending.error, Cancelled)]:
                self._failed = [pending for pending in self._failed + failed if pending not in told][:_FAILURES_KEPT]

    def _unsettled(self) -> list[Event]:
        if self._collect.alive:
            self._tile.calls.check()
        return [Event(pending, self._let_go) for pending in self._work.copy()]

    def _raise_first(self) -> None:
        self._prune()
        failed, self._failed = self._failed, []
        for pending in failed:
            if pending not in told:
                pending.outcome()


def _nothing() -> None:
    pass
