"""The driver of a provider whose buffers are host memory. Those with device memory build on it."""

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cotile_proto.errors import Error, InvalidModel
from cotile_proto.v1.model_pb2 import CompileOptions, Device, Record
from cotiled import host
from cotiled.drivers.base import Call, Driver, Engine, Profiler, Target, Value
from cotiled.drivers.ort import denormals, placement
from cotiled.drivers.ort.arena import Arena
from cotiled.drivers.ort.device_engine import DeviceEngine, DeviceSpace
from cotiled.drivers.ort.engine import OrtEngine, is_out_of_memory
from cotiled.drivers.ort.profiler import OrtProfiler
from cotiled.drivers.ort.providers.base import CPU, Provider
from cotiled.drivers.ort.seeds import Seed
from cotiled.drivers.ort.sessions import Sessions

_PROBE = "probe (float[4] x) => (float[4] y) { y = Add(x, x) }"


class OrtDriver(Driver):
    #: Set by a driver with device memory.
    space: DeviceSpace | None = None

    def __init__(self, device: Device, provider: Provider) -> None:
        super().__init__(device)
        self.provider = provider
        on_cpu = provider.name == CPU
        self.slots = host.usable_cores() if on_cpu else provider.slots
        self.slots_are_cores = on_cpu and self.slots > 1
        #: Held for all that touches the device, if its provider is exclusive.
        self.lock = threading.RLock()
        self._probe: Any = None
        self._arena: Arena | None = None

    def cap_runs(self, size: int) -> None:
        if self.provider.name == CPU:
            self._arena = Arena(size)

    def trim(self) -> None:
        if self._arena:
            self._arena.shrink()

    def sessions(self, options: CompileOptions) -> Sessions:
        return Sessions(self.provider, self.device, options)

    def device_engine(self, plain: OrtEngine, sessions: Sessions) -> Engine:
        return DeviceEngine(plain, self.transfers, self.space)

    def load(self, folder: Path, record: Record, seed: int | None = None) -> Engine:
        return self._load(folder, record, seed, None)

    def load_profiled(self, folder: Path, record: Record, seed: int | None, memory: int) -> tuple[Engine, Profiler]:
        profiler = OrtProfiler(memory, self.slots if self.slots_are_cores else 1)
        return self._load(folder, record, seed, profiler), profiler

    def _load(self, folder: Path, record: Record, seed: int | None, profiler: OrtProfiler | None) -> Engine:
        stateful, own_seed = record.HasField("random"), Seed(seed)
        sessions = self.sessions(record.options)
        if record.kind == Record.OPTIMIZED_ONNX and not sessions.on_cpu:  # A variant that the provider cannot take.
            sessions = sessions.for_the_cpu()

        is_variant = record.HasField("batch")
        # A plan goes by the inputs' shapes. If sizes follow values, a large run's would take the cap from later ones.
        plans_memory = not (is_variant or self._arena)

        def open_session(contended: bool) -> Any:
            contended = contended or record.batch.contended
            threads = self.slots if self.slots_are_cores and not contended else 1
            try:
                with own_seed.in_force() if stateful else nullcontext():
                    load = partial(sessions.load, folder / record.main, record.kind, threads, plans_memory=plans_memory)
                    return profiler.open(load) if profiler else load()
            except (Error, MemoryError):
                raise
            except Exception as error:
                reason = sessions.explain(error).replace(f"{folder}/", "")
                if not sessions.on_cpu and is_out_of_memory(reason):
                    raise MemoryError(reason) from None
                raise InvalidModel(f"{self.device.name} cannot load the model: {reason}") from None
            finally:  # Weights are never refused, and while they keep the arena past its cap, nothing else is either.
                self.trim()

        def open_engine() -> Engine:
            # A variant is loaded for one thread count, and a profile is of one session.
            only = open_session(False) if is_variant or profiler else None
            plain = OrtEngine(lambda contended: only or open_session(contended), self._arena, stateful=stateful)
            engine: Engine = plain if sessions.on_cpu else self.device_engine(plain, sessions)
            if sessions.flushes_denormals:
                engine = _ScopedEngine(engine, denormals.flushed)
            if record.random.dropout and sessions.on_cpu:
                engine = _ScopedEngine(engine, own_seed.dropping)
            if profiler:
                engine = _ScopedEngine(engine, profiler.counting)
            if self.provider.loads_only_in_worker and not record.placement:
                engine.report = Record()
                placement.report(engine.report, placement.of_session(plain.session(False)), sessions)
            return engine

        self._make_probe()
        return _ExclusiveEngine(open_engine, self.lock) if self.provider.exclusive else open_engine()

    def _make_probe(self) -> None:
        """Compiles the probe while the device works. Where that fails, as without a compiler, there is none."""
        if self._probe is None and self.device.type != "cpu" and not self.space:
            self._probe = False
            with suppress(Exception):
                self._probe = self.sessions(CompileOptions()).of_text(_PROBE)

    def is_alive(self) -> bool:
        try:
            return not self._probe or bool((self._probe.run(None, {"x": np.ones(4, np.float32)})[0] == 2).all())
        except Exception:
            return False


class _ScopedEngine(Engine):
    """An engine that makes each run inside a context manager."""

    def __init__(self, engine: Engine, scope: Callable[[], AbstractContextManager[object]]) -> None:
        self._held, self.scope, self.report = [engine], scope, engine.report

    def prepare(self, inputs: Mapping[str, Value], outputs: Mapping[str, Target]) -> Call:
        return _ScopedCall(self._held[0].prepare(inputs, outputs), self)


class _ScopedCall(Call):
    def __init__(self, call: Call, engine: _ScopedEngine) -> None:
        self.held, self._engine = [call], engine

    def run(self, contended: bool) -> list[Value]:
        with self._engine.scope():
            return self.held[0].run(contended)

    def stop(self) -> None:
        self.held[0].stop()


class _ExclusiveEngine(_ScopedEngine):
    """Loads, runs and frees only while it holds the device's lock."""

    def __init__(self, load: Callable[[], Engine], lock: threading.RLock) -> None:
        with lock:
            super().__init__(load(), lambda: lock)
        self._lock = lock
        weakref.finalize(self, _drop, self._held, lock)

    def prepare(self, inputs: Mapping[str, Value], outputs: Mapping[str, Target]) -> Call:
        call = _ScopedCall(self._held[0].prepare(inputs, outputs), self)
        weakref.finalize(call, _drop, call.held, self._lock)
        return call


def _drop(held: list[Any], lock: threading.RLock) -> None:
    with lock:
        held.clear()


DRIVER = OrtDriver
