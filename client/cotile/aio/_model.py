"""Plain runs on an event loop. On the direct road the loop itself watches the lane's socket."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import cotile
from cotile._api.metadata import ModelMetadata, NodeArg
from cotile._api.model import Retry
from cotile._transport.calls import NEVER, Deadline
from cotile._transport.direct.lanes import Lane, Lanes
from cotile._transport.direct.template import RequestTemplate
from cotile._transport.link import RunSpec, WorkerConnection
from cotile.aio._handles import await_writers, unwrapped, wrapped
from cotile.aio._waits import Context, Turns, answer, on_thread, wake, within
from cotile_proto.errors import DeviceLost, Unavailable


class _WouldWait(Exception):
    pass


class _AtOnce(Deadline):
    def acquire(self, lock: Any) -> None:
        if not lock.acquire(blocking=False):
            raise _WouldWait


_AT_ONCE = _AtOnce(None)


class Model:
    """As `cotile.Model`."""

    def __init__(self, context: Context, model: cotile.Model) -> None:
        self._context, self._plain = context, model

    @property
    def inputs(self) -> list[NodeArg]:
        return self._plain.inputs

    @property
    def outputs(self) -> list[NodeArg]:
        return self._plain.outputs

    @property
    def initializers(self) -> list[NodeArg]:
        return self._plain.initializers

    @property
    def metadata(self) -> ModelMetadata:
        return self._plain.metadata

    @property
    def device(self) -> str:
        return self._plain.device

    @property
    def digest(self) -> str:
        return self._plain.digest

    @property
    def precision(self) -> str:
        return self._plain.precision

    @property
    def placement(self) -> dict[str, list[str]]:
        return self._plain.placement

    async def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        *,
        keep: Iterable[str] = (),
    ) -> dict[str, Any]:
        """The inputs must stay as they are until this returns."""
        if timeout is None:
            return await self._run(self._plain._terms(outputs, None, keep), unwrapped(inputs))
        async with within(Deadline(timeout)):
            return await self._run(self._plain._terms(outputs, timeout, keep), unwrapped(inputs))

    async def _run(self, terms: RunSpec, inputs: Mapping[str, Any]) -> dict[str, Any]:
        held, turns, retry = self._plain._handle, self._context.turns, None
        buffers = await await_writers(inputs)
        while True:
            try:
                async with turns.runs:
                    if (tile := held.tile) and not tile.calls.lost:
                        terms = terms if terms.form is held.form else terms._replace(form=held.form)
                        results = await _attempt(turns, tile, terms, inputs)
                        return wrapped(self._context, results) if terms.keep else results
                loss = None
            except (DeviceLost, Unavailable) as error:
                if buffers:
                    raise
                loss = error
            await turns.once(held, lambda: held.connection.persist(held.ready))
            if loss:
                retry = retry or Retry(held, inputs, NEVER)
                async with turns.thread:
                    terms = (await on_thread(partial(retry.prepare, terms, loss)))[1]

    def output_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int | None, ...] | None]:
        return self._plain.output_shapes(shapes)

    async def close(self) -> None:
        self._plain.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._plain).replace("cotile.", "cotile.aio.", 1)


async def _attempt(turns: Turns, tile: WorkerConnection, terms: RunSpec, inputs: Mapping[str, Any]) -> dict[str, Any]:
    road: Any = tile.road
    if not isinstance(road, Lanes):
        await turns.credit(tile.calls)
        pending = road.start(terms, inputs, NEVER)
        try:
            await answer(pending)
        except asyncio.CancelledError:
            if terms.keep:  # Should the buffers come all the same, they get an owner that frees them.
                pending.when_done(lambda: pending.error or road.finish(pending))
            raise
        return road.finish(pending)  # type: ignore[no-any-return]
    if not (sent := _send_at_once(road, terms, inputs)):
        async with turns.thread:  # A new lane or a larger arena takes an exchange with the worker.
            sent = _send_at_once(road, terms, inputs) or await on_thread(
                lambda: _send(road, road.take(NEVER), terms, inputs, NEVER), lambda late: road.give_back(late[0])
            )
    lane, route = sent
    loop, fd = asyncio.get_running_loop(), lane.socket.fileno()
    try:
        loop.add_reader(fd, wake, readable := loop.create_future())
        try:
            await readable
        finally:
            loop.remove_reader(fd)
        return lane.receive(route)
    finally:
        road.give_back(lane)


def _send_at_once(lanes: Lanes, terms: RunSpec, inputs: Mapping[str, Any]) -> tuple[Lane, RequestTemplate] | None:
    try:
        lane = lanes.idle.pop()
    except IndexError:
        return None
    try:
        return _send(lanes, lane, terms, inputs, _AT_ONCE)
    except _WouldWait:
        return None


def _send(
    lanes: Lanes, lane: Lane, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline
) -> tuple[Lane, RequestTemplate]:
    try:
        return lane, lane.send(terms, inputs, deadline)
    except BaseException:
        lanes.give_back(lane)
        raise
