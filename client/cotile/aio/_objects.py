"""Models, buffers, queues and events on an event loop. Each method awaits what its plain twin blocks on."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from cotile._api.buffer import BufferBase
from cotile._api.command_list import CommandList
from cotile._api.commands import Sizes
from cotile._api.event import EventBase, Timing
from cotile._api.model import ModelBase
from cotile._api.program import Kernel
from cotile._api.queue_base import QueueBase
from cotile.aio._waiter import UNTIMED, LoopWaiter


class Buffer(BufferBase):
    """As `cotile.Buffer`."""

    async def read(self, timeout: float | None = None) -> NDArray[Any]:
        return await self._read(LoopWaiter(timeout))

    async def write(self, data: ArrayLike, timeout: float | None = None) -> None:
        await self._write(data, LoopWaiter(timeout))

    async def share(self, name: str, writable: bool = False) -> None:
        await self._share(name, writable, UNTIMED)

    async def free(self) -> None:
        """Frees the memory. Cancelling this ends the wait, and the memory is freed all the same."""
        await self._free(UNTIMED)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._allocation.unfreed:
            await self.free()


class Model(ModelBase):
    """As `cotile.Model`."""

    _buffer_type = Buffer

    async def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        *,
        keep: Iterable[str] = (),
    ) -> dict[str, Any]:
        """Returns the outputs by name. The inputs must stay as they are until this returns."""
        return await self._run(inputs, outputs, keep, UNTIMED if timeout is None else LoopWaiter(timeout))

    async def close(self) -> None:
        self._handle.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Event(EventBase):
    """As `cotile.Event`. Awaiting it gives its result."""

    async def wait(self, timeout: float | None = None) -> None:
        """Waits for the work, and raises its failure. After a Timeout it goes on; cancelling the task cancels it."""
        await self._wait(LoopWaiter(timeout))

    async def result(self, timeout: float | None = None) -> Any:
        return await self._result(LoopWaiter(timeout))

    async def shapes(self) -> dict[str, tuple[int, ...]]:
        return await self._shapes(UNTIMED)

    @property
    def timing(self) -> Timing:
        """How long the work waited and ran. This does not wait, so await the event first."""
        return self._timing()

    async def cancel(self) -> bool:
        return await self._cancel(UNTIMED)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.result().__await__()


class Queue(QueueBase[Event]):
    """As `cotile.Queue`. Submitting is awaited, because it waits when the client has used up its credits."""

    _event_type, _buffer_type = Event, Buffer

    async def run(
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
        return await self._run(model, inputs, into, after, outputs, keep, timeout, UNTIMED)

    async def launch(
        self,
        kernel: Kernel,
        global_range: Sizes,
        arguments: Sequence[Any],
        local: Sizes | None = None,
        after: Iterable[Event] = (),
        offset: Sizes | None = None,
    ) -> Event:
        return await self._launch(kernel, (global_range, local, offset), arguments, after, UNTIMED)

    async def copy(self, destination: Buffer, source: Buffer, after: Iterable[Event] = ()) -> Event:
        return await self._copy(destination, source, after, UNTIMED)

    async def fill(self, buffer: Buffer, value: Any, after: Iterable[Event] = ()) -> Event:
        return await self._fill(buffer, value, after, UNTIMED)

    async def write(self, buffer: Buffer, array: ArrayLike, after: Iterable[Event] = ()) -> Event:
        return await self._write(buffer, array, after, UNTIMED)

    async def read(self, buffer: Buffer, after: Iterable[Event] = ()) -> Event:
        return await self._read(buffer, after, UNTIMED)

    async def submit(
        self,
        commands: CommandList,
        parameters: Mapping[str, Any] | None = None,
        repeat: int = 1,
        after: Iterable[Event] = (),
    ) -> Event:
        return await self._submit(commands, parameters, repeat, after, UNTIMED)

    async def synchronize(self, timeout: float | None = None) -> None:
        await self._synchronize(LoopWaiter(timeout))

    async def close(self) -> None:
        await self._close(UNTIMED)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._leave(UNTIMED, failed=bool(kind))
