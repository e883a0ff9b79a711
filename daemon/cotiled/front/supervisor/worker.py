"""Keeps a worker running for a device: starts it, watches it, and replaces it."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from cotile_proto.errors import DeviceLost, Error, Unavailable, Unsupported
from cotile_proto.v1.internal_pb2 import Command, IsolatedRetry, Response, Statistics
from cotile_proto.v1.model_pb2 import Device
from cotiled.child import CONTEXT_LOST
from cotiled.config.settings import Settings
from cotiled.front.supervisor.process import ChildProcess, ProcessEnded, describe_status
from cotiled.front.tasks import Once
from cotiled.logs import log

#: A worker that lived this long starts the back-off afresh.
_STEADY = 10.0
_LONGEST_BACK_OFF = 2.0
#: A retry is blamed for a kill from outside once this many in a row met it, as with the OOM killer.
_TOO_MANY_KILLS = 5
#: A worker that a signal has stopped is given this long to be continued.
_STOPPED_GRACE = 2.0
#: After this many crashes in a row while opening the device, callers get an error and not a longer wait.
_FALSE_STARTS = 3
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Loss(NamedTuple):
    how: str
    #: Whether a load that was under way may be the cause: it was no kill from outside, and no run's hang.
    suspect_loads: bool
    #: The retry that it was running alone, if that is to blame.
    culprit: IsolatedRetry | None


class Worker:
    def __init__(self, device: Device, settings: Callable[[], Settings]) -> None:
        self.device, self._settings = device, settings
        self.on_response: Callable[[Response], object] = lambda _: None
        self.on_loss: Callable[[Loss], object] = lambda _: None
        #: Set while the worker is up and has opened its device.
        self.child: ChildProcess | None = None
        self.statistics = Statistics()
        self.restarts = 0
        self._closed = False
        #: When each load under way began. Some drivers hold the GIL while they load, so silence then is no hang.
        self._loads: list[float] = []
        #: How many of them are of a model that has never loaded.
        self._first_loads = 0
        self._starting: Once[ChildProcess] = Once()
        self._isolated_retry = IsolatedRetry()
        self._heard = self._started = self._not_before = 0.0
        self._quick_deaths = self._false_starts = 0
        #: How the watchdog found it, and whether to suspect the retry and the loads that were under way.
        self._killed_for: tuple[str, bool, bool] | None = None

    async def ready(self) -> ChildProcess:
        return self.child or await self._starting.do(None, self._start)

    async def _start(self, _: object) -> ChildProcess:
        await asyncio.sleep(self._not_before - time.monotonic())
        if self._closed:
            raise Unavailable("the daemon is stopping")
        settings = self._settings()
        child = ChildProcess("cotiled.tile", settings)
        child.on_response = self._hear
        self._started, self._killed_for, self._isolated_retry = time.monotonic(), None, IsolatedRetry()
        try:
            opening = asyncio.ensure_future(child.call(Command(settings=settings.to_json(), open=self.device)))
            while not (await asyncio.wait([opening], timeout=_STOPPED_GRACE))[0]:
                if _is_stopped(child.pid) or time.monotonic() - self._started > 4 * settings.worker_timeout:
                    child.kill()
            opening.result()
            if child.ended.done():
                raise ProcessEnded(describe_status(child.ended.result()))
        except BaseException as error:
            opening.cancel()
            child.kill()
            self._back_off()
            if not isinstance(error, ProcessEnded):
                raise
            how = f"the worker for {self.device.name} {error} while it started"
            log.error("a worker did not start", device=self.device.name, how=str(error))
            self._false_starts += child.ended.result() not in _FROM_OUTSIDE
            if self._false_starts >= _FALSE_STARTS:
                raise Unsupported(f"{how}, {self._false_starts} times in a row; see the daemon's log") from None
            raise DeviceLost(how) from None
        child.on_end, self._false_starts = self._ended, 0
        self.child, self._heard = child, time.monotonic()
        log.info("a worker started", device=self.device.name, pid=child.pid)
        if self._settings() is not settings:
            self.configure()
        return child

    async def call(self, child: ChildProcess, command: Command, fd: int | None = None) -> Response:
        try:
            return await child.call(command, fd)
        except ProcessEnded as ended:
            raise DeviceLost(f"the worker for {self.device.name} {ended}") from None

    async def load(self, child: ChildProcess, command: Command, *, first: bool = False) -> None:
        self._loads.append(began := time.monotonic())
        self._first_loads += first
        try:
            await self.call(child, command)
        finally:
            self._loads.remove(began)
            self._first_loads -= first
            self._heard = time.monotonic()

    def tell(self, command: Command) -> None:
        if self.child:
            self.child.tell(command)

    def configure(self) -> None:
        self.tell(Command(settings=self._settings().to_json()))

    def _hear(self, report: Response) -> None:
        self._heard = time.monotonic()
        if report.HasField("statistics"):
            self.statistics = report.statistics
        elif report.HasField("isolated_retry"):
            self._isolated_retry = report.isolated_retry
        else:
            self.on_response(report)

    def watch(self, now: float) -> None:
        """The watchdog."""
        if not self.child:
            return
        settings, silence = self._settings(), now - self._heard
        if silence > _STOPPED_GRACE and _is_stopped(self.child.pid):
            self._kill("was stopped by a signal")
        elif self._loads and now - self._loads[0] > settings.compile_timeout:
            self._kill(f"hung: a load passed compile_timeout ({settings.compile_timeout:g} s)", loads=True)
        elif silence > settings.worker_timeout and not self._loads:
            self._kill(f"hung: it was silent for worker_timeout ({settings.worker_timeout:g} s)", trial=True)
        elif self.statistics.longest_seconds > settings.submission_timeout:
            self._kill(f"hung: a submission passed submission_timeout ({settings.submission_timeout:g} s)", trial=True)

    def excuse_silence(self, now: float) -> None:
        """The front itself was held up, and has yet to read what the worker said meanwhile."""
        self._heard = now

    def _kill(self, how: str, *, trial: bool = False, loads: bool = False) -> None:
        if self.child:
            self._killed_for = self._killed_for or (how, trial, loads)
            self.child.kill()

    def _ended(self, status: int) -> None:
        crashed = status not in _FROM_OUTSIDE
        how = "lost its driver context" if status == CONTEXT_LOST else describe_status(status)
        how, trial, loads = self._killed_for or (how, crashed, crashed)
        if trial and loads and self._isolated_retry.client and self._first_loads:  # Either may be the cause.
            trial = loads = False
        blamed = self._isolated_retry.client and (trial or self._isolated_retry.retries >= _TOO_MANY_KILLS)
        log.error("a worker was lost", device=self.device.name, how=how)
        self.child, self.statistics = None, Statistics()
        self.restarts += 1
        self._back_off()
        self.on_loss(Loss(f"the worker for {self.device.name} {how}", loads, self._isolated_retry if blamed else None))

    def _back_off(self) -> None:
        now = time.monotonic()
        self._quick_deaths = self._quick_deaths + 1 if now - self._started < _STEADY else 0
        self._not_before = now + min(0.01 * 2 ** min(self._quick_deaths, 10) - 0.01, _LONGEST_BACK_OFF)

    async def close(self, *, drain: bool) -> None:
        """Stops it for good, so that a request that is cut short is not retried on another."""
        self._closed = True
        await self.stop(drain=drain)

    async def stop(self, *, drain: bool = False) -> None:
        if child := self.child:
            try:
                if drain:
                    with suppress(Error):
                        await self.call(child, Command(drain={}))  # type: ignore[arg-type]
            finally:
                child.on_end, self.child, self.statistics = lambda _: None, None, Statistics()
                child.kill()
            await asyncio.wait([child.ended], timeout=5)


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
