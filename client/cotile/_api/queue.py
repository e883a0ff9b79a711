"""Queues of runs and launches."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar

from cotile._api.buffer import Buffer, BufferBase
from cotile._api.event import Event, EventBase, raised, wait_for
from cotile._api.handle import ModelHandle
from cotile._api.model import Model, ModelBase, names
from cotile._api.program import Kernel, fingerprint
from cotile._transport.calls import Pending
from cotile._transport.connection import Connection
from cotile._transport.deadline import Deadline
from cotile._transport.encoding import decode_outputs, encode_run
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile._transport.worker import RunSpec, WorkerConnection
from cotile_proto.errors import Cancelled, DependencyFailed, DeviceLost, InvalidArgument
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.service_pb2 import Request

E = TypeVar("E", bound=EventBase)

_LAUNCHES_KEPT = 256
_FAILURES_KEPT = 1024
_SWEEP = 64


class QueueBase(Generic[E]):
    """What the plain and the asyncio queue share."""

    _event_type: type[E]
    _buffer_type: type[BufferBase]

    def __init__(self, connection: Connection, worker: WorkerConnection, handle: int, *, batched: bool) -> None:
        self._connection, self._worker, self._handle = connection, worker, handle
        post = worker.calls.post
        #: What waiting does first. It must not keep the queue alive.
        self._flush = partial(post, Request(flush=pb.Flush(queue=handle))) if batched else _nothing
        self._finalizer = weakref.finalize(self, post, Request(close_queue=pb.CloseQueue(queue=handle)))
        self._finalizer.atexit = False
        #: What `synchronize` has to wait for, and the failures that it may have to tell of.
        #: Not their events, which would keep buffers from being collected.
        self._work: deque[Pending] = deque()
        self._failed: list[Pending] = []
        self._sweep_at = _SWEEP
        #: Encoded launches, by their arguments.
        self._launches: dict[Hashable, bytes] = {}

    def flush(self) -> None:
        """Releases the work that a batched queue has gathered."""
        self._check_open()
        self._flush()

    async def _run(
        self,
        model: ModelBase,
        inputs: Mapping[str, Any],
        into: Mapping[str, BufferBase] | None,
        after: Iterable[E],
        outputs: Iterable[str] | None,
        keep: Iterable[str],
        timeout: float | None,
        waiter: Waiter,
    ) -> E:
        if not isinstance(into, Mapping | None):
            raise InvalidArgument(f"`into` is a mapping from an output's name to a Buffer, not a {type(into).__name__}")
        worker, targets = self._check_open(), dict(into or {})
        if not isinstance(model, ModelBase) or model._handle.connection is not self._connection:
            raise InvalidArgument("the model is not one that this queue's client loaded")
        if model._handle.worker is not worker:
            await self._restore(model._handle, waiter)
        await worker.calls.wait_for_credit(waiter)
        spec = RunSpec(model._handle.info, names(outputs), names(keep), self._buffer_type)
        spec, packer = spec._replace(timeout=Deadline(timeout).timeout), worker.packer()
        request = encode_run(worker, spec, inputs, packer, targets).request
        if failed := self._order(request.run.submission, after):
            return failed
        pending = await worker.calls.submit(request.SerializeToString(), packer, waiter)
        if targets:
            worker.add_writer(pending, targets.values())
        event = self._event(pending, lambda: decode_outputs(worker, spec, pending.reply, pending.tensors, targets))
        if spec.keep:  # The new buffers need an owner, even if nobody asks for the result.
            pending.when_done(event._decode_once)
        return event

    async def _launch(
        self,
        kernel: Kernel,
        global_range: Any,
        arguments: Sequence[Any],
        local: Any,
        after: Iterable[E],
        waiter: Waiter,
    ) -> E:
        worker = self._check_open()
        if not isinstance(kernel, Kernel) or kernel._handle.connection is not self._connection:
            raise InvalidArgument("the kernel is not from a program that this queue's client built")
        if kernel._handle.worker is not worker:
            await self._restore(kernel._handle, waiter)
        if not isinstance(arguments, (list, tuple)):
            raise InvalidArgument(f"a kernel's arguments are a list, not a {type(arguments).__name__}")
        await worker.calls.wait_for_credit(waiter)
        key = (
            kernel._handle.number,
            kernel.name,
            repr((global_range, local)),
            not self._connection.exclusive,
            *fingerprint(arguments, worker),
        )
        if after or not (body := self._launches.get(key)):
            request = Request(launch=kernel._encode(worker, global_range, local, arguments))
            if failed := self._order(request.launch.submission, after):
                return failed
            body = request.SerializeToString()
            if not after:
                if len(self._launches) >= _LAUNCHES_KEPT:
                    self._launches.clear()
                self._launches[key] = body
        return self._event(await worker.calls.submit(body, None, waiter))

    async def _restore(self, handle: ModelHandle, waiter: Waiter) -> None:
        """Loads a model on the queue's worker, if that is still the present one."""
        await handle.restore(waiter)
        self._worker.calls.check()

    async def _synchronize(self, waiter: Waiter) -> None:
        if self._finalizer.alive:
            self._worker.calls.check()
        await wait_for(list(self._work.copy()), self._flush, waiter)
        self._raise_first()

    async def _close(self, waiter: Waiter) -> None:
        with suppress(DeviceLost):
            if self._finalizer.detach():
                await waiter.until(self._worker.calls.start(Request(close_queue=pb.CloseQueue(queue=self._handle))))

    async def _leave(self, waiter: Waiter, *, failed: bool) -> None:
        """Ends a `with` block. If the block failed, or the wait is given up, the work is cancelled."""
        try:
            if failed:
                self._cancel_all()
            await self._close(waiter)
        except BaseException:
            self._cancel_all()
            raise
        if not failed:
            self._raise_first()

    def _cancel_all(self) -> None:
        for pending in self._work.copy():
            pending.cancel()

    def _check_open(self) -> WorkerConnection:
        if not self._finalizer.alive:
            raise InvalidArgument("the queue is closed")
        self._worker.calls.check()
        return self._worker

    def _order(self, submission: pb.Submission, after: Iterable[E]) -> E | None:
        """Puts a submission in this queue, after those events. Returns a failed event if one of them has failed."""
        calls = self._worker.calls
        submission.queue, submission.alone = self._handle, bool(self._connection.exclusive)
        for event in after if isinstance(after, Iterable) else [after] if after else ():
            if not isinstance(event, EventBase) or event._pending.calls is not calls:
                if isinstance(event, EventBase):
                    event._pending.calls.check()
                raise InvalidArgument("`after` takes events of this queue's client")
            if not event.done():
                submission.after.append(event._pending.id)
            elif cause := event._pending.error:
                failed = Pending(calls, 0)
                failed.done, failed.error = True, DependencyFailed.because(cause)
                return self._event(failed)
        return None

    def _event(self, pending: Pending, decode: Callable[[], Any] = dict) -> E:
        if len(self._work) >= self._sweep_at or (decode is not dict and self._work):
            self._prune()  # A run's reply may be large, so it is not left lying.
        self._work.append(pending)
        return self._event_type(pending, self._flush, self._connection, decode)

    def _prune(self) -> None:
        """Drops what has ended: from the front, and at times from behind slow work too."""
        work = self._work
        with self._worker.calls.reading:
            ended = []
            while work and work[0].done:
                ended.append(work.popleft())
            if len(work) >= self._sweep_at:
                for pending in [pending for pending in work.copy() if pending.done]:
                    work.remove(pending)
                    ended.append(pending)
                self._sweep_at = len(work) + _SWEEP
            if failed := [pending for pending in ended if pending.error and not isinstance(pending.error, Cancelled)]:
                self._failed = [pending for pending in self._failed + failed if pending not in raised][:_FAILURES_KEPT]

    def _raise_first(self) -> None:
        self._prune()
        failed, self._failed = self._failed, []
        for pending in failed:
            if pending not in raised:
                pending.outcome()


class Queue(QueueBase[Event]):
    """From `Client.queue`. Submitting returns at once, unless the client has used up its credits."""

    _event_type, _buffer_type = Event, Buffer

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
        """Submits a run. Inputs are Buffers, or arrays, which are copied before this returns.

        Outputs go to the Buffers in `into`, stay on the device in new ones if named in `keep`, and
        otherwise come with the event's result. Past `timeout` the run is dropped or stopped.
        """
        return finish(self._run(model, inputs, into, after, outputs, keep, timeout, FOREVER))

    def launch(
        self,
        kernel: Kernel,
        global_range: int | Sequence[int],
        arguments: Sequence[Any],
        local: int | Sequence[int] | None = None,
        after: Iterable[Event] = (),
    ) -> Event:
        """Submits a kernel. Ranges are in OpenCL's order. Arguments are Buffers, numbers and LocalMemory."""
        return finish(self._launch(kernel, global_range, arguments, local, after, FOREVER))

    def synchronize(self, timeout: float | None = None) -> None:
        """Flushes, and waits for all the work so far. Raises the first failure that no `wait` has raised."""
        finish(self._synchronize(Waiter(timeout)))

    def close(self) -> None:
        """Flushes, and returns when the queue's work has ended."""
        finish(self._close(FOREVER))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        finish(self._leave(FOREVER, failed=bool(kind)))


def _nothing() -> None:
    pass
