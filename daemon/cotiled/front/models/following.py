"""A named model, and the clients' handles that follow its name from one model to the next."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from cotile_proto.errors import Cancelled, DeviceLost, Error, InvalidArgument, NotFound
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Port, Signature
from cotile_proto.v1.service_pb2 import Loaded, LoadRequest, Reply
from cotiled.front.models.handles import HandleTable, ModelHandle
from cotiled.front.models.instance import ModelInstance, Reference
from cotiled.front.models.instances import Instances
from cotiled.front.models.sources import Incomplete
from cotiled.front.supervisor.devices import kind_of
from cotiled.front.tasks import Progress

_MOST_CHANGES = 8


@dataclass(eq=False)
class NamedModel:
    request: LoadRequest
    reference: Reference

    @property
    def instance(self) -> ModelInstance:
        return self.reference.instance

    @property
    def device(self) -> str:
        return kind_of(self.instance.worker.device.name)

    @property
    def signature(self) -> Signature:
        assert self.instance.record
        return self.instance.record.signature


def _described(port: Port) -> str:
    """A port's type and shape. What a varying size is called makes no difference to a caller."""
    sizes = ", ".join(str(dim.size) if dim.HasField("size") else "?" for dim in port.shape)
    return f"{port.type}[{sizes}]" if port.ranked else port.type


def _changes(kind: str, before: Sequence[Port], after: Sequence[Port]) -> Iterator[str]:
    old, new = ({port.name: _described(port) for port in ports} for ports in (before, after))
    for name, was in old.items():
        if name not in new:
            yield f"the {kind} {name!r} has gone"
        elif new[name] != was:
            yield f"the {kind} {name!r} was {was} and is {new[name]}"
    yield from (f"the {kind} {name!r} is new" for name in new if name not in old)
    if old.keys() == new.keys() and list(old) != list(new):  # Programs take them by position, too.
        yield f"the {kind}s now come in the order {listed(new)}"


def warning_for(name: str, before: Signature, after: Signature) -> str:
    """Says how a replacement's inputs and outputs differ. It is empty if they do not."""
    found = [*_changes("input", before.inputs, after.inputs), *_changes("output", before.outputs, after.outputs)]
    if len(found) > _MOST_CHANGES:
        found[_MOST_CHANGES:] = [f"and {len(found) - _MOST_CHANGES} more"]
    return f"{name!r} now has other inputs or outputs: {'; '.join(found)}" if found else ""


class Followers:
    """The clients that have opened a name."""

    def __init__(self, instances: Instances) -> None:
        self._instances = instances
        self._tables: WeakSet[HandleTable] = WeakSet()

    async def set_handle(
        self,
        handles: HandleTable,
        number: int,
        named: NamedModel,
        progress: Progress = lambda _: None,
        *,
        serve_first: bool = True,
        own_state: bool = True,
    ) -> Loaded:
        """Makes a client's handle stand for the model, on the client's own tile."""
        request, client, had = named.request, handles.client, number in handles.all
        worker = client.worker = client.worker or named.instance.worker
        if kind_of(worker.device.name) != named.device:
            raise InvalidArgument(
                f"{request.name!r} is on {named.device}, and this client on {worker.device.name}; "
                f"connect with device={named.device!r}"
            )
        try:
            reference = (
                self._instances.share(named.instance)
                if worker is named.instance.worker and named.instance.references
                else await self._instances.hold(worker, request.source, request.options, named.instance.owners[0])
            )
        except Incomplete:
            raise NotFound(f"the files of {request.name!r} have gone from the store; load it again") from None
        self._tables.add(handles)
        with reference:
            if had and number not in handles.all:
                raise Cancelled("the client has let go of the model")
            handle = ModelHandle(reference, request.options, request.serving, request.name, serve_first, own_state)
            return await handles.set(number, handle, progress)

    async def move_to(self, named: NamedModel, warning: str) -> None:
        """Moves every handle that follows the name. That goes on even if the caller is cancelled."""
        moves = [
            self._move(handles, number, named, warning)
            for handles in self._tables
            for number, handle in handles.all.items()
            if handle.name == named.request.name
        ]
        await asyncio.shield(asyncio.gather(*moves))

    async def _move(self, handles: HandleTable, number: int, named: NamedModel, warning: str) -> None:
        if not (former := handles.all.get(number)):
            return
        try:
            loaded = await self.set_handle(
                handles, number, named, serve_first=former.serve_first, own_state=former.own_state
            )
            handles.notify(Reply(loaded=loaded))
        except (DeviceLost, Cancelled):  # It opens the name again on its next worker, or it has let go.
            return
        except Error as error:
            warning = f"{named.request.name!r} was replaced, and this client keeps the old model: {error}"
        if warning:
            handles.notify(Reply(warning=warning))
