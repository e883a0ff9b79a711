"""Keeps a worker running for a device: starts it, watches it, and replaces it."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import psutil

from cotile_proto.errors import DeviceLost, Error, LimitExceeded, Unavailable, Unsupported, to_failure
from cotile_proto.v1.internal_pb2 import Command, IsolatedRetry, Response, Statistics
from cotile_proto.v1.model_pb2 import Device, Record
from cotile_proto.v1.values_pb2 import Empty
from cotiled.child import CONTEXT_LOST
from cotiled.config.settings import LiveSettings
from cotiled.drivers.spec import KERNELS
from cotiled.front.lifecycle import STOPPING
from cotiled.front.supervisor.crashes import CrashReport
from cotiled.front.supervisor.memory_watch import MemoryWatch
from cotiled.front.supervisor.process import CHANGED, ChildProcess, ProcessEnded, describe_status
from cotiled.front.tasks import Once
from cotiled.logs import log

STOPPED = "the daemon was stopped or restarted"
#: How long a worker has to tell its clients that.
_ENDING_SECONDS = 1.0
#: A worker that lived this long starts the back-off afresh.
_STEADY = 10.0
_LONGEST_BACK_OFF = 2.0
#: A retry is blamed for a kill from outside once this many in a row met it.
_TOO_MANY_KILLS = 5
#: A worker that a signal has stopped is given this long to be continued.
_STOPPED_GRACE = 2.0
#: After this many crashes in a row while opening the device, callers get an error and not a longer wait.
_FALSE_STARTS = 3
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Loss(NamedTuple):
    how: str
    #: Whether a load that was under way may be the cause: it was no kill from outside, and no run's hang.
    blames_loads: bool
    #: The isolated retry that it was running, if that is to blame.
    culprit: IsolatedRetry | None


class Worker:
    def __init__(
        self,
        device: Device,
        settings: LiveSettings,
        on_response: "Callable[[Worker, Response], object]",
        on_loss: "Callable[[Worker, Loss], object]",
    ) -> None:
        """`on_response` gets what the worker says unasked about its models."""
        self.device, self._settings, self._on_response, self._on_loss = device, settings, on_response, on_loss
        #: Set while the worker is up and has opened its device.
        self.process: ChildProcess | None = None
        #: Set with it, on a device that runs kernels.
        self.crash_report: CrashReport | None = None
        self.statistics = Statistics()
        self.restarts = 0
        #: Why its device could not be opened, until it has been.
        self.failure = ""
        self._closed = False
        #: When the worker began each load. Some drivers hold the GIL while they load, so silence then is no hang.
        self._loads: dict[int, float] = {}
        #: How many loads it has been sent of a model that has never loaded.
        self._first_loads = 0
        self._starting: Once[ChildProcess] = Once()
        #: Held while it starts, and while it is paused.
        self._tile = asyncio.Lock()
        self._isolated_retry = IsolatedRetry()
        #: How many retries are running beside older work.
        self._overlapping = 0
        self._memory = MemoryWatch()
        self._heard = self._started = self._not_before = 0.0
        self._quick_deaths = self._false_starts = 0
        #: How the watchdog found it, and whether to blame the retry and the loads that were under way.
        self._killed_for: tuple[str, bool, bool] | None = None

    async def ready(self) -> ChildProcess:
        return self.process or await self._starting.do(None, self._start)

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Keeps all work off its device: a process that runs stands still, and no other starts."""
        async with self._tile:
            try:
                if self.process:
                    with suppress(DeviceLost):
                        await self.call(self.process, Command(pause=Empty()))
                yield
            finally:
                self.tell(Command(resume=Empty()))

    async def _start(self, _: object) -> ChildProcess:
        async with self._tile:
            return await self._start_process()

    async def _start_process(self) -> ChildProcess:
        await asyncio.sleep(self._not_before - time.monotonic())
        if self._closed:
            raise Unavailable(STOPPING)
        settings = self._settings.now
        process = ChildProcess("cotiled.tile", settings)
        process.on_response, self._loads = self._hear, {}
        self._started, self._killed_for, self._isolated_retry = time.monotonic(), None, IsolatedRetry()
        self._overlapping = 0
        try:
            opening = asyncio.ensure_future(process.call(Command(settings=settings.to_json(), open=self.device)))
            while not (await asyncio.wait([opening], timeout=_STOPPED_GRACE))[0]:
                if _is_stopped(process.pid) or time.monotonic() - self._started > 4 * settings.worker_timeout:
                    process.kill()
            opening.result()
            if KERNELS in self.device.capabilities:
                self.crash_report = CrashReport()
                await process.call(Command(running_kernels=Empty()), self.crash_report.memfd)
            if process.ended.done():
                raise ProcessEnded(describe_status(process.ended.result()))
        except BaseException as error:
            opening.cancel()
            self._close_crash_report()
            process.kill()
            self._back_off()
            if not isinstance(error, ProcessEnded):
                if (
                    isinstance(error, Error)
                    and not isinstance(error, LimitExceeded)
                    and not str(error).startswith(CHANGED)
                ):
                    self.failure = str(error)
                raise
            how = f"the worker for {self.device.name} {error} while it started"
            log.error("a worker did not start", device=self.device.name, how=str(error))
            self._false_starts += process.ended.result() not in _FROM_OUTSIDE
            if self._false_starts >= _FALSE_STARTS:
                self.failure = f"{how}, {self._false_starts} times in a row"
                raise Unsupported(f"{self.failure}; see the daemon's log") from None
            raise DeviceLost(how) from None
        process.on_end, self._false_starts, self.failure = self._ended, 0, ""
        self.process, self._heard = process, time.monotonic()
        log.info("a worker started", device=self.device.name, pid=process.pid)
        if self._settings.now is not settings:
            self.configure()
        return process

    async def call(self, process: ChildProcess, command: Command, fd: int | None = None) -> Response:
        try:
            return await process.call(command, fd)
        except ProcessEnded as ended:
            if self._closed:
                raise Unavailable(STOPPING) from None
            raise DeviceLost(f"the worker for {self.device.name} {ended}") from None

    async def load(self, process: ChildProcess, command: Command, *, first: bool = False) -> Record:
        """Has an engine loaded, and returns the engine's report."""
        self._first_loads += first
        try:
            return (await self.call(process, command)).record
        finally:
            self._first_loads -= first

    def tell(self, command: Command) -> None:
        if self.process:
            self.process.tell(command)

    def configure(self) -> None:
        self.tell(Command(settings=self._settings.now.to_json()))

    def _hear(self, response: Response) -> None:
        self._heard = time.monotonic()
        if response.HasField("statistics"):
            self.statistics = response.statistics
        elif response.load_began:
            self._loads[response.load_began] = self._heard
        elif response.load_ended:
            self._loads.pop(response.load_ended, None)
        elif response.overlapping_retries:
            self._overlapping += response.overlapping_retries
        elif response.HasField("isolated_retry"):
            self._isolated_retry = response.isolated_retry
            self._memory.follow(self.process.pid if self.process and self._isolated_retry.client else None)
        else:
            self._on_response(self, response)

    def watch(self, now: float) -> None:
        """Kills a worker that has hung."""
        if not self.process:
            return
        self._memory.tick()
        settings, silence = self._settings.now, now - self._heard
        if silence > _STOPPED_GRACE and _is_stopped(self.process.pid):
            self._kill("was stopped by a signal")
        elif self._loads and now - min(self._loads.values()) > settings.compile_timeout:
            self._kill(f"hung: a load passed compile_timeout ({settings.compile_timeout:g} s)", loads=True)
        elif silence > settings.worker_timeout and not self._loads:
            self._kill(f"hung: it was silent for worker_timeout ({settings.worker_timeout:g} s)", retry=True)
        elif self.statistics.longest_seconds > settings.submission_timeout:
            self._kill(f"hung: a submission passed submission_timeout ({settings.submission_timeout:g} s)", retry=True)

    def excuse_silence(self, now: float) -> None:
        """Restarts the watchdog, when the front was held up and has yet to read what the worker said."""
        self._heard = now

    def _kill(self, how: str, *, retry: bool = False, loads: bool = False) -> None:
        if self.process:
            self._killed_for = self._killed_for or (how, retry, loads)
            self.process.kill()

    def _ended(self, status: int) -> None:
        crashed = status not in _FROM_OUTSIDE
        how = "lost its driver context" if status == CONTEXT_LOST else describe_status(status)
        if status == -signal.SIGKILL and self._memory.explains_kill():
            how, crashed = "was killed for lack of memory", True
        self._memory.follow(None)
        how, retry, loads = self._killed_for or (how, crashed, crashed)
        if self._overlapping and not self._killed_for:  # Any may be the cause, and none overlaps at its next retry.
            self._isolated_retry = IsolatedRetry()
        if retry and loads and self._isolated_retry.client and self._first_loads:  # Either may be the cause.
            retry = loads = False
        blamed = self._isolated_retry.client and (retry or self._isolated_retry.retries >= _TOO_MANY_KILLS)
        running = self.crash_report.running() if self.crash_report else {}
        kernels = [f"{name} of client {client}" for client, names in running.items() for name in names]
        log.error("a worker was lost", device=self.device.name, how=how, **{"kernels": kernels} if kernels else {})
        if self.crash_report and retry:  # Otherwise the cause was no running work.
            self.crash_report.tell(f"the worker for {self.device.name} {how}", running)
        self._close_crash_report()
        self.process, self.statistics = None, Statistics()
        self.restarts += 1
        self._back_off()
        self._on_loss(
            self, Loss(f"the worker for {self.device.name} {how}", loads, self._isolated_retry if blamed else None)
        )

    def _close_crash_report(self) -> None:
        if report := self.crash_report:
            self.crash_report = None
            report.close()

    def _back_off(self) -> None:
        now = time.monotonic()
        self._quick_deaths = self._quick_deaths + 1 if now - self._started < _STEADY else 0
        self._not_before = now + min(0.01 * 2 ** min(self._quick_deaths, 10) - 0.01, _LONGEST_BACK_OFF)

    async def close(self, *, drain: bool) -> None:
        """Stops it for good, so that a request that is cut short is not retried on another.

        Its clients hear why first, since otherwise they would take it for lost.
        """
        self._closed = True
        if process := self.process:
            ending = to_failure(DeviceLost(f"{STOPPED}, and what lived on the device is gone"))
            with suppress(Error, TimeoutError):
                if drain:
                    await self.call(process, Command(drain=Empty()))
                await asyncio.wait_for(self.call(process, Command(ending=ending)), _ENDING_SECONDS)
        await self.stop()

    async def stop(self) -> None:
        if process := self.process:
            process.on_end, self.process, self.statistics = lambda _: None, None, Statistics()
            process.kill()
            self._close_crash_report()
            await asyncio.wait([process.ended], timeout=5)


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
