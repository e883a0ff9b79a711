"""One onnxruntime device, in its worker."""

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from cotile_proto.errors import Error, InvalidModel, Unsupported
from cotile_proto.v1.model_pb2 import Device, Record
from cotiled import host
from cotiled.config.settings import Settings
from cotiled.drivers.base import Array, Call, Driver, Engine, HostValue
from cotiled.drivers.ort import denormals
from cotiled.drivers.ort.engine import OrtEngine
from cotiled.drivers.ort.providers import provider_of
from cotiled.drivers.ort.providers.base import CPU
from cotiled.drivers.ort.seeds import Seed
from cotiled.drivers.ort.sessions import Sessions


def open_driver(device: Device, settings: Settings) -> Driver:
    if device.virtual:
        raise Unsupported(f"{device.name} is virtual: it is a target for `cotile compile`, and cannot run")
    return OrtDriver(device, settings)


class OrtDriver(Driver):
    def __init__(self, device: Device, settings: Settings) -> None:
        self._device, self._provider = device, provider_of(device, settings)
        on_cpu = self._provider.name == CPU
        self.slots = host.usable_cores() if on_cpu else self._provider.slots
        self.slots_are_cores = on_cpu and self.slots > 1
        self._lock = threading.RLock()

    def load(self, folder: Path, record: Record, seed: int | None = None) -> Engine:
        stateful, own_seed = record.HasField("random"), Seed(seed)
        sessions = Sessions(self._provider, self._device, record.options)
        if record.kind == Record.OPTIMIZED_ONNX and not sessions.on_cpu:  # A variant that the provider cannot take.
            sessions = sessions.for_the_cpu()

        def open_session(contended: bool) -> Any:
            threads = self.slots if self.slots_are_cores and not contended else 1
            try:
                with own_seed.in_force() if stateful else nullcontext():
                    return sessions.load(folder / record.main, record.kind, threads)
            except (Error, MemoryError):
                raise
            except Exception as error:
                reason = sessions.explain(error).replace(f"{folder}/", "")
                raise InvalidModel(f"{self._device.name} cannot load the model: {reason}") from None

        def open_engine() -> Engine:
            engine: Engine = OrtEngine(open_session, stateful=stateful)
            if sessions.flushes_denormals:
                engine = _GuardedEngine(engine, denormals.flushed)
            return _GuardedEngine(engine, own_seed.dropping) if record.random.dropout and sessions.on_cpu else engine

        return _ExclusiveEngine(open_engine, self._lock) if self._provider.exclusive else open_engine()


class _GuardedEngine(Engine):
    """An engine that makes each run inside a context."""

    def __init__(self, engine: Engine, guard: Callable[[], AbstractContextManager[object]]) -> None:
        self._held, self.guard = [engine], guard

    def prepare(self, inputs: Mapping[str, HostValue], outputs: Mapping[str, Array | None]) -> Call:
        return _GuardedCall(self._held[0].prepare(inputs, outputs), self)


class _ExclusiveEngine(_GuardedEngine):
    """Loads, runs and unloads only while it holds the device's lock."""

    def __init__(self, load: Callable[[], Engine], lock: threading.RLock) -> None:
        with lock:
            super().__init__(load(), lambda: lock)
        weakref.finalize(self, _drop, self._held, lock)


class _GuardedCall(Call):
    def __init__(self, call: Call, engine: _GuardedEngine) -> None:
        # Attributes go in this order, so the engine's finalizer is the last to hold the session.
        self._call = call
        self._engine = engine

    def run(self, contended: bool) -> list[HostValue]:
        with self._engine.guard():
            return self._call.run(contended)

    def stop(self) -> None:
        self._call.stop()


def _drop(held: list[Engine], lock: threading.RLock) -> None:
    with lock:
        held.clear()
