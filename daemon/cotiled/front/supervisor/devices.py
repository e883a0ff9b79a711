"""The devices of this host. A driver is asked, in a job, only when one of its devices might be meant."""

import re
from collections.abc import Callable, Sequence

from cotile_proto.errors import Error, InvalidArgument, NotFound
from cotile_proto.paths import install_hint
from cotile_proto.text import listed
from cotile_proto.v1.internal_pb2 import Command
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.service_pb2 import OpenTile
from cotile_proto.v1.status_pb2 import Devices
from cotiled import host, installation
from cotiled.config.settings import Settings
from cotiled.drivers.common import targets
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.tasks import Once

#: Each driver, and the package without which it has no devices.
_DRIVERS = {"ort": "onnxruntime", "openvino": "openvino", "sycl": "dpctl"}
_EXTRAS = {"openvino:": ("openvino", "openvino"), "sycl:": ("sycl", "dpctl"), "ort:qnn": ("qnn", "onnxruntime_qnn")}
_CPU = "ort:cpu"


def kind_of(device: str) -> str:
    """A tile's name without its index."""
    return re.sub(r"\.\d+$", "", device)


def cpu_tiles(count: int, runtime: dict[str, str]) -> list[Device]:
    groups = host.core_groups()
    if count > len(groups):
        raise InvalidArgument(f"cpu_tiles: {count} tiles need as many cores, and the daemon may use {len(groups)}")
    placement = []
    for index in range(count):
        part = groups[index * len(groups) // count : (index + 1) * len(groups) // count]
        tile = Device(name=_CPU, target=_CPU, type="cpu", provider="CPUExecutionProvider", runtime=runtime)
        tile.description = f"onnxruntime on {min(len(part), host.usable_cores())} of the CPU's cores"
        if count > 1:
            tile.name = f"{_CPU}.{index}"
            tile.cores.extend(cpu for group in part for cpu in group)
        placement.append(tile)
    return placement


class DeviceCatalog:
    def __init__(self, settings: Settings, jobs: Jobs) -> None:
        self._jobs, self._only = jobs, settings.only_device
        self._installed = installation.versions()
        runtime = {
            name: version for name, version in self._installed.items() if re.fullmatch("onnxruntime(_gpu)?", name)
        }
        self._cpu = cpu_tiles(settings.cpu_tiles, runtime | {"cpu": host.cpu_identity()})
        self._found: dict[str, Devices] = {}
        self._asking: Once[Devices] = Once()

    async def _of(self, driver: str) -> Devices:
        async def ask(_: object) -> Devices:
            try:
                self._found[driver] = (await self._jobs.run("", Command(discover=driver))).devices
            except Error as error:
                return Devices(problems=[f"{driver}: {error}"])
            return self._found[driver]

        if driver != "ort" and _DRIVERS[driver] not in self._installed:
            return Devices()
        return self._found[driver] if driver in self._found else await self._asking.do(driver, ask)

    def known(self) -> list[Device]:
        """Those that can run, of the drivers asked so far."""
        found = [*self._cpu, *(device for devices in self._found.values() for device in devices.devices)]
        return [device for device in found if not device.virtual and self._served(device)]

    def _served(self, device: Device) -> bool:
        only = _full_name(self._only)
        return not only or only in (device.name, kind_of(device.name))

    async def all(self) -> Devices:
        found = Devices(devices=self._cpu)
        for driver in _DRIVERS:
            found.MergeFrom(await self._of(driver))
        return Devices(devices=[d for d in found.devices if d.virtual or self._served(d)], problems=found.problems)

    async def _candidates(self, spec: str) -> list[Device]:
        name = _full_name(spec.partition(",")[0])
        if kind_of(name) == _CPU:
            return self._cpu
        driver = name.partition(":")[0]
        return list((await self._of(driver)).devices) if driver in _DRIVERS else []

    async def _select(self, spec: str, candidates: Sequence[Device], *, compiling: bool) -> Device:
        try:
            return targets.select(
                spec, [d for d in candidates if compiling or d.virtual or self._served(d)], compiling=compiling
            )
        except NotFound:
            everything = await self.all()
        notes = list(everything.problems)
        for prefix, (extra, package) in _EXTRAS.items():
            if _full_name(spec).startswith(prefix) and package not in self._installed:
                notes.append(
                    f"for this driver the daemon needs the extra `{extra}`: {install_hint(extra, origin=False)}"
                )
        try:
            return targets.select(spec, everything.devices, compiling=compiling)
        except NotFound as error:
            raise NotFound("; ".join([str(error), *notes])) from None

    async def target(self, spec: str) -> Device:
        spec = spec or self._only or _CPU
        candidates = await self._candidates(spec)
        if candidates is self._cpu and _full_name(spec) == _CPU:
            return self._cpu[0]
        return await self._select(spec, candidates, compiling=True)

    async def choose(self, request: OpenTile, load: Callable[[str], float]) -> Device:
        """`load` says how busy a tile is, by its name."""
        spec = request.device or await self._for_providers(request.providers) or self._only or _CPU
        candidates, name = await self._candidates(spec), _full_name(spec)
        placement = [d for d in candidates if not d.virtual and self._served(d) and kind_of(d.name) == name]
        if len(placement) > 1:
            return (
                placement[request.tile % len(placement)]
                if request.HasField("tile")
                else min(placement, key=lambda d: load(d.name))
            )
        return await self._select(spec, candidates, compiling=False)

    async def _for_providers(self, providers: Sequence[str]) -> str:
        for provider in providers:
            if provider == "CPUExecutionProvider":
                return self._only or _CPU
            for device in (await self._of("ort")).devices:
                if device.provider == provider and not device.virtual and self._served(device):
                    return kind_of(device.name)
        if providers:
            present = {
                device.provider for device in (await self.all()).devices if device.provider and not device.virtual
            }
            raise NotFound(
                f"the daemon has none of the providers {listed(providers)}; it has {listed(sorted(present))}"
            )
        return ""


def _full_name(name: str) -> str:
    name = name.strip().lower()
    return name if ":" in name or not name else f"ort:{name}"
