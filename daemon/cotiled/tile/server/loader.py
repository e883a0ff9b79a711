"""Loads and unloads engines, and makes room on a device that is full."""

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cotile_proto.errors import Error, InvalidModel
from cotile_proto.v1.internal_pb2 import Response
from cotile_proto.v1.model_pb2 import Record
from cotile_proto.v1.values_pb2 import Empty
from cotiled import host
from cotiled.drivers.base import Engine, Profiler, Program
from cotiled.tile.memory.allocator import Allocator
from cotiled.tile.memory.releaser import Releaser
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import Action, unlocked
from cotiled.tile.scheduling.task import DeviceFull, client_error_or_exit

Loaded = Engine | Program | Error
Profiled = tuple[Engine, Profiler]


class Loader:
    def __init__(
        self, executor: Executor, allocator: Allocator, releaser: Releaser, tell_front: Callable[[Response], object]
    ) -> None:
        self._executor, self._allocator, self._releaser, self._tell_front = executor, allocator, releaser, tell_front
        self._waiting_for_room: list[Action] = []
        self._numbers = itertools.count(1)
        executor.make_room = self.make_room

    def load(self, folder: Path, record: Record, seed: int | None, then: Callable[[Loaded], object]) -> None:
        self._load(partial(self._allocator.driver.load, folder, record, seed), then)

    def load_profiled(
        self, folder: Path, record: Record, seed: int | None, memory: int, then: Callable[[Profiled | Error], object]
    ) -> None:
        profilers: list[Profiler] = []

        @unlocked
        def load() -> Engine:
            engine, profiler = self._allocator.driver.load_profiled(folder, record, seed, memory)
            profilers.append(profiler)
            return engine

        def loaded(outcome: Loaded) -> None:
            assert not isinstance(outcome, Program)
            then(outcome if isinstance(outcome, Error) else (outcome, profilers.pop()))

        self._load(load, loaded)

    def _load(self, load: Callable[[], Engine | Program], then: Callable[[Loaded], object]) -> None:
        def attempt(*, last: bool) -> None:
            self._executor.load(partial(self._open, load), partial(ended, last))

        def ended(last: bool, outcome: Engine | Program | Exception) -> None:
            if isinstance(outcome, DeviceFull) and not last:
                self.make_room(partial(attempt, last=True))
            else:
                then(_load_error(outcome) if isinstance(outcome, Exception) else outcome)

        attempt(last=False)

    @unlocked
    def _open(self, load: Callable[[], Engine | Program]) -> Engine | Program:
        guard, with_lock, number = self._allocator.guard, self._executor.loop.with_lock, next(self._numbers)
        with_lock(partial(self._tell_front, Response(load_began=number)))
        try:
            with guard.probing("the model"):
                return guard.wrap(load())
        finally:
            host.trim_heap()  # An engine packs each weight before it finds it packed on disk.
            with_lock(partial(self._tell_front, Response(load_ended=number)))

    def when_dropped(self, engine: Engine, action: Action) -> None:
        """Calls `action`, under the lock, once nothing holds the engine."""
        weakref.finalize(engine, self._releaser.free, partial(self._executor.loop.with_lock, action))

    def make_room(self, then: Action) -> None:
        """Has the front unload the models that nobody holds. Its `room_made` follows those commands."""
        self._waiting_for_room.append(then)
        if len(self._waiting_for_room) == 1:
            self._tell_front(Response(room_wanted=Empty()))

    def room_made(self) -> None:
        """Frees all that can be. The policy's fence would wait for the very work that needs the room."""
        waiting, self._waiting_for_room = self._waiting_for_room, []
        self._allocator.empty_pool()
        # The first round frees the models, and the second the engines that those held.
        finish = partial(self._releaser.finish, self._executor.after_running)
        finish(partial(finish, lambda: [then() for then in waiting]))


def _load_error(error: Exception) -> Error:
    known = isinstance(error, Error | MemoryError)
    return client_error_or_exit(error if known else InvalidModel(f"the compiled model does not load: {error}"))
