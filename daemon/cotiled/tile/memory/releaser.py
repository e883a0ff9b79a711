"""Frees what the driver holds: behind the policy's fence, and on a thread of its own, without the worker's lock."""

import gc
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from cotile_proto.errors import Error
from cotiled import host
from cotiled.logs import log
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import Action, unlocked
from cotiled.tile.scheduling.task import client_error_or_exit


class Releaser:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._jobs: SimpleQueue[Action] = SimpleQueue()
        #: The frees that wait for a fence.
        self._fenced: dict[int, Action] = {}
        threading.Thread(target=self._work, daemon=True).start()

    @unlocked
    def retire(self, free: Action) -> None:
        """Frees something that no work names any more, when the policy allows. A finalizer may call this."""
        self._jobs.put(partial(self._executor.loop.with_lock, partial(self._fence, free)))

    def free(self, free: Action) -> None:
        """Makes a free for which the time has come. A finalizer may call this."""
        self._jobs.put(free)

    def unload(self, held: list[object], then: Action) -> None:
        """Frees the models in `held`, and calls `then` when their memory is back.

        Collecting garbage holds the GIL, so it is done only if a model outlives its last known reference.
        """
        models = [weakref.ref(model) for model in held]
        self._fence(held.clear)
        self._executor.retire(
            partial(self.finish, self._executor.retire, then, lambda: any(model() for model in models))
        )

    def finish(
        self, fence: Callable[[Action], object], then: Action, has_garbage: Callable[[], bool] = lambda: True
    ) -> None:
        """Frees all that is retired, or that only garbage holds, once `fence` has passed. Then it calls `then`."""
        with_lock = self._executor.loop.with_lock

        @unlocked
        def collect() -> None:
            if has_garbage():
                gc.collect()
            self._jobs.put(partial(with_lock, partial(fence, passed)))

        def passed() -> None:
            for free in list(self._fenced.values()):
                self._let_go(free)
            self._jobs.put(host.trim_heap)
            self._jobs.put(partial(with_lock, then))

        self._jobs.put(collect)

    def _fence(self, free: Action) -> None:
        self._fenced[id(free)] = free
        self._executor.retire(partial(self._let_go, free))

    def _let_go(self, free: Action) -> None:
        if self._fenced.pop(id(free), None):
            self.free(free)

    @unlocked
    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Error as error:
                log.warning("a free failed", error=str(client_error_or_exit(error)))
