"""Handles a client's profiles. A method has the name of its field in `Request`."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from cotile_proto.errors import Error, InvalidArgument, Unsupported
from cotile_proto.ipc import descriptors
from cotile_proto.tensors import codec
from cotile_proto.text import format_size
from cotile_proto.v1 import tile_pb2 as pb
from cotile_proto.v1.service_pb2 import Reply
from cotiled.config.settings import LiveSettings, MiB
from cotiled.drivers.base import Engine, Profiler
from cotiled.tile.ops.outputs import INLINE_BYTES, Answer
from cotiled.tile.ops.shape_plan import ModelHandle
from cotiled.tile.ops.transfer import Transfer
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.server.channel import Channel
from cotiled.tile.server.client import ClientResources
from cotiled.tile.server.loader import Loader, Profiled
from cotiled.tile.server.message import Message
from cotiled.tile.server.submissions import Submissions

#: What a profile may take, unless that is more than a quarter of max_client_memory.
_MEMORY = 256 * MiB


class _Profile(NamedTuple):
    engine: Engine
    profiler: Profiler
    memory: int
    #: Whether its handle was batched before.
    batching: bool


class ProfileHandler:
    def __init__(
        self,
        channel: Channel,
        resources: ClientResources,
        submissions: Submissions,
        loader: Loader,
        settings: LiveSettings,
        invalidate: Callable[[object], object],
    ) -> None:
        """`invalidate` is called with a handle whose engine has changed."""
        self._channel, self._resources, self._submissions = channel, resources, submissions
        self._loader, self._settings, self._invalidate = loader, settings, invalidate
        #: Each goes with its handle.
        self._profiles = weakref.WeakKeyDictionary[ModelHandle, _Profile]()

    def on_start_profile(self, start: pb.StartProfile, message: Message) -> None:
        handle, quota, request = self._resources.models[start.model], self._resources.quota, message.work_id
        if (model := handle.model).program or model.per_shape:
            raise Unsupported("this device compiles a model for each shape, so no one session has a profile of it")
        if handle in self._profiles:
            raise InvalidArgument("this model is being profiled already")
        descriptors.check_room()
        quota.take_memory(memory := min(_MEMORY, self._settings.now.max_client_memory // 4))
        give_back = partial(quota.give_memory, memory)

        def loaded(outcome: Profiled | Error) -> None:
            if isinstance(outcome, Error):
                give_back()
                self._channel.fail(request, outcome)
                return
            engine, profiler = outcome
            self._loader.when_dropped(engine, give_back)  # onnxruntime keeps the events until then.
            batching = earlier.batching if (earlier := self._profiles.get(handle)) else handle.batching
            self._profiles[handle] = _Profile(engine, profiler, memory, batching)
            handle.own_engine, handle.batching = engine, False
            self._invalidate(handle)
            self._channel.reply(Reply(id=request, handle=pb.Handle(handle=profiler.start_ns)))

        self._loader.load_profiled(model.folder, model.record, handle.seed, memory, loaded)

    def on_end_profile(self, end: pb.EndProfile, message: Message) -> None:
        if not (profile := self._profiles.get(handle := self._resources.models[end.model])):
            raise InvalidArgument("this model has no profile: it has ended, or another model has taken the name")
        task = _EndTask(self._channel, message.work_id, profile)
        self._submissions.accept(task, self._resources.default_queue)
        del self._profiles[handle]
        if not handle.model.record.HasField("random"):  # Otherwise the engine has the handle's state.
            handle.own_engine, handle.batching = None, profile.batching
            self._invalidate(handle)


class _EndTask(Transfer):
    kind = "end of a profile"
    _result: Answer

    def __init__(self, channel: Channel, request: int, profile: _Profile) -> None:
        super().__init__(channel, request, profile.memory)
        self._channel, self._profile = channel, profile

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        text = np.frombuffer(self._profile.profiler.end(), np.uint8)
        reply, packer = Reply(id=self.request), codec.Packer(INLINE_BYTES, text.nbytes)
        packer.tensor(reply.outputs.values.add().tensor, text)
        self._result = reply.SerializeToString(), packer.memfd()

    def answer(self) -> None:
        if self._profile.profiler.full:
            size = format_size(self._profile.memory)
            self._channel.reply(Reply(warning=f"the profile lacks the later runs: it had taken the {size} that it may"))
        self.answer_with(*self._result)
