"""The handlers of the requests about models and programs. Each has the name of its field in `Request`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from cotile_proto.errors import (
    Cancelled,
    CompileError,
    Error,
    InvalidArgument,
    LimitExceeded,
    StorageError,
    Unsupported,
)
from cotile_proto.retry import LOSSES
from cotile_proto.tensors.shapes import Contract
from cotile_proto.v1 import service_pb2 as pb
from cotile_proto.v1.model_pb2 import Device, Source
from cotile_proto.v1.service_pb2 import Reply
from cotiled import drivers
from cotiled.config.settings import LiveSettings
from cotiled.drivers.spec import CANNOT_BUILD, KERNELS, MODELS, USE_TRANSLATOR
from cotiled.front.models.analyses import Analyses
from cotiled.front.models.caveats import caveats
from cotiled.front.models.compiler import Compiler, Recipe
from cotiled.front.models.handles import ModelHandle
from cotiled.front.models.instances import Instances
from cotiled.front.models.registry import Registry
from cotiled.front.models.sources import Incomplete, Sources, Whole, files_of
from cotiled.front.sessions.session import Session
from cotiled.front.supervisor.devices import DeviceCatalog
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import Progress
from cotiled.store.models import DamagedSource, Upload

_MOST_TARGETS = _MOST_UNITS = 32


@dataclass
class ModelHandlers:
    _settings: LiveSettings
    _devices: DeviceCatalog
    _placement: Placement
    _sources: Sources
    _compiler: Compiler
    _instances: Instances
    _analyses: Analyses
    _registry: Registry

    async def upload(self, session: Session, piece: pb.UploadRequest, _: Progress) -> Reply:
        store, settings = self._sources.store, self._settings.now
        try:
            size = await session.uploads.add(piece, lambda: Upload(store, piece.blob, session.owner, settings))
        except (StorageError, LimitExceeded):  # The model's other files are of no use without this one.
            session.uploads.release_finished()
            await asyncio.to_thread(store.remove, list(session.uploads.new))
            raise
        self._compiler.totals.uploaded_bytes += size
        return Reply()

    async def load(self, session: Session, request: pb.LoadRequest, progress: Progress) -> Reply:
        if not request.HasField("source"):
            return Reply(loaded=await self._registry.open(session.handles, request, progress))
        worker = await self._placement.bind(session.attachment, pb.OpenTile())
        seeded = request.serving.HasField("seed") and drivers.spec_of(worker.device).takes_seeds(worker.device)
        if (KERNELS if request.program else MODELS) not in worker.device.capabilities:
            others = "a sycl device for kernels" if request.program else "ort:* or openvino:* for models"
            raise Unsupported(
                f"{worker.device.name} runs {MODELS if request.program else KERNELS}; connect to {others}"
            )
        if request.program:
            session.identity.require_trust(self._settings.now, "a kernel")
        if request.name:
            if request.program:
                raise InvalidArgument("only a model can have a name")
            self._registry.check_may_set(
                session.identity, request.name, lambda named: named.instance.source.main == request.source.main
            )

        async def load(sources: list[Whole]) -> Reply:
            [(source, inspection)], options, handles = sources, request.options, session.handles
            options.seeded = seeded and inspection.HasField("random")
            user, program = session.identity.user, request.program
            with await self._instances.hold(
                worker, source, options, session.owner, user=user, program=program
            ) as reference:
                handle = ModelHandle(
                    reference, options, request.serving, serve_first=request.serve_first, label=source.label
                )
                loaded = await handles.set(request.handle, handle, progress)
                try:
                    if request.name and (warning := await self._registry.give(session.identity, request, reference)):
                        loaded.record.warnings.append(f"{warning}. `cotile rollback {request.name}` undoes that")
                except BaseException:
                    if loaded.handle in handles.all:
                        handles.release(loaded.handle)
                    raise
            return Reply(loaded=loaded)

        async def build(sources: list[Whole]) -> Reply:
            """LLVM's back-end makes modules of some sources that only the driver finds fault with."""
            try:
                return await load(sources)
            except CompileError as error:
                settings = self._settings.now
                if CANNOT_BUILD in str(error) and settings.spirv_generator == "auto" and not settings.lts:
                    request.options.build_options += f" {USE_TRANSLATOR}"
                    with suppress(InvalidArgument):  # The program is SPIR-V, and takes no such option.
                        return await load(sources)
                raise

        return await self._with_sources(session, [request.source], request.program, build if request.program else load)

    async def _with_sources(
        self, session: Session, offered: list[Source], program: bool, use: Callable[[list[Whole]], Awaitable[Reply]]
    ) -> Reply:
        """Answers with what the client has yet to supply, or else with what `use` makes of the sources."""
        for last_try in (False, True):
            sources = []
            try:
                with ExitStack() as leases:
                    for source in offered:
                        whole = await self._sources.complete(source, session.owner, leases, program=program)
                        if native := whole.inspection.native:
                            session.identity.require_trust(self._settings.now, native)
                        sources.append(whole)
                    session.uploads.release_finished()
                    reply = await use(sources)
                session.uploads.new.clear()
                return reply
            except Incomplete as incomplete:
                incomplete.need.source = min(len(sources), len(offered) - 1)
                return Reply(need=incomplete.need)
            except DamagedSource:  # It was dropped, so the next try asks for it.
                if last_try:
                    raise
            except BaseException as error:
                session.uploads.release_finished()
                if isinstance(error, Error) and not isinstance(error, (*LOSSES, Cancelled)):  # Those are tried again.
                    files = {blob.digest for source in offered for blob in files_of(source)}
                    await asyncio.to_thread(self._sources.store.remove, files.intersection(session.uploads.new))
                raise
        raise AssertionError

    async def release(self, session: Session, release: pb.Release, _: Progress) -> Reply:
        session.handles.release(release.handle)
        return Reply()

    async def compile(self, session: Session, request: pb.CompileRequest, progress: Progress) -> Reply:
        if not 0 < len(request.units) <= _MOST_UNITS or len(request.targets) > _MOST_TARGETS:
            raise LimitExceeded(
                f"a compile takes 1 to {_MOST_UNITS} models or shapes, and up to {_MOST_TARGETS} targets"
            )
        targets = [] if request.program else await self._targets(session, request)

        async def build(sources: list[Whole]) -> Reply:
            units = [
                pb.CompileRequest.Unit(source=whole.source, dims=unit.dims)
                for whole, unit in zip(sources, request.units, strict=True)
            ]
            warnings = {each for whole in sources for target in targets for each in caveats(whole.inspection, target)}
            recipe = Recipe(units, targets, request.options, request.program, ship=True)
            entry, cached = await self._compiler.entry(recipe, session.owner, progress)
            self._compiler.results.keep(session.owner, entry)
            compiled = pb.Compiled(key=entry.key, record=entry.record, cached=cached)
            compiled.record.warnings.extend(sorted(warnings))
            return Reply(compiled=compiled)

        return await self._with_sources(session, [unit.source for unit in request.units], request.program, build)

    async def _targets(self, session: Session, request: pb.CompileRequest) -> list[Device]:
        own = worker.device.target if (worker := session.attachment.worker) else ""
        targets = [await self._devices.target(spec) for spec in request.targets or [own]]
        if others := [target.name for target in targets if MODELS not in target.capabilities]:
            raise Unsupported(f"{others[0]} runs kernels, not models; build those with client.build")
        return targets

    async def fetch(self, session: Session, request: pb.FetchRequest, _: Progress) -> Reply:
        return Reply(fetched=pb.Chunk(data=await self._compiler.results.fetch(session.owner, request)))

    async def output_shapes(self, session: Session, request: pb.ShapesRequest, _: Progress) -> Reply:
        if request.name:
            named = await self._registry.get(request.name)
            instance, options = named.instance, named.request.options
        else:
            handle = session.handles[request.model]
            instance, options = handle.instance, handle.options
        await self._analyses.wait(instance)
        assert instance.record
        given = {name: tuple(shape.dims) for name, shape in request.inputs.shapes.items()}
        reply = Reply(shapes=pb.Shapes())
        for name, shape in Contract(instance.record.signature, options.bounds).output_shapes(given).items():
            reply.shapes.shapes[name].unknown_rank = shape is None
            reply.shapes.shapes[name].dims.extend(-1 if size is None else size for size in shape or ())
        return reply

    async def unload(self, session: Session, request: pb.UnloadRequest, _: Progress) -> Reply:
        await self._registry.remove(session.identity, request.name)
        return Reply()

    async def rollback(self, session: Session, request: pb.RollbackRequest, _: Progress) -> Reply:
        return Reply(loaded=await self._registry.roll_back(session.identity, request.name))
