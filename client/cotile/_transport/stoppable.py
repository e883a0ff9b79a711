"""Waits that another thread can end, by a flag that tells nobody when it is set."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cotile._api.model import Model, Retry
from cotile._transport.calls import Deadline
from cotile._transport.direct.lanes import Lanes
from cotile._transport.link import RunSpec, WorkerConnection
from cotile_proto.errors import Cancelled, DeviceLost, Timeout, Unavailable

_LOOK_EVERY = 0.005


class Stoppable(Deadline):
    """A deadline that also passes once `stopped()` is true."""

    def __init__(self, stopped: Callable[[], bool], timeout: float | None = None) -> None:
        super().__init__(timeout)
        self._stopped = stopped

    def left(self) -> float | None:
        return 0.0 if self._stopped() else super().left()

    def passed(self) -> Any:
        return Cancelled("Exiting due to terminate flag being set to true.") if self._stopped() else super().passed()

    def check(self) -> None:
        if self.left() == 0:
            raise self.passed()

    def acquire(self, lock: Any) -> None:
        self.check()  # Or a series of short waits, such as the pieces of an upload, would never stop.
        while not lock.acquire(timeout=_LOOK_EVERY):
            self.check()


def run(model: Model, inputs: Mapping[str, Any], outputs: Sequence[str] | None, until: Stoppable) -> dict[str, Any]:
    """`Model.run`, cancelled when `until` passes."""
    terms, tile, retry = model._terms(outputs, None, ()), model._handle.tile, Retry(model._handle, inputs, until)
    until.check()
    if tile is None or tile.calls.lost:
        tile, terms = retry.prepare(terms, None)
    while True:
        try:
            return _attempt(tile, terms, inputs, until)
        except (DeviceLost, Unavailable) as loss:
            tile, terms = retry.prepare(terms, loss)


def _attempt(tile: WorkerConnection, terms: RunSpec, inputs: Mapping[str, Any], until: Stoppable) -> dict[str, Any]:
    if not isinstance(lanes := tile.road, Lanes):
        return lanes.run(terms, inputs, until)
    lane = lanes.take(until)
    try:
        route = lane.send(terms, inputs, until)
        while True:
            with suppress(Timeout):
                lane.wait(route, Deadline(_LOOK_EVERY))
                break
            until.check()
        return lane.receive(route)
    finally:
        lanes.give_back(lane)
