"""A client's handles to model instances."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cotile_proto.errors import Cancelled, DeviceLost, InvalidArgument, LimitExceeded
from cotile_proto.v1.internal_pb2 import Command, SetHandle
from cotile_proto.v1.model_pb2 import CompileOptions
from cotile_proto.v1.service_pb2 import Loaded, Reply, Serving
from cotiled.config.settings import LiveSettings
from cotiled.front.models.analyses import Analyses
from cotiled.front.models.caveats import seed_caveats
from cotiled.front.models.instance import ModelInstance, Reference
from cotiled.front.models.instances import Instances
from cotiled.front.supervisor.placement import Attachment
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.tasks import Progress

_numbers = itertools.count(1 << 32)  # Above those that clients choose.


class ModelHandle(NamedTuple):
    reference: Reference
    options: CompileOptions
    serving: Serving
    #: The name that it follows, if it was opened by one.
    name: str = ""
    #: Whether the client can take the analysis later.
    serve_first: bool = True
    #: Whether it draws from a random sequence of its own, and not from the instance's.
    own_state: bool = True
    #: What its client calls the file. Another user may have loaded the instance under another label.
    label: str = ""

    @property
    def instance(self) -> ModelInstance:
        return self.reference.instance

    def describe(self, number: int) -> Loaded:
        instance, device = self.instance, self.instance.worker.device
        loaded = Loaded(handle=number, device=device.name, record=instance.record, serving=self.serving)
        loaded.record.ClearField("files")
        loaded.record.options.CopyFrom(self.options)
        loaded.record.label = self.name  # The entry's own may be what another user called the file.
        loaded.record.warnings.extend(seed_caveats(loaded.record, self.serving, device))
        loaded.spirv, loaded.digest = instance.spirv, instance.source.main.digest
        return loaded


@dataclass
class HandleLoader:
    """Makes a handle's model ready in its worker."""

    instances: Instances
    analyses: Analyses

    async def load(self, handle: ModelHandle, progress: Progress = lambda _: None) -> ChildProcess:
        instance = handle.instance
        process = await self.instances.load(instance, progress)
        if instance.pending and (handle.serving.buckets or not handle.serve_first):
            progress("working out the output shapes")
            await self.analyses.wait(instance)
        self.analyses.start(instance, urgent=handle.serving.batching)
        return process


class HandleTable:
    def __init__(
        self, client: Attachment, loader: HandleLoader, settings: LiveSettings, notify: Callable[[Reply], object]
    ) -> None:
        """`notify` sends the client a notice."""
        self.client, self.notify, self._loader, self._settings = client, notify, loader, settings
        self.all: dict[int, ModelHandle] = {}
        self._closed = False

    def __getitem__(self, number: int) -> ModelHandle:
        if number not in self.all:
            raise InvalidArgument("no such model: it was closed, or it is not this client's")
        return self.all[number]

    async def set(self, number: int, handle: ModelHandle, progress: Progress = lambda _: None) -> Loaded:
        """Loads the handle's model, and makes `number`, or for 0 a new number, stand for it.

        The table makes a reference of its own.
        """
        instance, client, number = handle.instance, self.client, number or next(_numbers)
        worker, had = instance.worker, number in self.all
        try:
            if not had and len(self.all) >= (most := self._settings.now.max_client_handles):
                raise LimitExceeded(f"this client holds {most} models, which is max_client_handles; close some")
            process = await self._loader.load(handle, progress)
            if client.process not in (None, process):
                raise DeviceLost(f"the worker for {worker.device.name} was replaced")
            # With no client in the worker to give it to, this still checks the buckets and compiles them.
            command = SetHandle(model=instance.id, serving=handle.serving, options=handle.options)
            command.client, command.handle, command.own_state = client.admit.client, number, handle.own_state
            command.label = f"{handle.name or handle.label!r} ({instance.source.main.digest[:12]})"
            await worker.call(process, Command(set_handle=command))
            if self._closed or (had and number not in self.all):
                raise Cancelled("the client has let go of the model")
        except BaseException:
            if number not in self.all:
                self._unset(instance, number)
            raise
        handle = handle._replace(reference=handle.reference.copy())
        handle.reference.on_analysed = lambda: self.notify(Reply(loaded=handle.describe(number)))
        former, self.all[number] = self.all.get(number), handle
        if former:
            former.reference.close()
        return handle.describe(number)

    def release(self, number: int) -> None:
        handle = self[number]
        del self.all[number]
        self._unset(handle.instance, number)
        handle.reference.close()

    def _unset(self, instance: ModelInstance, number: int) -> None:
        instance.worker.tell(Command(set_handle=SetHandle(client=self.client.admit.client, handle=number)))

    def close(self) -> None:
        """Lets go of every model. The worker drops the client's handles when it is dismissed."""
        self._closed = True
        while self.all:
            self.all.popitem()[1].reference.close()
