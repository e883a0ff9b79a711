"""Reads the configuration again while the daemon runs, and remembers how that went."""

import asyncio
import dataclasses
from collections.abc import Callable

from cotile_proto.errors import Error, InvalidArgument
from cotile_proto.v1.service_pb2 import Reloaded
from cotiled import logs
from cotiled.config import load
from cotiled.config.settings import LiveSettings, Settings
from cotiled.front.models.quarantine import Quarantine
from cotiled.front.models.registry import Registry
from cotiled.front.notify import reloading
from cotiled.front.supervisor.placement import Placement
from cotiled.front.tasks import spawn
from cotiled.logs import log

FAILED = "the configuration was not reloaded; the old one stays"


class Reloader:
    def __init__(
        self,
        settings: LiveSettings,
        read_settings: Callable[[], Settings],
        placement: Placement,
        registry: Registry,
        quarantine: Quarantine,
    ) -> None:
        self._settings, self._read_settings = settings, read_settings
        self._placement, self._registry, self._quarantine = placement, registry, quarantine
        #: The settings as last read, without what `cotile policy` has changed since.
        self._read = settings.now
        self._one_at_a_time = asyncio.Lock()
        #: Called once new settings are in force.
        self.on_applied: Callable[[], object] = lambda: None
        #: Why the last reload failed, if it did.
        self.failure = ""
        #: The settings that have changed in the file, and take a restart.
        self.waiting: list[str] = []

    async def reload(self, wait: float = 0.0) -> Reloaded:
        """Applies the settings, or raises. It waits up to `wait` seconds for the models and devices to open."""
        async with self._one_at_a_time:
            with reloading():
                try:
                    applied = self._apply(await asyncio.to_thread(self._read_settings))
                except Error as error:
                    self.failure = str(error)
                    log.error(FAILED, error=self.failure)
                    raise InvalidArgument(f"{FAILED}: {error}") from None
        registry, models = self._registry, self._settings.now.models
        await asyncio.wait([spawn(self._placement.retry_devices()), *registry.arriving.values()], timeout=wait)
        loading = [name for name in models if name in registry.arriving]
        failed = {name: why for name, why in registry.failed.items() if name in models and name not in loading}
        return Reloaded(applied=applied, waiting=self.waiting, loading=loading, failed=failed)

    def _apply(self, read: Settings) -> list[str]:
        changed = [name for name in load.FIELDS if getattr(read, name) != getattr(self._read, name)]
        live = {name: getattr(read, name) for name in changed if load.FIELDS[name].metadata["live"]}
        settings = load.consistent(dataclasses.replace(self._settings.now, **live))
        self._placement.check_no_conflicts(settings)
        self._settings.now, self._read = settings, dataclasses.replace(self._read, **live)
        self.failure, self.waiting = "", [name for name in changed if name not in live]
        logs.configure(settings, "front")
        self.on_applied()
        for worker in self._placement.workers.values():
            worker.configure()
        self._quarantine.clear()
        self._registry.configure()
        self._registry.retry()
        if self.waiting:
            log.warning("these settings change only at a restart", settings=self.waiting)
        log.info("reloaded", applied=list(live))
        return list(live)
