"""The converter processes, which start when they are needed and end when they have been idle."""

import asyncio
import mmap
from collections.abc import Sequence
from itertools import accumulate
from weakref import WeakValueDictionary

from cotile_proto.errors import Error, LimitExceeded
from cotile_proto.ipc import descriptors
from cotile_proto.text import format_size
from cotile_proto.v1.internal_pb2 import Command, Convert
from cotiled import host
from cotiled.config.settings import LiveSettings
from cotiled.front.kserve import copying
from cotiled.front.kserve.copying import Data
from cotiled.front.kserve.forms import protobuf
from cotiled.front.kserve.tensors import InferRequest, TooLarge
from cotiled.front.supervisor.process import ChildProcess, ProcessEnded

#: The front itself decodes this many bytes of a request, which takes it a few milliseconds at most.
DECODED_IN_PLACE = 64 << 10
#: What a converted request may take apart from its tensors' data.
_LONGEST_HEAD = 512 << 10
#: Longer messages are converted one at a time, and shorter ones never wait for them.
_LONG = 4 << 20
_IDLE = 30.0


class _Slots:
    """A number of slots. Only that many of one sender's requests wait for them, so others do not wait behind it."""

    def __init__(self, count: int) -> None:
        self._count, self.shared = count, asyncio.Semaphore(count)
        self._senders: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, sender: object) -> asyncio.Semaphore:
        return self._senders.setdefault(sender, asyncio.Semaphore(self._count))


class Converters:
    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        self._short, self._long = _Slots(min(max(host.usable_cores() // 2, 2), 8)), _Slots(1)
        self._idle: dict[ChildProcess, asyncio.TimerHandle] = {}

    async def read(self, sender: object, job: Convert, message: Data) -> InferRequest:
        if request := protobuf.read_within(_LONGEST_HEAD, await self.convert(sender, job, [message])):
            return request
        raise TooLarge(f"apart from its tensors' data, a request may take {format_size(_LONGEST_HEAD)}")

    async def convert(self, sender: object, job: Convert, message: Sequence[Data]) -> memoryview:
        """Cancelling this kills the process."""
        offsets = list(accumulate(map(len, message), initial=0))
        slots = self._long if offsets[-1] > _LONG else self._short
        async with slots.of(sender), slots.shared:
            with descriptors.explained(), await copying.to_file(zip(offsets, message, strict=False)) as file:
                try:
                    await self._call(Command(convert=job), file.fileno(), keep=slots is self._short)
                except ProcessEnded as ended:
                    raise Error(f"the process that converted the message {ended}; use binary or raw contents") from None
                return memoryview(mmap.mmap(file.fileno(), 0) if file.seek(0, 2) else b"")

    async def _call(self, command: Command, fd: int, *, keep: bool) -> None:
        process = await self._take()
        try:
            await process.call(command, fd)
        except LimitExceeded as error:
            keep = False
            raise TooLarge(str(error)) from None
        except (ProcessEnded, asyncio.CancelledError):
            keep = False
            raise
        finally:
            if keep:
                self._idle[process] = asyncio.get_running_loop().call_later(_IDLE, self._retire, process)
            else:  # It is busy, or would keep much of the memory that it has used.
                process.kill()

    async def _take(self) -> ChildProcess:
        if self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            return process
        process = ChildProcess("cotiled.front.kserve.forms", self._settings.now)
        process.on_end = lambda _: self._retire(process)
        try:
            await process.call(Command(settings=self._settings.now.to_json()))
        except BaseException:
            process.kill()
            raise
        return process

    def _retire(self, process: ChildProcess) -> None:
        self._idle.pop(process, None)
        process.kill()

    def close(self) -> None:
        for process in list(self._idle):
            self._retire(process)
