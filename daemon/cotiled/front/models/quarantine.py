"""Quarantines a model that keeps crashing its worker."""

import time

from cotile_proto.errors import InvalidModel
from cotiled.front.advice import advice
from cotiled.logs import log

#: A model that has cost this many workers is refused, for this long.
_CRASHES, _SECONDS = 3, 600.0


class Quarantine:
    def __init__(self) -> None:
        #: The times of the crashes, by the model's cache key.
        self._crashes: dict[str, list[float]] = {}

    def note_crash(self, key: str, label: str, client: int | None) -> None:
        now = time.monotonic()
        self._crashes = {other: times for other, times in self._crashes.items() if now - times[-1] < _SECONDS}
        self._crashes.setdefault(key, []).append(now)
        log.warning(
            "a model cost a worker", model=label, set_aside=self.holds(key), **{"client": client} if client else {}
        )

    def holds(self, key: str) -> bool:
        return sum(time.monotonic() - when < _SECONDS for when in self._crashes.get(key, ())) >= _CRASHES

    def check(self, key: str, label: str) -> None:
        if self.holds(key):
            raise InvalidModel(
                f"{label!r} is set aside in quarantine: it crashed or hung the worker {_CRASHES} times. "
                f"It may be tried again in {_SECONDS / 60:.0f} minutes, or after a reload: {advice().reload}"
            )

    def clear(self) -> None:
        self._crashes.clear()
