"""A loaded model, and plain runs of it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from cotile._api.buffer import Buffer, BufferBase
from cotile._api.handle import ModelHandle
from cotile._api.metadata import ModelMetadata, NodeArg, model_metadata, node_args
from cotile._transport.retry import back_off
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile._transport.worker import RunSpec
from cotile_proto import options
from cotile_proto.errors import DeviceLost, Error, InvalidArgument
from cotile_proto.retry import LOSSES, RetryPolicy
from cotile_proto.tensors.shapes import Predicted, Shape
from cotile_proto.v1.service_pb2 import Request, ShapesRequest


def names(given: Iterable[str] | None) -> tuple[str, ...]:
    """The names of outputs, where one name stands for a list of it."""
    return () if not given else (given,) if isinstance(given, str) else tuple(given)


class ModelBase:
    """What the plain and the asyncio model share."""

    _buffer_type: type[BufferBase]

    def __init__(self, handle: ModelHandle, priority: int) -> None:
        self._handle, self._priority = handle, priority
        #: The outputs that the last ordinary run asked for, and its spec.
        self._usual: tuple[Iterable[str] | None, RunSpec | None] = None, None

    @property
    def inputs(self) -> list[NodeArg]:
        return node_args(self._handle.loaded.record.signature.inputs)

    @property
    def outputs(self) -> list[NodeArg]:
        return node_args(self._handle.loaded.record.signature.outputs)

    @property
    def initializers(self) -> list[NodeArg]:
        """The initializers that a run may override."""
        return node_args(self._handle.loaded.record.signature.initializers)

    @property
    def metadata(self) -> ModelMetadata:
        return model_metadata(self._handle.loaded.record.signature.metadata)

    @property
    def device(self) -> str:
        return self._handle.loaded.device

    @property
    def digest(self) -> str:
        """The BLAKE3 of the model's file."""
        return self._handle.loaded.digest

    @property
    def precision(self) -> str:
        """What the device computes in, where its driver chooses: "f32", "f16" or "bf16". Otherwise empty."""
        return self._handle.loaded.record.precision

    @property
    def placement(self) -> dict[str, list[str]]:
        """The nodes that each provider took."""
        return {part.provider: list(part.nodes) for part in self._handle.loaded.record.placement}

    def output_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int | None, ...] | None]:
        """The outputs' shapes for these inputs' shapes. None is a size, or a rank, that depends on the data.

        It blocks until the model has been analysed, which at its first load may take some seconds.
        """
        if not isinstance(shapes, Mapping) or not all(isinstance(shape, Iterable) for shape in shapes.values()):
            raise InvalidArgument("output_shapes takes a mapping from each input's name to its shape")
        given = {
            name: tuple(options.integer(f"the shape of {name!r}", size) for size in shape)
            for name, shape in shapes.items()
        }
        pending, predicted = self._handle.pending, self._handle.info.contract.output_shapes(given)
        return (
            finish(self._handle.connection.retrying(lambda: self._ask_shapes(given), FOREVER)) if pending else predicted
        )

    async def _ask_shapes(self, given: Mapping[str, Shape]) -> dict[str, Predicted]:
        await self._handle.restore(FOREVER)
        request = Request(output_shapes=ShapesRequest(model=self._handle.number))
        for name, shape in given.items():
            request.output_shapes.inputs.shapes[name].dims.extend(shape)
        link = await self._handle.connection.link(FOREVER)
        found = (await link.calls.start(request).result(FOREVER)).shapes.shapes
        return {
            name: None if found[name].unknown_rank else tuple(None if size < 0 else size for size in found[name].dims)
            for name in self._handle.info.contract.outputs
        }

    def __repr__(self) -> str:
        return f"<{self.__module__}.Model {self.digest[:12]} on {self.device}>"

    async def _run(
        self, inputs: Mapping[str, Any], outputs: Iterable[str] | None, keep: Iterable[str], waiter: Waiter
    ) -> dict[str, Any]:
        """Makes a plain run, for the plain, stoppable and asyncio SDKs alike."""
        handle, (asked, spec), policy = self._handle, self._usual, None
        ordinary = waiter.timeout is None and not keep and not handle.connection.exclusive
        # A lane knows a repeated run by the identity of its spec.
        if not (ordinary and spec and spec.model is handle.info and type(outputs) is type(asked) and outputs == asked):
            exclusive = bool(handle.connection.exclusive)
            spec = RunSpec(
                handle.info, names(outputs), names(keep), self._buffer_type, self._priority, waiter.timeout, exclusive
            )
            if ordinary and (outputs is None or type(outputs) in (list, tuple)):
                self._usual = copy.copy(outputs), spec
        while True:
            if not (worker := handle.worker) or worker.calls.lost:
                worker = await handle.restore(waiter)
            if spec.model is not handle.info:
                spec = spec._replace(model=handle.info)
            try:
                if worker.writers and isinstance(inputs, Mapping):
                    await worker.wait_for_writers(inputs.values(), waiter)
                return await worker.run(spec, inputs, waiter)
            except LOSSES as loss:
                if isinstance(inputs, Mapping) and any(isinstance(value, BufferBase) for value in inputs.values()):
                    raise  # That input was lost with the worker.
                policy = policy or handle.connection.dialer.retry_policy()
                spec = await self._retry_spec(spec, loss, policy, waiter)
            except InvalidArgument:
                if handle.source or not await self._was_replaced(spec, waiter):
                    raise

    async def _was_replaced(self, spec: RunSpec, waiter: Waiter) -> bool:
        """Whether a run was checked against a named model that has given way to one with other inputs or outputs."""
        await self._handle.catch_up(waiter)
        old, new = spec.model.contract, self._handle.info.contract
        return old.inputs != new.inputs or old.outputs.keys() != new.outputs.keys()

    async def _retry_spec(self, spec: RunSpec, loss: Error, policy: RetryPolicy, waiter: Waiter) -> RunSpec:
        """Backs off, and returns the next attempt's spec. A retry after a crash is isolated, and fails on another."""
        connection = self._handle.connection
        await back_off(policy, loss, waiter)
        if not isinstance(loss, DeviceLost):
            return spec
        await connection.retrying(lambda: connection.worker(waiter), waiter)
        if fault := connection.faults.pop(spec.ticket, None):
            raise fault from None
        return spec._replace(retries=spec.retries + 1, ticket=next(connection.numbers))


class Model(ModelBase):
    """From `Client.load` or `Client.model`. It is safe from many threads, across a fork, and in a pickle."""

    _buffer_type = Buffer

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
        *,
        keep: Iterable[str] = (),
    ) -> dict[str, Any]:
        """Returns the outputs by name. Those in `keep` stay on the device, as Buffers.

        If the worker or the daemon is lost, the run is tried again, unless an input lived on the device.
        """
        return finish(self._run(inputs, outputs, keep, FOREVER if timeout is None else Waiter(timeout)))

    def close(self) -> None:
        """Gives this client's reference back, as garbage collection would."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
