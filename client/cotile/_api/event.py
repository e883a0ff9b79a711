"""The outcome of work in a queue."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from cotile._transport.calls import Pending
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile_proto.errors import DeviceLost, InvalidArgument, Timeout, Unsupported
from cotile_proto.v1.service_pb2 import Cancel, Request

#: The failures that have been raised to the caller, and that `Queue.synchronize` need not raise again.
raised: "weakref.WeakSet[Pending]" = weakref.WeakSet()


@dataclass(frozen=True)
class Timing:
    """From `Event.timing`."""

    #: From the work's arrival at the tile to its start.
    queued_seconds: float
    #: By the device's clock, where it has one.
    run_seconds: float


async def wait_for(work: Sequence[Pending], flush: Callable[[], object], waiter: Waiter) -> None:
    """Waits for the work to end, well or not. After a time-out it goes on; giving up otherwise cancels it."""
    try:
        for pending in reversed(work):  # In order, the last ends last, and one wake-up does for all.
            if not pending.done:
                flush()
                await waiter.until(pending)
    except Timeout:
        raise
    except BaseException:
        for pending in work:
            pending.cancel()
        raise


class EventBase:
    """What the plain and the asyncio event share."""

    _results: Any = None

    def __init__(
        self, pending: Pending, flush: Callable[[], object], owner: object, decode: Callable[[], Any] = dict
    ) -> None:
        """`owner` is the client's connection, which the event keeps open."""
        self._pending, self._flush, self._owner, self._decode = pending, flush, owner, decode

    def __copy__(self) -> Self:
        """A second one would decode the reply again, and own the kept outputs twice."""
        return self

    def done(self) -> bool:
        """Whether it has ended, well or not. This neither waits nor flushes."""
        return self._pending.done

    async def _wait(self, waiter: Waiter) -> None:
        await wait_for([self._pending], self._flush, waiter)
        if self._pending.error:
            raised.add(self._pending)
            self._pending.outcome()

    async def _result(self, waiter: Waiter) -> Any:
        await self._wait(waiter)
        return self._decode_once()

    async def _shapes(self, waiter: Waiter) -> dict[str, tuple[int, ...]]:
        outputs = result if isinstance(result := await self._result(waiter), dict) else {}
        return {name: value.shape for name, value in outputs.items() if hasattr(value, "shape")}

    def _timing(self) -> Timing:
        if not self.done():
            raise InvalidArgument("the work has not ended, and so has no timing yet; wait for it first")
        if not (reply := self._pending.outcome()).timings:
            raise Unsupported("the daemon is too old to time work; restart it with this version of cotile")
        index = 2 * [reply.id, *reply.also].index(self._pending.id)
        return Timing(*reply.timings[index : index + 2])

    async def _cancel(self, waiter: Waiter) -> bool:
        with suppress(DeviceLost):
            if not self.done():
                answer = self._pending.calls.start(Request(cancel=Cancel(request=self._pending.id)))
                await waiter.until(answer)
                return bool(answer.outcome().handle.handle)
        return False

    def _decode_once(self) -> Any:
        with self._pending.calls.reading:
            if self._results is None:
                self._results, self._decode = self._decode(), dict
        return self._results


class Event(EventBase):
    """From each submission to a `Queue`. A failed event stays failed."""

    def wait(self, timeout: float | None = None) -> None:
        """Flushes its queue, waits, and raises what it failed with. After a Timeout the work goes on."""
        finish(self._wait(Waiter(timeout)))

    def result(self, timeout: float | None = None) -> Any:
        """Waits, and returns a read's array, or a run's outputs by name: on the device, Buffers of their real shape."""
        return finish(self._result(Waiter(timeout)))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The real shape of each tensor output. This waits."""
        return finish(self._shapes(FOREVER))

    @property
    def timing(self) -> Timing:
        """How long the work waited and ran. This waits."""
        self.wait()
        return self._timing()

    def cancel(self) -> bool:
        """Takes queued work out, or stops it. True means that the event fails; False, that it is too late."""
        return finish(self._cancel(FOREVER))
