"""The daemon's life: start, keep watch, reload, stop."""

import asyncio
import dataclasses
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvloop

from cotile_proto import __version__, paths
from cotile_proto.errors import Error
from cotiled import logs
from cotiled.config import load
from cotiled.config.settings import Settings
from cotiled.front.front import Front
from cotiled.front.monitoring.notify import notify, watchdog_period
from cotiled.front.server import sockets
from cotiled.front.server.direct import DirectServer
from cotiled.front.server.grpc import GrpcServer
from cotiled.front.tasks import spawn
from cotiled.logs import log

_TICK = 0.5


def serve(settings: Settings, read_settings: Callable[[], Settings]) -> None:
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Whoever started us may have blocked some.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with sockets.claimed(settings):
        uvloop.run(Service(settings, read_settings).run())


class Service:
    def __init__(self, settings: Settings, read_settings: Callable[[], Settings]) -> None:
        #: As last read, without what `cotile policy` has changed since.
        self._read, self._read_settings = settings, read_settings
        self._grace: asyncio.Timeout | None = None

    async def run(self) -> None:
        settings, loop = self._read, asyncio.get_running_loop()
        self._front = front = Front(settings)
        loop.add_signal_handler(signal.SIGTERM, front.stopping.set)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        for folder in {settings.cache_dir, settings.state_dir}:
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                log.error("a folder cannot be made, so no model can be loaded", folder=folder, error=error.strerror)
        front.sources.store.blob_dir.sweep()
        front.compiler.cache.blob_dir.sweep()
        if settings.metrics_listen:
            from cotiled.front.monitoring.metrics import serve_metrics

            serve_metrics(front)
        self._grpc = GrpcServer(front)
        front.names.restore()  # Before anyone can ask for one of them.
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        # The direct socket comes first: a client that finds only the gRPC one takes it for forwarded.
        self._direct = DirectServer(front, paths.direct_socket(settings.socket))
        await self._grpc.start()
        sockets.open_up(settings)
        notify("READY=1", "STATUS=Serving")
        log.info(
            "serving",
            socket=settings.socket,
            version=__version__,
            lts=settings.lts,
            sync_each_submission=settings.sync_each_submission,
        )
        watching = spawn(self._keep_watch())
        await front.stopping.wait()
        await self._stop()
        watching.cancel()

    async def _keep_watch(self) -> None:
        front, period = self._front, watchdog_period()
        now = last_busy = time.monotonic()
        told = ""
        while True:
            await asyncio.sleep(min(_TICK, period or _TICK))
            before, now = now, time.monotonic()
            with suppress(OSError):  # These read /proc. Being out of descriptors for a moment must not end the watch.
                for worker in front.placement.workers.values():
                    if now - before > 2 * _TICK:
                        worker.excuse_silence(now)
                    worker.watch(now)
                front.instances.unload_idle(now)
            if period:
                notify("WATCHDOG=1")
            state = f"STATUS=Serving {len(front.clients.by_key)} clients and {len(front.instances.all)} models"
            if state != told and not front.stopping.is_set():
                notify(told := state)
            if front.clients.by_key or front.names.all or front.names.arriving:
                last_busy = now
            elif 0 < front.settings.idle_exit < now - max(last_busy, front.clients.last_came):
                front.stopping.set()

    def _interrupt(self) -> None:
        """A second Ctrl-C waits neither for stop_notice nor for the work in flight."""
        self._front.stopping.set()
        if self._grace:
            with suppress(RuntimeError):  # The wait is over.
                self._grace.reschedule(0)

    def _reload(self) -> None:
        front = self._front
        if front.stopping.is_set():
            return
        notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            read = self._read_settings()
            changed = [name for name in load.FIELDS if getattr(read, name) != getattr(self._read, name)]
            live = {name: getattr(read, name) for name in changed if load.FIELDS[name].metadata["live"]}
            settings = load.consistent(dataclasses.replace(front.settings, **live))
            front.placement.check_alone(settings)
        except Error as error:
            log.error("the configuration was not reloaded; the old one stays", error=str(error))
        else:
            front.settings, self._read = settings, dataclasses.replace(self._read, **live)
            logs.configure(settings, "front")
            self._grpc.auth.read_token()
            for worker in front.placement.workers.values():
                worker.configure()
            front.instances.end_quarantine()
            front.names.configure()
            if fixed := [name for name in changed if name not in live]:
                log.warning("these settings change only at a restart", settings=fixed)
            log.info("reloaded", applied=list(live))
        notify("READY=1")

    async def _stop(self) -> None:
        """Takes no new work, lets what is in flight finish within stop_timeout, and leaves no child behind."""
        front, grpc = self._front, self._grpc
        notify("STOPPING=1", "STATUS=Finishing the work in flight")
        log.info("stopping")
        self._direct.stop_accepting()
        patience = front.settings.stop_timeout
        try:
            async with asyncio.timeout(None) as self._grace:
                await grpc.give_notice()
        except TimeoutError:
            patience = 0
        closing = spawn(grpc.server.stop(front.settings.stop_timeout + 10))
        workers = front.placement.workers.values()
        try:
            async with asyncio.timeout(patience) as self._grace:
                while front.in_flight:
                    await asyncio.sleep(0.01)
                for arriving in front.names.arriving.values():
                    arriving.cancel()
                await asyncio.gather(*(worker.close(drain=True) for worker in workers))
        except TimeoutError:
            log.warning("work in flight is abandoned")
            await asyncio.gather(*(worker.close(drain=False) for worker in workers))
        jobs = list(front.jobs.children)
        for job in jobs:
            job.kill()
        await grpc.end_streams()
        await asyncio.wait([closing, *(job.ended for job in jobs)], timeout=1)
        await grpc.server.stop(0)
        log.info("stopped")
