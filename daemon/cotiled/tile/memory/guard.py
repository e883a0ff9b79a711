"""Stands between the tile and what a driver has loaded, so that no free and no failure escapes the tile's rules."""

import traceback
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from cotile_proto.errors import Cancelled, DeviceLost, InvalidArgument
from cotiled.drivers.base import Call, Driver, Engine, Operation, Program, Target, Value
from cotiled.tile.memory.releaser import Releaser
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.task import DeviceFull

T = TypeVar("T")


class Guard:
    def __init__(self, driver: Driver, releaser: Releaser) -> None:
        self.driver, self._releaser = driver, releaser
        self.on_accelerator = driver.device.type != "cpu"

    @unlocked
    def wrap(self, loaded: Engine | Program) -> Engine | Program:
        return _Engine(loaded, self) if isinstance(loaded, Engine) else _Program(loaded, self)

    @unlocked
    def hold(self, wrapper: object, thing: T) -> list[T]:
        """Keeps a thing while its wrapper lives, and then hands it to the releaser."""
        held = [thing]
        weakref.finalize(wrapper, self._releaser.retire, held.clear)
        return held

    @contextmanager
    def probing(self, what: str) -> Iterator[None]:
        """After a failure on an accelerator, asks whether the context has survived. A message cannot tell that."""
        try:
            yield
        except (Cancelled, DeviceLost, InvalidArgument):
            raise
        except Exception as error:
            if self.driver.has_memory:  # Its frames hold what the failed work had allocated, until the fence.
                self._releaser.retire(partial(traceback.clear_frames, error.__traceback__))
            name = self.driver.device.name
            if self.on_accelerator and not self.driver.is_alive():
                raise DeviceLost(f"{name} no longer works after {what} failed: {error}") from None
            if self.on_accelerator and isinstance(error, MemoryError):
                raise DeviceFull.of(name, what) from None
            raise


class _Program(Program):
    def __init__(self, program: Program, guard: Guard) -> None:
        self._held = guard.hold(self, program)

    def prepare(self, *launch: Any, **named: Any) -> Operation:
        return self._held[0].prepare(*launch, **named)


class _Engine(Engine):
    def __init__(self, engine: Engine, guard: Guard) -> None:
        self._held, self._guard, self.report = guard.hold(self, engine), guard, engine.report
        self.submits_calls, self.batches_empty_inputs = engine.submits_calls, engine.batches_empty_inputs

    def prepare(self, inputs: Mapping[str, Value], outputs: Mapping[str, Target]) -> Call:
        guard = self._guard
        if not (guard.on_accelerator or guard.driver.has_memory):  # Such a call holds nothing of a device's.
            return self._held[0].prepare(inputs, outputs)
        with guard.probing("a run"):
            return _Call(self._held[0].prepare(inputs, outputs), guard)


class _Call(Call):
    def __init__(self, call: Call, guard: Guard) -> None:
        self._held, self._guard = guard.hold(self, call), guard

    def run(self, contended: bool) -> list[Value]:
        with self._guard.probing("a run"):
            return self._held[0].run(contended)

    def stop(self) -> None:
        self._held[0].stop()

    def unwrapped(self) -> Call:
        return self._held[0]
