"""Decides what runs next. Pure logic: it is given the time, and knows no device.

Each flow (one client at one priority) is charged the device time that it uses, divided by its weight,
and the flow that has spent least goes next. So equal flows get equal time, whatever their requests
cost, and a low one gets little but never nothing.
"""

import math
from collections.abc import Hashable
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from cotile_proto.v1.tile_pb2 import HIGH, LOW, NORMAL
from cotiled.tile.scheduling.task import Cost

WEIGHTS: dict[int, float] = {HIGH: 8.0, NORMAL: 1.0, LOW: 0.125}
#: The most that a flow can save up by being idle, in seconds of the tile.
CREDIT = 0.05
#: A run that has lasted this long no longer keeps other clients out.
OVERDUE = 0.25
#: How long runs stay narrow after a crowd was seen.
CROWD_MEMORY = 0.02
#: How long a lane is kept for a flow that is owed time and has just been answered.
GRACE = 0.0005
#: How long a lane waits for the callers of a merged run to come back: a share of that run, and at most.
REGROUP_SHARE, REGROUP_MOST = 1 / 16, 0.002

_spent = attrgetter("spent")


class Flow:
    __slots__ = ("running", "spent", "urgent", "waiting", "weight")

    def __init__(self, priority: int) -> None:
        self.weight, self.urgent = WEIGHTS[priority], priority == HIGH
        self.spent = 0.0
        self.running = 0
        self.waiting: list[Work] = []


class Work(Protocol):
    flow: Flow
    cost: Cost
    arrived: float
    alone: bool
    group: Hashable
    share: float
    batchable: bool


W = TypeVar("W", bound=Work)


class Dispatch(Generic[W]):
    """Work that goes to the device together, on `width` lanes."""

    __slots__ = ("alone", "prepaid", "started", "width", "works")

    def __init__(self, works: list[W], width: int, started: float) -> None:
        self.works, self.width, self.started = works, width, started
        self.alone = works[0].alone
        self.prepaid = 0.0


class Scheduler(Generic[W]):
    def __init__(self, lanes: int, widens: bool, batch_wait: float = 0.0) -> None:
        self.lanes, self.batch_wait = lanes, batch_wait
        self._widens = widens
        #: From this many runs at once, one core each does more than all cores in turn.
        self._crowd = max(2, lanes // 2)
        self._crowded_until = 0.0
        self._flows: list[Flow] = []
        self._demand = 0
        self._clock = 0.0
        self._expected: Flow | None = None
        self._expected_until = 0.0
        #: After a merged run: its group, a lane's part of the crowd, and how long that is waited for.
        self._regrouping: tuple[Hashable, int, float] = None, 0, 0.0
        self.running: list[Dispatch[W]] = []
        #: After `take` has answered None: when to ask again, even if nothing happens meanwhile.
        self.ask_again: float | None = None

    def waiting(self) -> bool:
        return bool(self._flows)

    def add(self, work: W, now: float) -> None:
        flow = work.flow
        if not flow.waiting:
            self._flows.append(flow)
            if flow.spent < self._clock - CREDIT:
                flow.spent = self._clock - CREDIT
        flow.waiting.append(work)
        self._demand += 1
        if self._demand >= self._crowd:
            self._crowded_until = now + CROWD_MEMORY

    def remove(self, work: W) -> None:
        self._pop(work.flow, work.flow.waiting.index(work))
        self._demand -= 1

    def take(self, now: float) -> Dispatch[W] | None:
        self.ask_again = None
        flows = self._flows
        if not flows:
            return None
        if self.batch_wait and not (flows := self._done_lingering(now)):
            return None
        flow = min(flows, key=_spent)
        if self.running:
            if self.running[0].alone or flow.waiting[0].alone:
                return None  # The tile empties for work that runs alone, and stays empty around it.
            if not (flows := self._with_room(flows, now)):
                return None
            flow = min(flows, key=_spent)
        elif flow.spent > self._clock:
            self._clock = flow.spent
        if self._worth_waiting(flow, now):
            self.ask_again = self._expected_until
            return None
        if self._worth_regrouping(flow.waiting[0], now):
            self.ask_again = self._regrouping[2]
            return None
        return self._start(flow, now)

    def is_lone(self, flow: Flow, now: float) -> bool:
        """Whether the flow had the last turn, and no crowd is about."""
        return flow is self._expected and now >= self._crowded_until

    def width_if_idle(self, flow: Flow, now: float) -> int:
        """For work that starts on an idle tile without coming here. Flows that take turns are a crowd."""
        if flow is not self._expected and now < self._expected_until:
            self._crowded_until = now + CROWD_MEMORY
        self._expected, self._expected_until = flow, now + GRACE
        return self.lanes if self._widens and now >= self._crowded_until else 1

    def seize(self, work: W, width: int, started: float) -> Dispatch[W]:
        """Gives such work, once added, the turn that it has taken."""
        self._pop(work.flow, work.flow.waiting.index(work))
        work.flow.running += 1
        self.running.append(dispatch := Dispatch([work], width, started))
        return dispatch

    def extend(self, dispatch: Dispatch[W], work: W) -> None:
        """Adds work that was never waiting here to a turn."""
        dispatch.works.append(work)
        work.flow.running += 1
        self._demand += 1

    def finish(self, dispatch: Dispatch[W], now: float) -> float:
        """Returns the seconds of the tile that each work of the turn is charged."""
        self.running.remove(dispatch)
        works = dispatch.works
        if self._demand - len(works) + 1 >= self._crowd:
            self._crowded_until = now + CROWD_MEMORY
        if len(works) > 1 and works[0].batchable:
            wait = min((now - dispatch.started) * REGROUP_SHARE, REGROUP_MOST)
            self._regrouping = works[0].group, self._demand // self.lanes, now + wait
        self._demand -= len(works)
        each = (now - dispatch.started) * dispatch.width / self.lanes / len(works)
        flow = works[0].flow
        flow.spent -= dispatch.prepaid
        for work in works:
            work.flow.spent += each / work.flow.weight
            work.flow.running -= 1
        self._expected, self._expected_until = flow, now + GRACE
        return each

    def _with_room(self, flows: list[Flow], now: float) -> list[Flow]:
        """The flows that may start beside what is running."""
        fresh = [dispatch for dispatch in self.running if now - dispatch.started < OVERDUE]
        if fresh:
            self.ask_again = fresh[0].started + OVERDUE
        if sum(dispatch.width - 1 for dispatch in fresh) + len(self.running) < self.lanes:
            self._clock = max(self._clock, min(map(_spent, flows)))
            return flows
        if self.lanes == 1 or len(self.running) > self.lanes:
            return []
        # One lane is spare: for high priority, and for a client that long runs would shut out.
        return [flow for flow in flows if not flow.running and (flow.urgent or not fresh) and not flow.waiting[0].alone]

    def _worth_waiting(self, flow: Flow, now: float) -> bool:
        """A caller that waits for each answer is absent just when a lane comes free, and would lose every
        turn to longer runs. If it is owed more than such a run, the lane waits a moment for it."""
        seconds, expected = flow.waiting[0].cost.seconds, self._expected
        return (
            seconds > 4 * GRACE
            and now < self._expected_until
            and expected is not None
            and not expected.waiting
            and flow.spent - expected.spent > min(2 * seconds / flow.weight, CREDIT / 2)
        )

    def _worth_regrouping(self, head: Work, now: float) -> bool:
        """A merged run's callers come back one by one. If the first started at once, batches would stay small."""
        group, part, until = self._regrouping
        if now >= until or head.group != group or head.alone or head.flow.urgent:
            return False
        waiting = sum(len(flow.waiting) for flow in self._flows)
        return waiting < part and (waiting + 1) * head.share <= 1

    def _done_lingering(self, now: float) -> list[Flow]:
        """Leaves out the flows whose next work should still wait for others to merge with."""
        heads = [flow.waiting[0] for flow in self._flows]
        flows = []
        for head in heads:
            due = head.arrived + self.batch_wait
            if head.batchable and now < due and sum(w.share for w in heads if w.group == head.group) < 1:
                self.ask_again = min(due, self.ask_again or due)
            else:
                flows.append(head.flow)
        return flows

    def _start(self, flow: Flow, now: float) -> Dispatch[W]:
        first = self._pop(flow, 0)
        works = [first]
        if first.group is not None and not first.alone:
            self._gather(works)
        lone = first.alone or not (
            self.running or (now < self._crowded_until) or self._demand - len(works) + 1 >= self._crowd
        )
        dispatch = Dispatch(works, self.lanes if self._widens and lone else 1, now)
        # Charged ahead, so that one flow cannot take every lane before its first bill.
        dispatch.prepaid = first.cost.seconds * dispatch.width / self.lanes / flow.weight
        flow.spent += dispatch.prepaid
        for work in works:
            work.flow.running += 1
        self.running.append(dispatch)
        return dispatch

    def _gather(self, works: list[W]) -> None:
        """Adds waiting work of the same group, leaving the other lanes their part of the crowd."""
        group, room = works[0].group, 1.0 - works[0].share + 1e-9
        most = self._demand if self.batch_wait else math.ceil(self._demand / self.lanes)
        for flow in sorted(self._flows, key=_spent):
            while flow.waiting and len(works) < most:
                head = flow.waiting[0]
                if head.group != group or head.alone or head.share > room:
                    break
                room -= head.share
                works.append(self._pop(flow, 0))

    def _pop(self, flow: Flow, index: int) -> W:
        work: W = flow.waiting.pop(index)  # type: ignore[assignment]
        if not flow.waiting:
            self._flows.remove(flow)
        return work
