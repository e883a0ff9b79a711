"""The front's one handler for clients' requests, by whichever road they came."""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from cotile_proto import PROTOCOL, __version__
from cotile_proto.errors import Error, InvalidArgument, LimitExceeded, Unsupported
from cotile_proto.tensors.shapes import Contract
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.internal_pb2 import Command
from cotile_proto.v1.model_pb2 import Source
from cotile_proto.v1.service_pb2 import Reply
from cotiled.front.front import Front
from cotiled.front.models.compiler import Recipe
from cotiled.front.models.handles import held
from cotiled.front.models.sources import Incomplete
from cotiled.front.monitoring.status import status
from cotiled.front.sessions.table import Client, ModelHandle
from cotiled.front.tasks import Progress
from cotiled.logs import log
from cotiled.store.blob_dir import Lease
from cotiled.store.models import DamagedSource, Upload

_MOST_TARGETS = _MOST_UNITS = 32


class Handlers:
    """One request of one client. Each public method is named after the operation that it carries out."""

    def __init__(self, front: Front, client: Client, progress: Progress) -> None:
        self._front, self._client, self._progress = front, client, progress

    async def hello(self, hello: pb.Hello) -> Reply:
        client, settings = self._client, self._front.settings
        client.greet(hello)
        log.debug("a client came", name=client.name, protocol=hello.protocol, version=hello.version[:32])
        welcome = pb.Welcome(protocol=PROTOCOL, version=__version__, pid=os.getpid(), key=client.key)
        welcome.policy.CopyFrom(self._front.policy())
        welcome.credits = settings.max_client_queued
        welcome.max_message_bytes, welcome.max_request_bytes = settings.max_message, settings.max_request
        return Reply(welcome=welcome)

    async def upload(self, piece: pb.UploadRequest) -> Reply:
        client, front = self._client, self._front
        async with client.uploading:
            try:
                if not piece.offset:
                    if client.upload:
                        client.upload.close()
                    client.upload = Upload(front.sources.store, piece.blob, client.owner, front.settings)
                if not client.upload or client.upload.blob != piece.blob:
                    raise InvalidArgument("no upload of this file is under way; begin at offset 0")
                lease = await _write(client, client.upload, piece)
                front.compiler.totals.uploaded_bytes += len(piece.data)
                if not lease:
                    return Reply()
                client.keep_uploaded(lease)
            except Error:
                self._end_upload()
                raise
            self._end_upload()
        return Reply()

    def _end_upload(self) -> None:
        if self._client.upload:
            self._client.upload.close()
            self._client.upload = None

    async def load(self, request: pb.LoadRequest) -> Reply:
        front, client = self._front, self._client
        if not request.HasField("source"):
            return Reply(loaded=await front.names.open(client, request.name, request.handle, self._progress))
        worker = await front.placement.bind(client, pb.OpenTile())
        if request.program != worker.device.name.startswith("sycl:"):
            runs, others = (
                ("models", "a sycl device for kernels")
                if request.program
                else ("kernels", "ort:* or openvino:* for models")
            )
            raise Unsupported(f"{worker.device.name} runs {runs}; connect to {others}")
        if request.program:
            client.identity.require_trust(front.settings, "a kernel")
        if request.name:
            if request.program:
                raise InvalidArgument("only a model can have a name")
            front.names.check_may_set(
                client.identity, request.name, lambda named: named.instance.source.main == request.source.main
            )
        return await self._with_sources(
            [request.source], request.program, lambda sources: self._load(request, sources[0])
        )

    async def _load(self, request: pb.LoadRequest, source: Source) -> Reply:
        front, client = self._front, self._client
        assert client.worker
        instance = front.instances.hold(client.worker, source, request.options, client.owner, program=request.program)
        holding = ModelHandle(instance, request.options, request.serving)
        loaded = await front.holdings.grant(client, request.handle, holding, self._progress)
        if request.name:
            try:
                await front.names.give(client.identity, request, instance)
            except BaseException:
                if loaded.handle in client.holdings:
                    front.holdings.release(client, loaded.handle)
                raise
        return Reply(loaded=loaded)

    async def _with_sources(
        self, offered: list[Source], program: bool, use: Callable[[list[Source]], Awaitable[Reply]]
    ) -> Reply:
        """Answers with what the client has yet to supply, or else with what `use` makes of the sources."""
        front, client = self._front, self._client
        for last_try in (False, True):
            sources = []
            try:
                with ExitStack() as leases:
                    for source in offered:
                        whole = await front.sources.complete(source, client.owner, leases, program=program)
                        if whole.native:
                            client.identity.require_trust(front.settings, whole.native)
                        sources.append(whole.source)
                    client.drop_uploaded()
                    return await use(sources)
            except Incomplete as incomplete:
                incomplete.need.source = min(len(sources), len(offered) - 1)
                return Reply(need=incomplete.need)
            except DamagedSource:  # It was dropped, so the next try asks for it.
                if last_try:
                    raise
            except Error:
                client.drop_uploaded()
                raise
        raise AssertionError

    async def release(self, release: pb.Release) -> Reply:
        self._front.holdings.release(self._client, release.handle)
        return Reply()

    async def compile(self, request: pb.CompileRequest) -> Reply:
        front, client = self._front, self._client
        if not 0 < len(request.units) <= _MOST_UNITS or len(request.targets) > _MOST_TARGETS:
            raise LimitExceeded(
                f"a compile takes 1 to {_MOST_UNITS} models or shapes, and up to {_MOST_TARGETS} targets"
            )
        own = client.worker.device.target if client.worker else ""
        targets = [await front.catalog.target(spec) for spec in request.targets or [own]]
        if kernels := [target.name for target in targets if target.name.startswith("sycl:")]:
            raise Unsupported(f"{kernels[0]} runs kernels, not models; build those with client.build")

        async def build(sources: list[Source]) -> Reply:
            units = [
                pb.CompileRequest.Unit(source=source, dims=unit.dims)
                for source, unit in zip(sources, request.units, strict=True)
            ]
            entry, cached = await front.compiler.entry(
                Recipe(units, targets, request.options, ship=True), client.owner, self._progress
            )
            front.compiler.results.keep(client.owner, entry)
            return Reply(compiled=pb.Compiled(key=entry.key, record=entry.record, cached=cached))

        return await self._with_sources([unit.source for unit in request.units], False, build)

    async def fetch(self, request: pb.FetchRequest) -> Reply:
        return Reply(fetched=pb.Chunk(data=await self._front.compiler.results.fetch(self._client.owner, request)))

    async def output_shapes(self, request: pb.ShapesRequest) -> Reply:
        if request.name:
            named = await self._front.names.get(request.name)
            instance, options = named.instance, named.request.options
        else:
            holding = held(self._client, request.model)
            instance, options = holding.instance, holding.options
        assert instance.record
        given = {name: tuple(shape.dims) for name, shape in request.inputs.shapes.items()}
        reply = Reply(shapes=pb.Shapes())
        for name, shape in Contract(instance.record.signature, options.bounds).output_shapes(given).items():
            reply.shapes.shapes[name].unknown_rank = shape is None
            reply.shapes.shapes[name].dims.extend(-1 if size is None else size for size in shape or ())
        return reply

    async def unload(self, request: pb.UnloadRequest) -> Reply:
        await self._front.names.remove(self._client.identity, request.name)
        return Reply()

    async def status(self, _: pb.StatusRequest) -> Reply:
        return Reply(status=status(self._front, self._client))

    async def devices(self, _: pb.DevicesRequest) -> Reply:
        devices = await self._front.catalog.all()
        for device in devices.devices:
            device.ClearField("selector")  # It may name the daemon's own files.
        return Reply(devices=devices)

    async def policy(self, request: pb.PolicyRequest) -> Reply:
        front = self._front
        if request.HasField("sync_each_submission"):
            self._client.identity.require_administrator(front.settings, "changing a policy")
            changed = dataclasses.replace(front.settings, sync_each_submission=request.sync_each_submission)
            front.placement.check_alone(changed)
            front.settings = changed
            log.info("the policy changed", sync_each_submission=request.sync_each_submission)
            # Answered when the workers have it. One that does not answer will be replaced, and its heir told.
            told = [
                w.call(w.child, Command(settings=changed.to_json()))
                for w in front.placement.workers.values()
                if w.child
            ]
            await asyncio.gather(*told, return_exceptions=True)
        return Reply(policy=front.policy())

    async def cache(self, request: pb.CacheRequest) -> Reply:
        front = self._front
        self._client.identity.require_administrator(front.settings, "managing the cache")
        report = await asyncio.to_thread(front.compiler.cache.manage, request)
        report.limit_bytes = front.settings.max_cache
        return Reply(cache=report)

    async def stop(self, _: pb.StopRequest) -> Reply:
        self._client.identity.require_administrator(self._front.settings, "stopping the daemon")
        log.info("a stop was asked for")
        self._front.stopping.set()
        return Reply()


async def _write(client: Client, upload: Upload, piece: pb.UploadRequest) -> Lease | None:
    """The thread has the upload to itself until it is done, even if the client leaves meanwhile."""

    def abandon(written: asyncio.Future[Lease | None]) -> None:
        upload.close()
        if not written.exception() and (lease := written.result()):
            lease.close()

    client.upload = None
    writing = asyncio.get_running_loop().run_in_executor(None, upload.write, piece.offset, piece.data)
    try:
        lease = await asyncio.shield(writing)
    except BaseException:
        writing.add_done_callback(abandon)
        raise
    client.upload = upload
    return lease
