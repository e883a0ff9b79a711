"""onnxruntime's profiler, kept within a size. It holds its events in memory, and writes them all when it ends."""

import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cotile_proto.errors import StorageError
from cotiled.drivers.base import Profiler
from cotiled.drivers.ort import placement

#: The memory of one event, as measured. Each has the statistics of every thread.
_EVENT_BYTES, _BYTES_A_THREAD = 1400, 64
#: These run other nodes any number of times, so a model that has one is reckoned by its time.
_REPEATING = {"BeamSearch", "GreedySearch", "Loop", "Sampling", "Scan", "SequenceMap", "WhisperBeamSearch"}
_EVENTS_A_SECOND = 40_000


class OrtProfiler(Profiler):
    def __init__(self, memory: int, threads: int) -> None:
        self._events_left = float(memory // (_EVENT_BYTES + threads * _BYTES_A_THREAD))
        self._lock = threading.Lock()

    def open(self, load: Callable[..., Any]) -> Any:
        """Loads the session. That opens its file, whose name is removed at once, so a crash leaves nothing behind."""
        try:
            with tempfile.TemporaryDirectory(prefix="cotile-") as folder:
                session = load(profile=Path(folder, "profile"))
                self._file = next(Path(folder).iterdir()).open("rb")
        except OSError as error:
            raise StorageError(f"the daemon has no temporary file for a profile: {error.strerror}") from None
        weakref.finalize(self, self._file.close)
        # Only the engine may keep the session, because the tile decides when that is freed.
        self._session, self.start_ns = weakref.ref(session), session.get_profiling_start_time_ns()
        operators = [node.op_type for nodes in placement.of_session(session).values() for node in nodes]
        self._events_a_run = len(operators) + 2
        self._events_a_second = 0 if _REPEATING.isdisjoint(operators) else _EVENTS_A_SECOND
        return session

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Counts a run's events. Once they are too many, the profile ends before the next run."""
        if self._events_left < 0 and not self.full:
            self.full = True
            self._stop()
        began = time.monotonic()
        try:
            yield
        finally:
            self._events_left -= max(self._events_a_run, (time.monotonic() - began) * self._events_a_second)

    def _stop(self) -> None:
        with self._lock:
            if session := self._session():
                session.end_profiling()

    def end(self) -> bytes:
        self._stop()
        with self._file:
            profile = self._file.read()
        if not profile.rstrip().endswith(b"\n]"):
            raise StorageError("the daemon could not write the whole profile; its temporary folder may be full")
        return profile
