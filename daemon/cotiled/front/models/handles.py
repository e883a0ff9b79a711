"""Gives clients handles to loaded copies, and takes them back."""

import itertools
from collections.abc import Callable

from cotile_proto.errors import Cancelled, DeviceLost, InvalidArgument, LimitExceeded
from cotile_proto.v1.internal_pb2 import Command, SetHandle
from cotile_proto.v1.service_pb2 import Loaded
from cotiled.config.settings import Settings
from cotiled.front.models.instances import Instances
from cotiled.front.sessions.table import Client, Clients, ModelHandle
from cotiled.front.tasks import Progress


def held(client: Client, handle: int) -> ModelHandle:
    if handle not in client.holdings:
        raise InvalidArgument("no such model: it was closed, or it is not this client's")
    return client.holdings[handle]


class Holdings:
    def __init__(self, settings: Callable[[], Settings], clients: Clients, instances: Instances) -> None:
        self._settings, self._clients, self._instances = settings, clients, instances
        self._handles = itertools.count(1 << 32)  # Above those that clients choose.

    async def grant(
        self, client: Client, handle: int, holding: ModelHandle, progress: Progress = lambda _: None
    ) -> Loaded:
        """Takes over a reference to the holding's copy, also when it fails."""
        instance, handle = holding.instance, handle or next(self._handles)
        had = handle in client.holdings
        try:
            if not had and len(client.holdings) >= (most := self._settings().max_client_handles):
                raise LimitExceeded(f"this client holds {most} models, which is max_client_handles; close some")
            child = await self._instances.load(instance, progress)
            if client.child not in (None, child):
                raise DeviceLost(f"the worker for {instance.worker.device.name} was replaced")
            # With no client in the worker to give it to, this still checks the buckets and compiles them.
            set_handle = SetHandle(
                client=client.id, handle=handle, model=instance.id, serving=holding.serving, options=holding.options
            )
            await instance.worker.call(child, Command(set_handle=set_handle))
            if client.key not in self._clients.by_key or (had and handle not in client.holdings):
                raise Cancelled("the client has let go of the model")
        except BaseException:
            if handle not in client.holdings:
                instance.worker.tell(Command(set_handle=SetHandle(client=client.id, handle=handle)))
            self._instances.release(instance)
            raise
        former, client.holdings[handle] = client.holdings.get(handle), holding
        if former:
            self._instances.release(former.instance)
        loaded = Loaded(
            handle=handle, device=instance.worker.device.name, record=instance.record, serving=holding.serving
        )
        loaded.record.ClearField("files")
        loaded.record.options.CopyFrom(holding.options)
        loaded.record.label = holding.name  # The entry's own may be what another user called the file.
        loaded.spirv, loaded.digest = instance.spirv, instance.source.main.digest
        return loaded

    def release(self, client: Client, handle: int) -> None:
        instance = held(client, handle).instance
        del client.holdings[handle]
        instance.worker.tell(Command(set_handle=SetHandle(client=client.id, handle=handle)))
        self._instances.release(instance)

    def leave(self, client: Client) -> None:
        del self._clients.by_key[client.key]
        if client.worker:
            client.worker.tell(Command(dismiss=client.id))
        while client.holdings:
            self._instances.release(client.holdings.popitem()[1].instance)
        client.close_files()
