"""Puts the front's parts together, and runs the daemon's life: start, keep watch, reload, stop."""

import asyncio
import os
import resource
import signal
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from cotile_proto import __version__
from cotile_proto.errors import Error, Unavailable, to_failure
from cotile_proto.ipc import descriptors
from cotile_proto.v1.service_pb2 import Reply
from cotiled.config.settings import LiveSettings, Settings
from cotiled.front.advice import advice
from cotiled.front.kserve.adapter import Adapter
from cotiled.front.kserve.descriptions import Descriptions
from cotiled.front.kserve.grpc import InferenceService
from cotiled.front.kserve.sessions import Callers
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.analyses import Analyses
from cotiled.front.models.compiler import Compiler
from cotiled.front.models.handles import HandleLoader
from cotiled.front.models.instances import Instances
from cotiled.front.models.registry import Registry
from cotiled.front.models.sources import Sources
from cotiled.front.models.variants import Variants
from cotiled.front.monitoring.status import StatusReporter
from cotiled.front.monitoring.traces import Tracer
from cotiled.front.monitoring.warnings import Warnings
from cotiled.front.notify import notify, watchdog_period
from cotiled.front.reload import Reloader
from cotiled.front.server import runtime_files
from cotiled.front.server.attach import CotileService
from cotiled.front.server.auth import Authenticator
from cotiled.front.server.direct import DirectServer
from cotiled.front.server.grpc import GrpcServer
from cotiled.front.server.listeners import Listeners
from cotiled.front.server.sockets import SocketFiles
from cotiled.front.sessions.client_handlers import ClientHandlers
from cotiled.front.sessions.daemon_handlers import DaemonHandlers
from cotiled.front.sessions.handlers import Handlers
from cotiled.front.sessions.model_handlers import ModelHandlers
from cotiled.front.sessions.session import Sessions
from cotiled.front.supervisor import batch_job
from cotiled.front.supervisor.devices import DeviceCatalog
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.supervisor.placement import Placement
from cotiled.front.supervisor.worker import STOPPED
from cotiled.front.tasks import spawn
from cotiled.logs import log
from cotiled.store import blob_dir
from cotiled.store.cache import CompileCache
from cotiled.store.models import ModelStore

_TICK = 0.5
#: For disk access and copies. They start as they are needed, and one user's large files must not take them all.
_THREADS = 64


def serve(settings: Settings, read_settings: Callable[[], Settings]) -> None:
    async def run() -> None:
        await Service(settings, read_settings, lifecycle).run(files)

    lifecycle = Lifecycle()
    os.umask(0o077)
    descriptors.holder = "the daemon"
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Whoever started us may have blocked some.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with closing(SocketFiles(settings)) as files:
        files.claim(parents=True)
        with runtime_files.keeping(settings, files, lifecycle.draining.is_set):
            uvloop.run(run())


def _from_thread(loop: asyncio.AbstractEventLoop, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Has the loop do some work, and waits for it. The wait is bounded, since the loop may be stopping."""
    wait([asyncio.run_coroutine_threadsafe(work(), loop)], timeout=15)


async def _keep_leases() -> None:
    while True:
        await asyncio.sleep(blob_dir.RENEWAL)
        await asyncio.to_thread(blob_dir.renew_leases)


class Service:
    def __init__(self, first: Settings, read_settings: Callable[[], Settings], lifecycle: Lifecycle) -> None:
        self._grace: asyncio.Timeout | None = None
        self._settings = settings = LiveSettings(first)
        self._lifecycle = lifecycle
        self._store = ModelStore(Path(first.state_dir), Path(first.names_dir))
        self._cache = CompileCache(Path(first.cache_dir))

        self._jobs = jobs = Jobs(settings)
        self._devices = devices = DeviceCatalog(first, jobs)
        sources = Sources(self._store, jobs)
        compiler = Compiler(settings, self._cache, sources, jobs)
        self._instances = instances = Instances(settings, compiler, sources)
        self._store.space.folders.append(self._cache.blob_dir)
        self._store.space.unload_idle = partial(_from_thread, asyncio.get_running_loop(), instances.unload_all_idle)
        self._placement = placement = Placement(settings, devices, instances)
        placement.supply_variant = Variants(instances, compiler, jobs).supply
        jobs.borrow = placement.lent_to_job
        loader = HandleLoader(instances, Analyses(sources, jobs))
        self._registry = registry = Registry(settings, sources, loader, placement)
        self._sessions = sessions = Sessions(settings, lifecycle, placement, loader)
        self._reloader = reloader = Reloader(settings, read_settings, placement, registry, instances.quarantine)
        self._warnings = warnings = Warnings(
            settings, lifecycle, reloader, devices, placement, instances, registry, self._store
        )
        self._reporter = StatusReporter(
            settings, lifecycle, devices, placement, jobs, instances, registry, warnings, compiler.totals, sessions.all
        )
        tracer = Tracer(settings, lifecycle, placement, instances, self._reporter)
        self._handlers = Handlers(
            lifecycle,
            sessions,
            ClientHandlers(settings, lifecycle, sessions),
            placement,
            registry,
            ModelHandlers(settings, devices, placement, sources, compiler, instances, loader.analyses, registry),
            DaemonHandlers(
                settings,
                lifecycle,
                devices,
                placement,
                instances,
                self._store,
                self._cache,
                self._reporter,
                reloader,
                tracer,
            ),
        )
        self._auth = Authenticator(settings, sessions)
        reloader.on_applied = self._auth.read_token
        callers = Callers(settings, sessions, placement, registry)
        descriptions = Descriptions(lifecycle, registry, instances.quarantine)
        self._adapter = adapter = Adapter(settings, lifecycle, callers, descriptions)
        own = CotileService(settings, self._auth, sessions, self._handlers)
        self._grpc = GrpcServer(first, [own, InferenceService(self._auth, adapter)])
        self._http = None
        if first.http_listen:
            from cotiled.front.kserve.http.server import HttpServer

            self._http = HttpServer(settings, self._auth, adapter)

    async def run(self, files: SocketFiles) -> None:
        settings, loop = self._settings.now, asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        loop.add_signal_handler(signal.SIGTERM, self._lifecycle.stopping.set)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        for folder in {settings.cache_dir, settings.state_dir}:
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                log.error("a folder cannot be made, so no model can be loaded", folder=folder, error=error.strerror)
        self._store.blob_dir.sweep()
        self._cache.blob_dir.sweep()
        if settings.metrics_listen:
            from cotiled.front.monitoring.metrics import serve_metrics

            serve_metrics(settings.metrics_listen, self._reporter.status)
        batch_job.follow(self._lifecycle, lambda: self._sessions.count_admitted() > 0)
        self._registry.restore()  # Before anyone can ask for one of the names.
        loop.add_signal_handler(signal.SIGHUP, lambda: spawn(self._reload()))
        direct = DirectServer(self._sessions, self._handlers, settings.max_message)
        listeners = Listeners(files, direct, self._grpc, self._warnings)
        if self._http:
            await self._http.listen()
        await listeners.start()
        notify("READY=1", "STATUS=Serving")
        policies = {"lts": settings.lts, "sync_each_submission": settings.sync_each_submission}
        log.info("serving", socket=settings.socket, version=__version__, **policies)
        watching = spawn(self._keep_watch())
        spawn(_keep_leases())
        spawn(self._grpc.report_not_serving(when=self._lifecycle.draining))
        looking = [spawn(self._warnings.keep_looking()), spawn(self._devices.look_while_missing())]
        await self._lifecycle.stopping.wait()
        listeners.stop()
        for task in looking:
            task.cancel()
        await self._stop()
        watching.cancel()

    async def _keep_watch(self) -> None:
        period, sessions, stopping = watchdog_period(), self._sessions, self._lifecycle.stopping
        now = last_busy = time.monotonic()
        told = ""
        while True:
            await asyncio.sleep(min(_TICK, period or _TICK))
            before, now = now, time.monotonic()
            with suppress(OSError):  # These read /proc. Being out of descriptors for a moment must not end the watch.
                for worker in self._placement.workers.values():
                    if now - before > 2 * _TICK:
                        worker.excuse_silence(now)
                    worker.watch(now)
                self._instances.unload_idle(now)
            if period:
                notify("WATCHDOG=1")
            if advice().started_by == "systemd" and not stopping.is_set() and (line := self._reporter.line()) != told:
                notify(f"STATUS={line}")
                told = line
            if sessions.by_key or self._registry.all or self._registry.arriving:
                last_busy = now
            elif 0 < self._settings.now.idle_exit < now - max(last_busy, sessions.last_came):
                stopping.set()

    def _interrupt(self) -> None:
        """Stops at Ctrl-C. A second one waits neither for stop_notice nor for the work in flight."""
        self._lifecycle.stopping.set()
        if self._grace:
            with suppress(RuntimeError):  # The wait is over.
                self._grace.reschedule(0)

    async def _reload(self) -> None:
        with suppress(Error):  # The log and the warnings say why.
            self._lifecycle.check_running()
            await self._reloader.reload()

    async def _stop(self) -> None:
        """Takes no new work, lets what is in flight finish within stop_timeout, and leaves no child behind."""
        settings, grpc, workers = self._settings.now, self._grpc, self._placement.workers.values()
        notify("STOPPING=1", "STATUS=Finishing the work in flight")
        log.info("stopping")
        grace = settings.stop_timeout
        try:
            async with asyncio.timeout(None) as self._grace:
                await grpc.give_notice(settings.stop_notice)
        except TimeoutError:
            grace = 0
        stopped = spawn(grpc.stop(settings.stop_timeout + 10))
        try:
            async with asyncio.timeout(grace) as self._grace:
                while self._lifecycle.in_flight:
                    await asyncio.sleep(0.01)
                for arriving in self._registry.arriving.values():
                    arriving.cancel()
                await asyncio.gather(*(worker.close(drain=True) for worker in workers))
        except TimeoutError:
            log.warning("work in flight is abandoned")
            await asyncio.gather(*(worker.close(drain=False) for worker in workers))
        for instance in self._instances.all.values():
            instance.stop_analysis()
            instance.drop_engines()
        jobs = list(self._jobs.processes)
        for job in jobs:
            job.kill()
        await asyncio.gather(grpc.end_streams(), *([self._http.stop()] if self._http else []))
        self._adapter.converters.close()
        await asyncio.wait([stopped, *(job.ended for job in jobs)], timeout=1)
        for session in self._sessions.all():  # A direct client may see this socket end before it reads its worker's.
            session.handles.notify(Reply(failure=to_failure(Unavailable(STOPPED))))
        await asyncio.sleep(0)
        await grpc.stop(0)
        log.info("stopped")
