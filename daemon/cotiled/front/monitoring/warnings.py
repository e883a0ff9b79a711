"""What needs an operator. The status, the metrics, the log and systemd's status line all take it from here.

A warning is made from the present state each time that it is asked for, so it ends with its cause.
"""

import asyncio
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cotile_proto.text import listed
from cotile_proto.v1.status_pb2 import WarningDetail
from cotiled import installation
from cotiled.config.settings import LiveSettings
from cotiled.front import reload
from cotiled.front.advice import advice
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.following import NamedModel
from cotiled.front.models.instances import Instances
from cotiled.front.models.registry import Registry
from cotiled.front.models.sources import files_of
from cotiled.front.supervisor import process
from cotiled.front.supervisor.devices import DeviceCatalog
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import spawn
from cotiled.logs import log
from cotiled.store.models import ModelStore
from cotiled.store.names import NameFiles

KINDS = ("reload", "restart", "device", "model", "quarantine", "run", "installation", "storage", "socket", "drain")

#: How often the disk is looked at unasked, and how long a status waits for that.
_PERIOD, _DISK_WAIT = 5.0, 0.5


class Problem(NamedTuple):
    kind: str
    #: Any user of the host may read this, and the fix.
    text: str
    fix: str
    #: For administrators, and for `owners`. It may name files.
    cause: str = ""
    owners: Collection[str] = ()

    def describe(self, *, with_cause: bool) -> WarningDetail:
        text = f"{self.text} ({self.cause})" if with_cause and self.cause else self.text
        return WarningDetail(kind=self.kind, problem=text, fix=self.fix)


class _OnDisk(NamedTuple):
    installation_changed: bool = False
    unwritable: Collection[str] = ()
    without_files: Collection[NamedModel] = ()


@dataclass
class Warnings:
    _settings: LiveSettings
    _lifecycle: Lifecycle
    _reloader: reload.Reloader
    _devices: DeviceCatalog
    _placement: Placement
    _instances: Instances
    _registry: Registry
    _store: ModelStore
    #: Why the daemon cannot listen on its sockets, while it cannot.
    socket_failure: str = ""
    _disk: _OnDisk = field(default_factory=_OnDisk)
    _looking: asyncio.Task[None] | None = None

    def now(self) -> list[Problem]:
        """The present problems. Those on the disk are as the last `look` found them."""
        return [
            *self._of_draining(),
            *self._of_settings(),
            *self._of_devices(),
            *self._of_models(),
            *self._of_quarantine(),
            *self._of_files(),
        ]

    async def look(self) -> None:
        """Looks at the disk again. A slow one is not waited for."""
        if self._looking:  # It may have begun before the change that the caller wants to see.
            await asyncio.wait([self._looking], timeout=_DISK_WAIT)
        if not self._looking or self._looking.done():
            self._looking = spawn(self._look())
        await asyncio.wait([self._looking], timeout=_DISK_WAIT)

    async def keep_looking(self) -> None:
        """Looks from time to time, and logs each problem's beginning and end."""
        known: set[tuple[str, str]] = set()
        while True:
            await self.look()
            present = {(problem.kind, problem.text): problem for problem in self.now()}
            for kind, text in sorted(present.keys() - known):
                problem = present[kind, text]
                log.warning("a warning began", kind=kind, problem=text, cause=problem.cause, fix=problem.fix)
            for kind, text in sorted(known - present.keys()):
                log.info("a warning ended", kind=kind, problem=text)
            known = set(present)
            await asyncio.sleep(_PERIOD)

    async def _look(self) -> None:
        self._disk = await asyncio.to_thread(self._read_disk, dict(self._registry.all))

    def _read_disk(self, names: dict[str, NamedModel]) -> _OnDisk:
        settings = self._settings.now
        name_files = NameFiles(Path(settings.names_dir))

        def is_whole(name: str, named: NamedModel) -> bool:
            recorded = name in settings.models or name_files.has(name)
            return recorded and all(map(self._store.has, files_of(named.request.source)))

        return _OnDisk(
            installation.stamp() != process.INSTALLED,
            [name for name in ("cache_dir", "state_dir") if not _can_write(Path(getattr(settings, name)))],
            {named for name, named in names.items() if not is_whole(name, named)},
        )

    def _of_draining(self) -> Iterator[Problem]:
        if self._lifecycle.draining.is_set():
            text = "the daemon is draining: it takes no new clients, and exits when the last has gone"
            yield Problem("drain", text, "wait, or run `cotile disconnect ID` or `cotile stop`")

    def _of_settings(self) -> Iterator[Problem]:
        if failure := self._reloader.failure:
            yield Problem("reload", reload.FAILED, f"correct it, then {advice().reload}", failure)
        if waiting := self._reloader.waiting:
            text = f"the change to {', '.join(waiting)} waits for a restart"
            yield Problem("restart", text, advice().restart)

    def _of_devices(self) -> Iterator[Problem]:
        if (cause := self._devices.why_missing()) is not None:
            text = f"{self._settings.now.only_device}, the daemon's only_device, is missing, so nothing can run"
            fix = f"correct the setting, or see `cotile doctor` about the device; then {advice().restart}"
            yield Problem("device", text, fix, cause)
        for name, worker in self._placement.workers.items():
            if worker.failure:
                fix = f"see `cotile doctor` and the log ({advice().log}); to try again, {advice().reload}"
                yield Problem("device", f"{name} cannot be opened", fix, worker.failure)
            if count := worker.statistics.abandoned:
                text = f"{name} has {count} run(s) that nobody waits for and that cannot be stopped"
                yield Problem("run", text, "wait: past submission_timeout its worker is replaced")
        for pid in process.stuck():
            yield Problem("device", f"the killed process {pid} is stuck in a kernel driver", "reset its device")

    def _of_models(self) -> Iterator[Problem]:
        def fix(name: str) -> str:
            if name in self._settings.now.models:
                return f"see that its file is sound, then {advice().reload}"
            return f"run `cotile load FILE --name {name}` again, or `cotile unload {name}`"

        for name, cause in self._registry.failed.items():
            yield Problem("model", f"the model named {name!r} could not be loaded", fix(name), cause)
        for name, named in self._registry.all.items():
            instance = named.instance
            if self._instances.quarantine.holds(instance.key):
                continue
            if instance.failure:
                text = f"the model named {name!r} did not come back after its worker was lost"
                yield Problem("model", text, f"to try again, {advice().reload}", instance.failure)
            elif named in self._disk.without_files:
                text = f"the files of the model named {name!r} have gone from state_dir, so it lasts only until "
                yield Problem("model", text + "its worker or the daemon restarts", fix(name))

    def _of_quarantine(self) -> Iterator[Problem]:
        for instance in self._instances.all.values():
            if not instance.process and self._instances.quarantine.holds(instance.key):
                names = sorted(name for name, named in self._registry.all.items() if named.instance is instance)
                which = f"the model named {listed(names)}" if names else "a model"
                text = f"{which} is set aside in quarantine for crashing the worker"
                again = f"to let it try again, {advice().reload}"
                yield Problem("quarantine", text, again, instance.source.label, instance.owners)

    def _of_files(self) -> Iterator[Problem]:
        if self._disk.installation_changed:
            yield Problem("installation", process.CHANGED, f"to restart it, {advice().restart}")
        for name in self._disk.unwritable:
            fix = "let the daemon's user write there, or change the setting"
            yield Problem("storage", f"{name} cannot be written", fix, getattr(self._settings.now, name))
        if self.socket_failure:
            text = "the daemon's sockets have gone, so it gets no new clients"
            yield Problem("socket", text, "free their path, or stop this daemon with SIGTERM", self.socket_failure)


def _can_write(folder: Path) -> bool:
    """Whether the folder can be written, or else made."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)
