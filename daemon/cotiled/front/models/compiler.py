"""Gets a compiled entry: from the cache, or from one job however many ask for it."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

from cotile_proto import blobs
from cotile_proto.v1.internal_pb2 import BuildProgram, Command, CompileModel
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Record
from cotile_proto.v1.service_pb2 import CompileRequest
from cotile_proto.v1.status_pb2 import Totals
from cotiled import drivers
from cotiled.config.settings import LiveSettings, Settings
from cotiled.drivers.common import variants
from cotiled.front.models.links import share_weights
from cotiled.front.models.results import Results
from cotiled.front.models.sources import Sources, files_of, key_of
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.tasks import Once, Progress, close_on_thread, leased
from cotiled.logs import log
from cotiled.store.cache import FORMAT, CompileCache, Entry

#: The release in which compiles last changed what they write. Entries stay valid until it changes.
_KEY_VERSION = "0.1.0"
#: The same, for what holds SPIR-V.
_SPIRV_VERSION = 2


class Recipe(NamedTuple):
    """All that an entry is made from. The caller keeps the units' files in the store."""

    units: Sequence[CompileRequest.Unit]
    targets: Sequence[Device]
    options: CompileOptions
    program: bool = False
    ship: bool = False
    #: If not 0, the entry is the model's variant for so many requests.
    batch: int = 0

    def key(self, settings: Settings) -> str:
        options = CompileOptions()
        options.CopyFrom(self.options)
        if not self.ship and not any(drivers.spec_of(device).compiles_for_bounds(device) for device in self.targets):
            options.ClearField("bounds")  # They are checked for each client, and change nothing in the entry.
        spirv = self.program or any(drivers.spec_of(device).generates_spirv for device in self.targets)
        facts = (
            (FORMAT, _KEY_VERSION, self.ship, options.SerializeToString(deterministic=True)),
            # A shipped record goes to the client whole, so it must not hold another user's label.
            [(key_of(unit.source), sorted(unit.dims.items()), self.ship and unit.source.label) for unit in self.units],
            [(device.target, sorted(device.runtime.items())) for device in self.targets],
            spirv and (_SPIRV_VERSION, settings.spirv_generator, settings.lts),
            *([variants.VERSION, self.batch] if self.batch else ()),
        )
        return blobs.of_bytes(repr(facts).encode()).digest


class Compiler:
    def __init__(self, settings: LiveSettings, cache: CompileCache, sources: Sources, jobs: Jobs) -> None:
        self._settings, self.cache, self._sources, self._jobs = settings, cache, sources, jobs
        self._compiling: Once[Entry] = Once(Entry.close)
        self.results = Results(cache)
        self.totals = Totals()

    async def entry(
        self, recipe: Recipe, owner: str, progress: Progress, *, rebuild: bool = False
    ) -> tuple[Entry, bool]:
        """The entry, which the caller must close, and whether it came from the cache.

        One that is rebuilt goes on serving others until its replacement is published.
        """
        key = recipe.key(self._settings.now)
        if not rebuild and (entry := await leased(self.cache.open, key)):
            self.totals.cache_hits += 1
            return entry, True
        # An entry may hold the weights twice: as they came, and packed for the device.
        size = 2 * sum(blob.size for unit in recipe.units for blob in files_of(unit.source)) + 1

        async def compile_with_room(tell: Progress) -> Entry:
            work = partial(self._compile, recipe, key, owner, tell, rebuild)
            return await self._sources.with_room(self.cache.blob_dir, size, work)

        # Copied before the job's own lease closes, so that no eviction comes between.
        return (await self._compiling.do(key, compile_with_room, progress)).copy(), False

    async def finalise(self, recipe: Recipe, owner: str, *, urgent: bool = False) -> None:
        """Replaces a provisional entry, which serves until then. Its job yields to others unless it is `urgent`."""
        key = recipe.key(self._settings.now)

        async def replace(tell: Progress) -> Entry:
            if entry := await leased(self.cache.open, key, False):
                if not entry.record.provisional:  # Another tile or daemon was first.
                    return entry
                entry.close()
            return await self._compile(recipe, key, owner, tell, rebuilt=False, background=True, urgent=urgent)

        await self._compiling.do((key, "final"), replace)

    async def _compile(
        self,
        recipe: Recipe,
        key: str,
        owner: str,
        progress: Progress,
        rebuilt: bool,
        background: bool = False,
        urgent: bool = False,
    ) -> Entry:
        label, began = recipe.units[0].source.label, time.monotonic()
        if not (rebuilt or background) and (just_made := await leased(self.cache.open, key)):
            return just_made
        lease = await leased(self.cache.begin)
        self.totals.compiling += not background
        try:
            async with AsyncExitStack() as stack:
                staged = [await stack.enter_async_context(self._sources.staged(unit.source)) for unit in recipe.units]
                for source, unit in zip(staged, recipe.units, strict=True):
                    source.dims.update(unit.dims)
                output = str(lease.folder / "files")
                if recipe.program:
                    build = BuildProgram(source=staged[0], output=output, ship=recipe.ship)
                    build.build_options = recipe.options.build_options
                    build.headers.update(recipe.options.headers)
                    command = Command(build=build)
                else:
                    compile_model = CompileModel(sources=staged, targets=recipe.targets, options=recipe.options)
                    compile_model.output, compile_model.ship = output, recipe.ship
                    compile_model.thorough, compile_model.batch = rebuilt or background, recipe.batch
                    command = Command(compile=compile_model, background=background and not urgent)
                progress("compiling")
                record = (await self._jobs.run(owner, command, progress)).record
            if record.kind == Record.KERNEL_GRAPH:
                await asyncio.to_thread(share_weights, lease.folder, self.cache.blob_dir.root)
        except BaseException:
            await close_on_thread(lease.close)
            raise
        finally:
            self.totals.compiling -= not background
        record.label = label
        progress("storing")
        # The thread takes over the lease: a cancellation must not remove files that it is publishing.
        known = partial(self._sources.store.linked, files_of(recipe.units[0].source)[:16])
        entry = await leased(self.cache.publish, lease, key, record, self._settings.now.max_cache, rebuilt, known)
        self.totals.compiles += not background
        targets = [device.target for device in recipe.targets]
        log.info(
            "finalised" if background else "compiled",
            model=label,
            targets=targets,
            seconds=round(time.monotonic() - began, 3),
        )
        return entry
