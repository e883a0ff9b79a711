"""Buffers, queues and events on an event loop. Each wraps the plain one, and does only its waiting otherwise."""

import asyncio
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

import cotile
from cotile._api.handle import ModelHandle
from cotile._transport.calls import NEVER, Deadline
from cotile.aio._waits import Context, answer, settled, within
from cotile_proto.errors import DeviceLost

if TYPE_CHECKING:
    from cotile.aio._model import Model


def _plain(value: Any) -> Any:
    return value._plain if isinstance(value, Buffer | Event) else value


def unwrapped(values: Any) -> Any:
    """What is neither a mapping nor a sequence is left for the plain SDK to refuse."""
    if isinstance(values, Mapping):
        return {name: _plain(value) for name, value in values.items()}
    return list(map(_plain, values)) if isinstance(values, list | tuple) else values


def _events(after: "Iterable[Event] | Event") -> list[Any]:
    return list(map(_plain, [after] if isinstance(after, Event) else after or ()))


def wrapped(context: Context, results: dict[str, Any]) -> dict[str, Any]:
    return {
        name: Buffer(context, value) if isinstance(value, cotile.Buffer) else value for name, value in results.items()
    }


async def await_writers(inputs: Any) -> bool:
    """Waits for the queued runs that fill a plain run's inputs. Returns whether any input is a buffer."""
    values = inputs.values() if isinstance(inputs, dict) else ()
    buffers = [value for value in values if isinstance(value, cotile.Buffer)]
    for buffer in buffers:
        for writer in buffer._flush_writers():
            await settled(writer)
    return bool(buffers)


class Buffer:
    """As `cotile.Buffer`."""

    def __init__(self, context: Context, buffer: cotile.Buffer) -> None:
        self._context, self._plain = context, buffer
        self.shape: tuple[int, ...] = buffer.shape
        self.dtype: np.dtype[Any] = buffer.dtype
        self.strides, self.offset, self.nbytes = buffer.strides, buffer.offset, buffer.nbytes

    def view(
        self,
        shape: int | Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        dtype: DTypeLike | None = None,
    ) -> "Buffer":
        return Buffer(self._context, self._plain.view(shape, strides, offset, dtype))

    def __getitem__(self, index: Any) -> "Buffer":
        return Buffer(self._context, self._plain[index])

    @property
    def T(self) -> "Buffer":
        return Buffer(self._context, self._plain.T)

    async def read(self, timeout: float | None = None) -> NDArray[Any]:
        async with within(Deadline(timeout)):
            await self._context.turns.credit(self._plain._allocation.tile.calls)
            await answer(pending := self._plain._start_read(NEVER))
        return self._plain._finish_read(pending)

    async def write(self, data: ArrayLike, timeout: float | None = None) -> None:
        async with within(Deadline(timeout)):
            await self._context.turns.credit(self._plain._allocation.tile.calls)
            await answer(self._plain._start_write(data, NEVER))

    async def free(self) -> None:
        """Cancelling it ends the wait; the memory is freed all the same."""
        if pending := self._plain._start_free():
            await settled(pending)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._plain._allocation.collect.alive:
            await self.free()

    def __repr__(self) -> str:
        return repr(self._plain).replace("cotile.", "cotile.aio.", 1)


class Event:
    """As `cotile.Event`. Awaiting it gives its result."""

    def __init__(self, context: Context, event: cotile.Event) -> None:
        self._context, self._plain = context, event

    def done(self) -> bool:
        return self._plain.done()

    async def wait(self, timeout: float | None = None) -> None:
        """After a Timeout the work goes on. Cancelling the task cancels it."""
        await _settle([self._plain], timeout)
        self._plain._raise()

    async def result(self, timeout: float | None = None) -> dict[str, Any]:
        await self.wait(timeout)
        return wrapped(self._context, self._plain._outputs())

    async def shapes(self) -> dict[str, tuple[int, ...]]:
        await self.wait()
        return self._plain.shapes

    async def cancel(self) -> bool:
        with suppress(DeviceLost):
            if not self.done():
                await settled(pending := self._plain._start_cancel())
                return bool(pending.outcome().handle.handle)
        return False

    def __await__(self) -> Generator[Any, None, dict[str, Any]]:
        return self.result().__await__()


async def _settle(events: list[cotile.Event], timeout: float | None) -> None:
    try:
        async with within(Deadline(timeout)):
            for event in reversed(events):  # In order, the last ends last, and one wake-up does for all.
                if not event.done():
                    event._flush()
                    await settled(event._pending)
    except asyncio.CancelledError:
        _abandon(events)
        raise


def _abandon(events: list[cotile.Event]) -> None:
    for event in events:
        if not event.done():
            event._pending.abandon()


class Queue:
    """As `cotile.Queue`. Submitting is awaited, because it waits when the client has used up its credits."""

    def __init__(self, context: Context, queue: cotile.Queue) -> None:
        self._context, self._plain = context, queue

    async def run(
        self,
        model: "Model",
        inputs: Mapping[str, Any],
        into: Mapping[str, Buffer] | None = None,
        after: Iterable[Event] = (),
        *,
        outputs: Iterable[str] | None = None,
        keep: Iterable[str] = (),
        timeout: float | None = None,
    ) -> Event:
        plain: Any = getattr(model, "_plain", model)
        await self._turn(getattr(plain, "_held", None))
        event = self._plain.run(
            plain, unwrapped(inputs), unwrapped(into), _events(after), outputs=outputs, keep=keep, timeout=timeout
        )
        return Event(self._context, event)

    async def launch(
        self,
        kernel: cotile.Kernel,
        global_range: int | Sequence[int],
        arguments: Sequence[Any],
        local: int | Sequence[int] | None = None,
        after: Iterable[Event] = (),
    ) -> Event:
        await self._turn(getattr(kernel, "_held", None))
        return Event(
            self._context, self._plain.launch(kernel, global_range, unwrapped(arguments), local, _events(after))
        )

    async def _turn(self, held: ModelHandle | None) -> None:
        tile, turns = self._plain._open(), self._context.turns
        if held and held.connection is self._context.connection and held.tile is not tile:
            await turns.once(held, lambda: held.connection.persist(held.ready))
        await turns.credit(tile.calls)

    def flush(self) -> None:
        self._plain.flush()

    async def synchronize(self, timeout: float | None = None) -> None:
        await _settle(self._plain._unsettled(), timeout)
        self._plain._raise_first()

    async def close(self) -> None:
        if pending := self._plain._start_close():
            await settled(pending)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        events: list[cotile.Event] = []
        with suppress(DeviceLost):
            events = self._plain._unsettled()
        try:
            _abandon(events if kind else [])
            await self.close()
        except asyncio.CancelledError:
            _abandon(events)
            raise
        if not kind:
            self._plain._raise_first()
