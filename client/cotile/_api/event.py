"""The outcome of work in a queue."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cotile._transport.calls import Pending
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile_proto.errors import DeviceLost, Timeout
from cotile_proto.v1.service_pb2 import Cancel, Request

#: The failures that have been raised to the caller, and that `Queue.synchronize` need not raise again.
raised: "weakref.WeakSet[Pending]" = weakref.WeakSet()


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

    _results: dict[str, Any] | None = None

    def __init__(
        self, pending: Pending, flush: Callable[[], object], owner: object, decode: Callable[[], Any] = dict
    ) -> None:
        """`owner` is the client's connection, which the event keeps open."""
        self._pending, self._flush, self._owner, self._decode = pending, flush, owner, decode

    def done(self) -> bool:
        """Whether it has ended, well or not. This neither waits nor flushes."""
        return self._pending.done

    async def _wait(self, waiter: Waiter) -> None:
        await wait_for([self._pending], self._flush, waiter)
        if self._pending.error:
            raised.add(self._pending)
            self._pending.outcome()

    async def _result(self, waiter: Waiter) -> dict[str, Any]:
        await self._wait(waiter)
        return self._decode_once()

    async def _shapes(self, waiter: Waiter) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in (await self._result(waiter)).items() if hasattr(value, "shape")}

    async def _cancel(self, waiter: Waiter) -> bool:
        with suppress(DeviceLost):
            if not self.done():
                answer = self._pending.calls.start(Request(cancel=Cancel(request=self._pending.id)))
                await waiter.until(answer)
                return bool(answer.outcome().handle.handle)
        return False

    def _decode_once(self) -> dict[str, Any]:
        with self._pending.calls.reading:
            if self._results is None:
                self._results, self._decode = self._decode(), dict
        return self._results


class Event(EventBase):
    """From `Queue.run` or `Queue.launch`. A failed event stays failed."""

    def wait(self, timeout: float | None = None) -> None:
        """Flushes its queue, waits, and raises what it failed with. After a Timeout the work goes on."""
        finish(self._wait(Waiter(timeout)))

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits, and returns the outputs by name. Those on the device are Buffers of their real shape."""
        return finish(self._result(Waiter(timeout)))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The real shape of each tensor output. This waits."""
        return finish(self._shapes(FOREVER))

    def cancel(self) -> bool:
        """Takes queued work out, or stops a run. True means that the event fails; False, that it is too late."""
        return finish(self._cancel(FOREVER))
