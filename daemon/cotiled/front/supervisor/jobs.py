"""Runs jobs in compile processes, within their limits of number, time and memory."""

import asyncio
import itertools
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

import psutil

from cotile_proto.errors import CompileError, Error, LimitExceeded
from cotile_proto.text import format_size
from cotile_proto.v1.internal_pb2 import Command, Response
from cotile_proto.v1.model_pb2 import Device
from cotiled import drivers, host
from cotiled.config.settings import LiveSettings
from cotiled.drivers.common import targets
from cotiled.front.supervisor.process import ChildProcess, ProcessEnded
from cotiled.front.supervisor.slots import Slots
from cotiled.front.tasks import Progress, Requester, requester

_IDLE, _PREPARED = 3.0, 10.0
#: A process that a compile has left larger than this is not kept for the next.
_BLOATED = 256 << 20


def _memory(pid: int) -> int:
    """The resident memory of a process and its descendants, less the files that they have mapped.

    psutil would find the descendants by reading all of /proc.
    """
    size = 0
    with suppress(psutil.Error, OSError):
        info = psutil.Process(pid).memory_info()
        size = info.rss - info.shared
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            size += sum(_memory(int(child)) for child in children.read_text().split())
    return size


def _compiles(command: Command) -> bool:
    return command.WhichOneof("kind") not in ("inspect", "discover")


def _empty(folder: str) -> None:
    for path in Path(folder).iterdir() if folder else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


class Jobs:
    #: Keeps the workers off these devices, as far as the policies demand, and says whether there were any.
    borrow: Callable[[Sequence[Device]], AbstractAsyncContextManager[bool]]

    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        self._compiles = Slots(settings.now.compile_jobs)
        #: Inspecting and discovering are short, and do not wait behind compiles.
        self._lookups = Slots(2)
        self._background = Slots(1, express=False)
        self._idle: dict[ChildProcess, tuple[str, asyncio.TimerHandle]] = {}
        self.processes: set[ChildProcess] = set()

    async def run(self, user: str, command: Command, progress: Progress | None = None) -> Response:
        """Runs a command in a compile process, and returns its response. Cancelling this kills the process."""
        slots = self._background if command.background else self._compiles if _compiles(command) else self._lookups
        attempts = itertools.count()

        async def attempt() -> Response:
            if next(attempts):  # It was preempted.
                await asyncio.to_thread(_empty, command.compile.output or command.build.output)
            return await self._run(user, command, progress)

        def waiting() -> None:
            if progress:
                progress("waiting for other compiles")

        return await slots.run(requester.get(Requester(user)), attempt, waiting)

    async def _run(self, user: str, command: Command, progress: Progress | None) -> Response:
        options = command.compile.options
        opened = [each for each in command.compile.targets if drivers.spec_of(each).opens_device(each, options)]
        async with self.borrow(opened) as borrowed:
            # A process cannot get its priority back, so one that has worked in the background does nothing else.
            user += " in the background" * command.background
            child = self._take(user)
            command.settings = self._settings.now.to_json()
            try:
                response = await self._supervise(child, asyncio.ensure_future(child.call(command, progress=progress)))
            except BaseException:
                child.kill()
                await asyncio.wait([child.ended], timeout=5)  # Its files are removed next.
                raise
            # Discovery loads every provider, and a compile should meet only its own.
            tainted = command.HasField("discover") or targets.taints_job(command.compile.targets, options)
            if borrowed:  # Its context must be gone before the workers go on.
                child.kill()
                await asyncio.wait([child.ended], timeout=5)
            elif tainted or (_compiles(command) and _memory(child.pid) > _BLOATED):
                child.kill()
            else:
                self._keep(child, user, _IDLE)
            return response

    def prepare(self, user: str) -> None:
        """Has a process load its libraries for a job that is about to come, if none is running."""
        if not self.processes:
            with suppress(Error):  # The job will meet it too.
                self._keep(child := self._take(user), user, _PREPARED)
                child.tell(Command(settings=self._settings.now.to_json()))

    def _keep(self, child: ChildProcess, user: str, seconds: float) -> None:
        self._idle[child] = user, asyncio.get_running_loop().call_later(seconds, self._retire, child)

    def _take(self, user: str) -> ChildProcess:
        for child, (owner, timer) in self._idle.items():
            if owner == user:
                timer.cancel()
                del self._idle[child]
                return child
        child = ChildProcess("cotiled.compile", self._settings.now)
        self.processes.add(child)
        child.on_end = lambda _: (self.processes.discard(child), self._retire(child))  # type: ignore[func-returns-value]
        return child

    def _retire(self, child: ChildProcess) -> None:
        self._idle.pop(child, None)
        child.kill()

    async def _supervise(self, child: ChildProcess, call: asyncio.Future[Response]) -> Response:
        settings, began = self._settings.now, time.monotonic()
        limit = settings.compile_memory or host.memory()[0] * 3 // 4
        try:
            while not (await asyncio.wait([call], timeout=0.1))[0]:
                if time.monotonic() - began > settings.compile_timeout:
                    raise LimitExceeded(
                        f"the compile took longer than compile_timeout ({settings.compile_timeout:g} s)"
                    )
                if _memory(child.pid) > limit:
                    raise LimitExceeded(f"the compile took more memory than compile_memory ({format_size(limit)})")
            return call.result()
        except ProcessEnded as ended:
            advice = "if that happens again, the model is the cause, or the host is short of memory"
            raise CompileError(f"the compile process {ended}; {advice}") from None
        finally:
            call.cancel()
