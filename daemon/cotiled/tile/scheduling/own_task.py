"""The worker's own use of the device, such as a load, as a task that the policies can order."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from cotile_proto.v1.tile_pb2 import NORMAL
from cotile_proto.v1.trace_pb2 import Phase
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.flows import Flow
from cotiled.tile.scheduling.loop import unlocked
from cotiled.tile.scheduling.task import NoReplies, Task
from cotiled.tile.scheduling.timeline import Kind


class OwnTask(Task):
    """Does `work`. `then` gets its result or its exception, under the lock."""

    #: The front bounds its time, which may be far more than a submission's.
    watched = False

    def __init__(self, kind: str, work: Callable[[], Any], then: Callable[[Any], object]) -> None:
        super().__init__(NoReplies(), 0, Cost(1.0))
        self._kind, self._work, self.flow = kind, work, Flow(NORMAL)
        self._outcome: list[Any] = []
        self.watch(lambda _: then(self.error or self._outcome.pop()))

    @property
    def kind(self) -> str:
        return self._kind

    def first_phase(self) -> Kind:
        return Phase.RUNNING

    @unlocked
    def execute(self, tasks: Sequence[Self], contended: bool) -> None:
        try:
            self._outcome.append(self._work())
        except Exception as error:
            self._outcome.append(error)
