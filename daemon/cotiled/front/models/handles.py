"""Gives clients handles to loaded copies, and takes them back."""

import itertools
from collections.abc import Callable

from cotile_proto.errors import Cancelled, DeviceLost, InvalidArgument, LimitExceeded
from cotile_proto.v1.internal_pb2 import Grant, Order
from cotile_proto.v1.service_pb2 import Loaded
from cotiled.config.settings import Settings
from cotiled.front.models.instances import Copies
from cotiled.front.sessions.table import Client, Clients, Holding
from cotiled.front.tasks import Progress


def held(client: Client, handle: int) -> Holding:
    if handle not in client.holdings:
        raise InvalidArgument("no such model: it was closed, or it is not this client's")
    return client.holdings[handle]


class Holdings:
    def __init__(self, settings: Callable[[], Settings], clients: Clients, copies: Copies) -> None:
        self._settings, self._clients, self._copies = settings, clients, copies
        self._handles = itertools.count(1 << 32)  # Above those that clients choose.

    async def grant(self, client: Client, handle: int, holding: Holding, progress: Progress = lambda _: None) -> Loaded:
        """Takes over a reference to the holding's copy, also when it fails."""
        copy, handle = holding.copy, handle or next(self._handles)
        had = handle in client.holdings
        try:
            if not had and len(client.holdings) >= (most := self._settings().max_client_handles):
                raise LimitExceeded(f"this client holds {most} models, which is max_client_handles; close some")
            child = await self._copies.load(copy, progress)
            if client.child not in (None, child):
                raise DeviceLost(f"the worker for {copy.worker.device.name} was replaced")
            # With no client in the worker to give it to, this still checks the buckets and compiles them.
            grant = Grant(
                client=client.id, handle=handle, model=copy.id, serving=holding.serving, options=holding.options
            )
            await copy.worker.call(child, Order(grant=grant))
            if client.key not in self._clients.by_key or (had and handle not in client.holdings):
                raise Cancelled("the client has let go of the model")
        except BaseException:
            if handle not in client.holdings:
                copy.worker.tell(Order(grant=Grant(client=client.id, handle=handle)))
            self._copies.release(copy)
            raise
        former, client.holdings[handle] = client.holdings.get(handle), holding
        if former:
            self._copies.release(former.copy)
        loaded = Loaded(handle=handle, device=copy.worker.device.name, record=copy.record, serving=holding.serving)
        loaded.record.ClearField("files")
        loaded.record.options.CopyFrom(holding.options)
        loaded.record.label = holding.name  # The entry's own may be what another user called the file.
        loaded.spirv, loaded.digest = copy.spirv, copy.source.main.digest
        return loaded

    def release(self, client: Client, handle: int) -> None:
        copy = held(client, handle).copy
        del client.holdings[handle]
        copy.worker.tell(Order(grant=Grant(client=client.id, handle=handle)))
        self._copies.release(copy)

    def leave(self, client: Client) -> None:
        del self._clients.by_key[client.key]
        if client.worker:
            client.worker.tell(Order(dismiss=client.id))
        while client.holdings:
            self._copies.release(client.holdings.popitem()[1].copy)
        client.close_files()
