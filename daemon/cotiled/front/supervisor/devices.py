"""The devices of this host. A driver is asked, in a job, only when one of its devices might be meant."""

import asyncio
import re
from collections.abc import Callable, Sequence

from cotile_proto.errors import Error, NotFound
from cotile_proto.paths import install_hint
from cotile_proto.text import listed
from cotile_proto.v1.internal_pb2 import Command
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.service_pb2 import OpenTile
from cotile_proto.v1.status_pb2 import Devices
from cotiled import drivers, installation
from cotiled.config.settings import Settings
from cotiled.drivers.common import targets
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.tasks import Once

#: A missing only_device is looked for again after pauses that double, between these two.
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0


def kind_of(device: str) -> str:
    """A tile's name without its index."""
    return re.sub(r"\.\d+$", "", device)


class DeviceCatalog:
    def __init__(self, settings: Settings, jobs: Jobs) -> None:
        self._jobs, self._only = jobs, drivers.full_name(settings.only_device)
        self._default = self._only or drivers.DEFAULT_DEVICE
        self._installed = installation.versions()
        self._builtin = [
            device for name in drivers.NAMES for device in drivers.spec(name).builtin_devices(settings, self._installed)
        ]
        self._found: dict[str, Devices] = {}
        self._asking: Once[Devices] = Once()
        #: What the driver of only_device said when it last failed to offer that.
        self._missing: str | None = None

    async def _discovered(self, driver: str) -> Devices:
        async def ask(_: object) -> Devices:
            try:
                self._found[driver] = (await self._jobs.run("", Command(discover=driver))).devices
            except Error as error:
                return Devices(problems=[f"{driver}: {error}"])
            return self._found[driver]

        if (extra := drivers.spec(driver).extras.get(driver)) and extra.package not in self._installed:
            return Devices()
        return self._found[driver] if driver in self._found else await self._asking.do(driver, ask)

    def known(self) -> list[Device]:
        """Those that can run, of the drivers asked so far."""
        found = [*self._builtin, *(device for devices in self._found.values() for device in devices.devices)]
        return [device for device in found if self._runs(device)]

    def _runs(self, device: Device) -> bool:
        return not device.virtual and self._only in ("", device.name, kind_of(device.name))

    def why_missing(self) -> str | None:
        """None unless the daemon is confined to a device, and has looked for it in vain."""
        return None if self.known() else self._missing

    async def look(self) -> None:
        """Asks the driver afresh, if only_device is not known to be there."""
        if not self.known():
            if self._missing is not None:
                self._found.pop(drivers.driver_of(self._only), None)
            await self._candidates(self._only)
            self._note_missing()

    async def look_while_missing(self) -> None:
        pause = _FIRST_PAUSE
        await self.look()
        while not self.known():
            await asyncio.sleep(pause)
            await self.look()
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _note_missing(self) -> None:
        driver = drivers.driver_of(self._only)
        found = self._found.get(driver, Devices())
        others = [
            d.name for d in (*self._builtin, *found.devices) if drivers.driver_of(d.name) == driver and not d.virtual
        ]
        has = (
            f"{driver} has {listed(others)}" if driver in drivers.NAMES else f"the drivers are {listed(drivers.NAMES)}"
        )
        self._missing = "; ".join([has, *found.problems, *self._lacking_extras(self._only)])

    def _lacking_extras(self, spec: str) -> list[str]:
        return [
            f"for this driver the daemon needs the extra `{extra.name}`: {install_hint(extra.name, origin=False)}"
            for name in drivers.NAMES
            for start, extra in drivers.spec(name).extras.items()
            if drivers.full_name(spec).startswith(start) and extra.package not in self._installed
        ]

    async def all(self) -> Devices:
        found = Devices(devices=self._builtin)
        for driver in drivers.NAMES:
            found.MergeFrom(await self._discovered(driver))
        if not self.known():
            self._note_missing()
        return Devices(devices=[d for d in found.devices if d.virtual or self._runs(d)], problems=found.problems)

    async def _candidates(self, spec: str) -> list[Device]:
        name = drivers.full_name(spec.partition(",")[0])
        if builtin := [device for device in self._builtin if kind_of(device.name) == kind_of(name)]:
            return builtin
        driver = drivers.driver_of(name)
        return list((await self._discovered(driver)).devices) if driver in drivers.NAMES else []

    async def _select(self, spec: str, candidates: Sequence[Device], *, compiling: bool) -> Device:
        try:
            usable = [device for device in candidates if compiling or device.virtual or self._runs(device)]
            return targets.select(spec, usable, compiling=compiling)
        except NotFound:
            everything = await self.all()
        notes = [*everything.problems, *self._lacking_extras(spec)]
        try:
            return targets.select(spec, everything.devices, compiling=compiling)
        except NotFound as error:
            raise NotFound("; ".join([str(error), *notes])) from None

    async def target(self, spec: str) -> Device:
        """The device to compile for."""
        spec = spec or self._default
        for device in self._builtin:
            if device.target == drivers.full_name(spec):  # Its tiles are all one target.
                return device
        return await self._select(spec, await self._candidates(spec), compiling=True)

    async def choose(self, request: OpenTile, load: Callable[[str], float]) -> Device:
        """The device to run on. `load` says how busy a tile is, by its name."""
        spec = request.device or await self._for_providers(request.providers) or self._default
        candidates, name = await self._candidates(spec), drivers.full_name(spec)
        tiles = [device for device in candidates if self._runs(device) and kind_of(device.name) == name]
        if len(tiles) <= 1:
            return await self._select(spec, candidates, compiling=False)
        return tiles[request.tile % len(tiles)] if request.HasField("tile") else min(tiles, key=lambda d: load(d.name))

    async def _for_providers(self, providers: Sequence[str]) -> str:
        """The kind of device that stands for the first of these onnxruntime providers that exists."""
        for provider in providers:
            for device in self._builtin:
                if device.provider == provider:
                    return self._only or kind_of(device.name)
            for driver in (name for name in drivers.NAMES if drivers.spec(name).has_providers):
                for device in (await self._discovered(driver)).devices:
                    if device.provider == provider and self._runs(device):
                        return kind_of(device.name)
        if providers:
            present = {device.provider for device in (await self.all()).devices if not device.virtual} - {""}
            raise NotFound(
                f"the daemon has none of the providers {listed(providers)}; it has {listed(sorted(present))}"
            )
        return ""
