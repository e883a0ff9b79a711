"""A loaded model, and plain inference on it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from cotile._api import tensors
from cotile._api.buffer import Buffer
from cotile._api.handle import ModelHandle
from cotile._api.metadata import ModelMetadata, NodeArg, model_metadata, node_args
from cotile._transport.calls import NEVER, Deadline
from cotile._transport.connection import Patience
from cotile._transport.link import RunSpec, WorkerConnection
from cotile_proto import options
from cotile_proto.errors import DeviceLost, Error, InvalidArgument, Unavailable


class Model:
    """From `Client.load` or `Client.model`. It is safe from many threads, across a fork, and in a pickle."""

    def __init__(self, held: ModelHandle, priority: int) -> None:
        self._handle, self._priority = held, priority
        self._usual: tuple[Iterable[str] | None, RunSpec | None] = None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._handle, self._priority)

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
        held = self._handle
        deadline = NEVER if timeout is None else Deadline(timeout)
        terms = self._terms(outputs, timeout, keep)
        tile, loss = held.tile, None
        if tile and not tile.calls.lost:
            try:
                return tile.road.run(terms, inputs, deadline)
            except (DeviceLost, Unavailable) as error:
                loss = error
        retry = Retry(held, inputs, deadline)
        while True:
            tile, terms = retry.prepare(terms, loss)
            try:
                return tile.road.run(terms, inputs, deadline)
            except (DeviceLost, Unavailable) as error:
                loss = error

    def _terms(self, outputs: Iterable[str] | None, timeout: float | None, keep: Iterable[str]) -> RunSpec:
        """The same object as last time, where that will do: a lane knows a repeated run by it."""
        held, (asked, terms) = self._handle, self._usual
        plain = timeout is None and not keep and not held.connection.alone
        if plain and terms and terms.form is held.form and type(outputs) is type(asked) and outputs == asked:
            return terms
        wanted, kept = tensors.names(outputs) if outputs else (), tensors.names(keep) if keep else ()
        seconds = 0.0 if timeout is None or timeout > 1e6 else timeout or 1e-9
        terms = RunSpec(held.form, wanted, kept, self._priority, seconds, bool(held.connection.alone))
        if plain and (outputs is None or type(outputs) in (list, tuple)):
            self._usual = copy.copy(outputs), terms
        return terms

    def output_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int | None, ...] | None]:
        """The outputs' shapes for these inputs' shapes. None is a size, or a rank, that depends on the data."""
        if not isinstance(shapes, Mapping) or not all(isinstance(shape, Iterable) for shape in shapes.values()):
            raise InvalidArgument("output_shapes takes a mapping from each input's name to its shape")
        given = {
            name: tuple(options.integer(f"the shape of {name!r}", size) for size in shape)
            for name, shape in shapes.items()
        }
        return self._handle.form.contract.output_shapes(given)

    def close(self) -> None:
        """Gives this client's reference back, as garbage collection would."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cotile.Model {self.digest[:12]} on {self.device}>"


class Retry:
    """Gets a plain run going again after a loss."""

    def __init__(self, held: ModelHandle, inputs: Mapping[str, Any], deadline: Deadline) -> None:
        self._handle, self._inputs, self._deadline = held, inputs, deadline
        self._patience = Patience(held.connection.target.reconnect, deadline)

    def prepare(self, terms: RunSpec, loss: Error | None) -> tuple[WorkerConnection, RunSpec]:
        """`loss` is what the last try ended in. Waits for a tile that has the model, or raises."""
        held, connection = self._handle, self._handle.connection
        if loss:
            if any(isinstance(value, Buffer) for value in self._inputs.values()):
                raise loss
            self._patience.after(loss)
            if isinstance(loss, DeviceLost):
                connection.persist(lambda: connection.tile(self._deadline), self._deadline)
                if verdict := connection.verdicts.pop(terms.ticket, None):
                    raise verdict from None
                terms = terms._replace(retries=terms.retries + 1, ticket=next(connection.numbers))
        tile = connection.persist(lambda: held.ready(self._deadline), self._deadline)
        return tile, terms._replace(form=held.form)
