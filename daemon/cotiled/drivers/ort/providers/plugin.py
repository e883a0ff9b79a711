"""A provider that comes as a library of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cotile_proto import blobs
from cotile_proto.errors import NotFound, Unsupported
from cotile_proto.v1.model_pb2 import Device
from cotiled.drivers.common.reference import ort, plain_message
from cotiled.drivers.ort.providers.base import Provider

#: What sessions of this process may be using. It stays registered until the process ends.
_in_use: set[str] = set()


class Plugin(Provider):
    #: Registered under a name that ends in ".virtual", it offers targets that need no hardware.
    has_virtual = False
    #: A pattern for the vendor's libraries beside it, which do the compiling.
    companions = ""

    def __init__(self, name: str, library: str) -> None:
        super().__init__(name)
        self.library = Path(library)

    def named(self, found: Sequence[Any]) -> list[tuple[Device, Any]]:
        """Those of its OrtEpDevices that we offer, each with its Device."""
        return [(self.describe(f".{index}" if len(found) > 1 else "", each), each) for index, each in enumerate(found)]

    def devices(self) -> list[Device]:
        devices = []
        for virtual in (False, True) if self.has_virtual else (False,):
            with self._visiting(virtual):
                for device, found in self._offered(virtual):
                    versions = {
                        self.name: found.ep_metadata.get("version"),
                        "driver": found.ep_metadata.get("os_driver_version"),
                    }
                    device.runtime.update((key, value) for key, value in versions.items() if value)
                    devices.append(device)
        # A plugin's own word on its version can stay the same from one release to the next.
        beside = self.library.parent.glob(self.companions) if self.companions else ()
        sizes = sorted((path.name, path.stat().st_size) for path in beside if path.exists())
        build = blobs.of_bytes(repr((blobs.of_file(self.library).digest, sizes)).encode()).digest[:16]
        for device in devices:
            device.runtime[f"{self.name}.library"] = build
        return devices

    def attach(self, session_options: Any, device: Device, options: dict[str, str]) -> None:
        self._register(device.virtual)
        _in_use.add(self._registration(device.virtual))
        for offered, found in self._offered(device.virtual):
            if (offered.name, offered.location) == (device.name, device.location):
                session_options.add_provider_for_devices([found], options)
                return
        raise NotFound(f"{device.name} is no longer there; check its driver, then restart the daemon")

    def _offered(self, virtual: bool) -> list[tuple[Device, Any]]:
        ours = (found for found in ort.get_ep_devices() if found.ep_name == self.name)
        return self.named([one for one in ours if (one.device.metadata.get("is_virtual") == "1") == virtual])

    def _registration(self, virtual: bool) -> str:
        """The name to register under. It is the provider's own: under another, QNN's contexts do not load again."""
        return f"{self.name}.virtual" if virtual else self.name

    def _register(self, virtual: bool) -> bool:
        """Registers the library with onnxruntime. Returns False if anyone has done so already."""
        if self._registration(virtual) in _in_use:
            return False
        try:
            ort.register_execution_provider_library(self._registration(virtual), str(self.library))
        except Exception as error:
            if "already registered" in str(error):
                return False
            reason = plain_message(error).replace(f"{self.library.parent}/", "")
            raise Unsupported(
                f"cannot load {self.library.name}: {reason}; "
                "reinstall the plugin, or correct the setting provider_libraries"
            ) from None
        return True

    @contextmanager
    def _visiting(self, virtual: bool) -> Iterator[None]:
        ours = self._register(virtual)
        try:
            yield
        finally:
            if ours:
                ort.unregister_execution_provider_library(self._registration(virtual))
