"""The handlers of the requests about the daemon itself. Each has the name of its field in `Request`."""

import asyncio
import dataclasses
import os
from dataclasses import dataclass

from cotile_proto import PROTOCOL, __version__, protocol
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.internal_pb2 import Command
from cotile_proto.v1.service_pb2 import Reply
from cotile_proto.v1.trace_pb2 import TraceRequest
from cotiled.config.settings import LiveSettings
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models import usage
from cotiled.front.models.instances import Instances
from cotiled.front.monitoring.status import StatusReporter, advice_to, policy_of
from cotiled.front.monitoring.traces import Tracer
from cotiled.front.reload import Reloader
from cotiled.front.sessions.session import Session
from cotiled.front.supervisor.devices import DeviceCatalog
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import Progress
from cotiled.logs import log
from cotiled.store.cache import CompileCache
from cotiled.store.models import ModelStore


@dataclass
class DaemonHandlers:
    _settings: LiveSettings
    _lifecycle: Lifecycle
    _devices: DeviceCatalog
    _placement: Placement
    _instances: Instances
    _store: ModelStore
    _cache: CompileCache
    _reporter: StatusReporter
    _reloader: Reloader
    _tracer: Tracer

    async def hello(self, session: Session, hello: pb.Hello, _: Progress) -> Reply:
        settings = self._settings.now
        protocol.check_client(hello)
        session.greet(hello)
        log.debug("a client came", name=session.name, protocol=hello.protocol, version=hello.version[:32])
        welcome = pb.Welcome(protocol=PROTOCOL, version=__version__, pid=os.getpid(), key=session.key)
        welcome.policy.CopyFrom(policy_of(settings))
        welcome.advice.CopyFrom(advice_to(session))
        welcome.native_code = session.identity.is_trusted(settings)
        welcome.credits = settings.max_client_queued
        welcome.max_message_bytes, welcome.max_request_bytes = settings.max_message, settings.max_request
        return Reply(welcome=welcome)

    async def status(self, session: Session, request: pb.StatusRequest, _: Progress) -> Reply:
        await self._reporter.warnings.look()
        status = self._reporter.status(session)
        for user, sizes in sorted(usage.sizes_by_user(self._instances.all.values()).items()):
            if session.identity.uid is not None or user == session.identity.user:
                status.users.add(user=user, models=len(sizes), model_bytes=sum(sizes))
        return Reply(status=status)

    async def trace(self, session: Session, request: TraceRequest, progress: Progress) -> Reply:
        if request.end:
            self._tracer.end(session)
            return Reply()
        return await self._tracer.trace(session, request.seconds, progress)

    async def devices(self, session: Session, request: pb.DevicesRequest, _: Progress) -> Reply:
        devices = await self._devices.all()
        for device in devices.devices:
            device.ClearField("selector")  # It may name the daemon's own files.
        return Reply(devices=devices)

    async def policy(self, session: Session, request: pb.PolicyRequest, _: Progress) -> Reply:
        if request.HasField("sync_each_submission"):
            session.identity.require_administrator(self._settings.now, "changing a policy")
            changed = dataclasses.replace(self._settings.now, sync_each_submission=request.sync_each_submission)
            self._placement.check_no_conflicts(changed)
            self._settings.now = changed
            log.info("the policy changed", sync_each_submission=request.sync_each_submission)
            # Answered when the workers have it. One that does not answer will be replaced, and its successor told.
            workers = self._placement.workers.values()
            told = [each.call(each.process, Command(settings=changed.to_json())) for each in workers if each.process]
            await asyncio.gather(*told, return_exceptions=True)
        return Reply(policy=policy_of(self._settings.now))

    async def cache(self, session: Session, request: pb.CacheRequest, _: Progress) -> Reply:
        session.identity.require_administrator(self._settings.now, "managing the cache")
        pruning, settings = request.action == pb.CacheRequest.PRUNE, self._settings.now
        if pruning and not request.keep_bytes:
            await self._instances.unload_all_idle()
        report = await asyncio.to_thread(self._cache.manage, request)
        if pruning:
            report.store_removed_bytes = await asyncio.to_thread(self._store.prune, request.keep_bytes)
        report.store_bytes = await asyncio.to_thread(self._store.size)
        report.limit_bytes, report.store_limit_bytes = settings.max_cache, settings.max_store
        return Reply(cache=report)

    async def reload(self, session: Session, request: pb.ReloadRequest, _: Progress) -> Reply:
        session.identity.require_administrator(self._settings.now, "reloading the configuration")
        wait = min(request.wait_seconds, self._settings.now.compile_timeout) if request.wait_seconds > 0 else 0
        return Reply(reloaded=await self._reloader.reload(wait))

    async def stop(self, session: Session, request: pb.StopRequest, _: Progress) -> Reply:
        session.identity.require_administrator(self._settings.now, "stopping the daemon")
        log.info("a stop was asked for")
        self._lifecycle.stopping.set()
        return Reply()
