"""Decides what runs next. Pure logic: it is given the time, and knows no device.

Each flow (one client at one priority) is charged the device time that it uses, divided by its weight,
and the flow that has spent least goes next. So equal flows get equal time, whatever their requests
cost, and a low one gets little but never nothing.

A device has a number of slots, which is how many submissions it can usefully run at once. Where the slots are
cores, an uncontended run takes them all.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from itertools import islice
from operator import attrgetter
from typing import Generic, Protocol, cast

from cotiled.tile.scheduling.flows import CREDIT, Flow, W, Work, companions
from cotiled.tile.scheduling.regrouping import Regrouping

#: A run that has lasted this long no longer keeps other clients out.
OVERDUE = 0.25
#: How long the tile counts as contended after contention was seen.
CONTENTION_MEMORY = 0.02
#: How long a slot is kept for a flow that is owed time and has just been answered.
GRACE = 0.0005
#: Exclusive work that has waited this long keeps new work out until the running work ends, or is as old as this.
_STARVATION = 5.0
#: A batch is chosen from this many more works than it may hold, since some may not suit it.
_SPARE_CANDIDATES = 16

_spent = attrgetter("spent")


class Batcher(Protocol[W]):
    def choose(self, candidates: list[W], most: int, contended: bool) -> Mapping[W, float]:
        """The first candidate and those worth running with it, each with the portion of the time that it pays."""


class Dispatch(Generic[W]):
    """Work that goes to the device together, and takes this many slots."""

    __slots__ = ("exclusive", "overlaps", "portions", "prepaid", "reached", "slots", "started", "works")

    def __init__(self, works: list[W], slots: int, started: float) -> None:
        self.works, self.slots, self.started = works, slots, started
        self.exclusive = works[0].exclusive
        #: Whether other work was running when it began.
        self.overlaps = False
        self.prepaid = 0.0
        #: What each work of a batch pays of its time. Other works pay alike.
        self.portions: Mapping[W, float] = {}
        #: How many of the works were tried, if a failure has cut it short.
        self.reached: int | None = None


class Scheduler(Generic[W]):
    def __init__(self, slots: int, slots_are_cores: bool, batch_wait: float = 0.0) -> None:
        self.slots, self.slots_are_cores, self.batch_wait = slots, slots_are_cores, batch_wait
        #: Whether the device can run more than its slots at once.
        self.can_overlap = slots > 1
        #: From this many runs at once, one core each does more than all cores in turn.
        self._contention = max(2, slots // 2)
        self._contended_until = 0.0
        #: The flows that have work waiting, and the number of works that wait or run.
        self._flows: dict[Flow, None] = {}
        self.demand = 0
        self._clock = 0.0
        #: The flow that was answered last, and how long its next request is expected.
        self._expected: Flow | None = None
        self._expected_until = 0.0
        self._regrouping = Regrouping()
        self.running: list[Dispatch[W]] = []
        #: After `take` has answered None: when to ask again, even if nothing happens meanwhile.
        self.ask_again: float | None = None

    def waiting(self) -> bool:
        return bool(self._flows)

    def is_contended(self, slots: int) -> bool:
        """Whether a dispatch on this many slots has to leave the other cores to others."""
        return self.slots_are_cores and slots == 1

    def add(self, work: W, now: float) -> None:
        flow = work.flow
        if not flow.waiting:
            self._flows[flow] = None
            if flow.spent < self._clock - CREDIT:
                flow.spent = self._clock - CREDIT
        flow.waiting.append(work)
        if work.batchable:
            self._regrouping.arrive(work.group, now)
        self.demand += 1
        if self.demand >= self._contention:
            self._contended_until = now + CONTENTION_MEMORY

    def remove(self, work: W) -> None:
        self._pop(work.flow, work.flow.waiting.index(work))
        self.demand -= 1

    def take(self, now: float) -> Dispatch[W] | None:
        self.ask_again = None
        flows: Collection[Flow] = self._flows
        if not flows:
            return None
        if self.batch_wait and not (flows := self._past_queue_delay(now)):
            return None
        if self.running and not (flows := self._with_slot(self._past_exclusive(flows, now), now)):
            return None
        flow = min(flows, key=_spent)
        if not self.running and flow.spent > self._clock:
            self._clock = flow.spent
        if self._worth_waiting(flow, now):
            self.ask_again = self._expected_until
            return None
        if flow.waiting[0].batchable and (until := self._regroup_until(flow.waiting[0], now)):
            self.ask_again = until
            return None
        return self._start(flow, now)

    def is_uncontended(self, flow: Flow, now: float) -> bool:
        """Whether the flow had the last dispatch, and no others compete with it."""
        return flow is self._expected and now >= self._contended_until

    def bypass(self, flow: Flow, now: float) -> int:
        """Notes work that starts on an idle tile without coming here, and returns the slots that it may take."""
        if flow is not self._expected and now < self._expected_until:  # Flows that alternate contend too.
            self._contended_until = now + CONTENTION_MEMORY
        self._expected, self._expected_until = flow, now + GRACE
        return self.slots if self.slots_are_cores and now >= self._contended_until else 1

    def adopt(self, work: W, slots: int, started: float) -> Dispatch[W]:
        """Makes a dispatch of work that bypassed the scheduler, and has been added since."""
        self._pop(work.flow, work.flow.waiting.index(work))
        work.flow.running += 1
        self.running.append(dispatch := Dispatch([work], slots, started))
        return dispatch

    def extend(self, dispatch: Dispatch[W], work: W) -> None:
        """Adds work that was never waiting here to a dispatch."""
        dispatch.works.append(work)
        work.flow.running += 1
        self.demand += 1

    def finish(self, dispatch: Dispatch[W], now: float) -> float:
        """Ends a dispatch, and returns the seconds of the tile that its works are charged on average."""
        self.running.remove(dispatch)
        works = dispatch.works
        if self.demand - len(works) + 1 >= self._contention:
            self._contended_until = now + CONTENTION_MEMORY
        if dispatch.portions:
            self._regrouping.expect(works[0].group, len(works), now - dispatch.started, now)
        self.demand -= len(works)
        each = (now - dispatch.started) * (1 if dispatch.exclusive else dispatch.slots / self.slots) / len(works)
        flow = works[0].flow
        flow.spent -= dispatch.prepaid
        for work in works:
            seconds = each * len(works) * dispatch.portions[work] if dispatch.portions else each
            work.flow.spent += seconds / work.flow.weight
            work.flow.running -= 1
        self._expected, self._expected_until = flow, now + GRACE
        return each

    def _past_exclusive(self, flows: Collection[Flow], now: float) -> Collection[Flow]:
        """The flows that exclusive work lets start while something runs. The tile empties for it, and stays empty."""
        oldest = self.running[0]
        work: Work = oldest.works[0] if oldest.exclusive else min(flows, key=_spent).waiting[0]
        if work.exclusive:
            if oldest.exclusive:
                span = work.isolation
            elif work.isolation < math.inf and now - work.arrived < _STARVATION:
                span = OVERDUE  # Nobody is held up for long runs to end, until the exclusive work has waited long.
            else:
                span = max(work.isolation, _STARVATION)
            if now < oldest.started + span:
                self._ask_by(oldest.started + span)
                flows = [flow for flow in flows if flow.urgent and work.isolation <= OVERDUE]
        return [flow for flow in flows if not flow.waiting[0].exclusive or self._may_overlap(flow.waiting[0], now)]

    def _may_overlap(self, work: Work, now: float) -> bool:
        """Whether exclusive work need wait no longer for long runs. Such works take turns, each for its isolation."""
        if not work.may_overlap:
            return False
        last = next((each for each in reversed(self.running) if each.exclusive), self.running[0])
        if now < (due := last.started + work.isolation):
            self._ask_by(due)
        return now >= due

    def _with_slot(self, flows: Collection[Flow], now: float) -> Collection[Flow]:
        """The flows that may start beside what is running."""
        if not flows:
            return flows
        fresh = [dispatch for dispatch in self.running if now - dispatch.started < OVERDUE]
        if fresh:
            self._ask_by(fresh[0].started + OVERDUE)
        further = sum(dispatch.slots - 1 for dispatch in fresh if not dispatch.works[0].is_serial)
        if len(self.running) + further < self.slots:
            self._clock = max(self._clock, min(map(_spent, flows)))
            return flows
        if not self.can_overlap:
            return []
        # However many long runs there are, one slot is spare: for high priority, and for a client that they shut out.
        spare = len(fresh) <= self.slots or not any(dispatch.works[0].flow.urgent for dispatch in fresh)
        return [flow for flow in flows if not flow.running and ((flow.urgent and spare) or not fresh)]

    def _ask_by(self, when: float) -> None:
        if when < (self.ask_again or math.inf):
            self.ask_again = when

    def _worth_waiting(self, flow: Flow, now: float) -> bool:
        """Whether to keep a free slot a moment for the flow that was just answered, and is owed more than a run.

        A caller that waits for each answer is absent just when a slot comes free, and would always lose it.
        """
        seconds, expected = flow.waiting[0].cost.seconds, self._expected
        return (
            seconds > 4 * GRACE
            and now < self._expected_until
            and expected is not None
            and not expected.waiting
            and flow.spent - expected.spent > min(2 * seconds / flow.weight, CREDIT / 2)
        )

    def _regroup_until(self, head: Work, now: float) -> float:
        """Until when to wait for more of the last batches' callers; 0 if the work should start now."""
        away = self._regrouping.away(head.group, now)
        if not away or head.exclusive or head.flow.urgent:
            return 0.0
        waiting = sum(len(flow.waiting) for flow in self._flows)
        short = waiting < (self.demand + away) // self.slots and (waiting + 1) * head.share <= 1
        return self._regrouping.until if short else 0.0

    def _past_queue_delay(self, now: float) -> list[Flow]:
        """The flows whose next work has a full batch, or has waited `batch_wait` for one."""
        heads = [flow.waiting[0] for flow in self._flows]
        filled: dict[Hashable, float] = defaultdict(float)
        for head in heads:
            filled[head.group] += head.share
        flows = []
        for head in heads:
            due = head.arrived + self.batch_wait
            if head.batchable and now < due and filled[head.group] < 1:
                self._ask_by(due)
            else:
                flows.append(head.flow)
        return flows

    def _start(self, flow: Flow, now: float) -> Dispatch[W]:
        first = self._pop(flow, 0)
        works = [first]
        portions: Mapping[W, float] = {}
        contended = bool(self.running) or now < self._contended_until
        if first.group is None or first.exclusive or not self._flows:
            contended = contended or self.demand >= self._contention
        elif first.batchable:
            contended = contended or (self.demand >= self._contention and not self.batch_wait)
            portions = self._choose_batch(first, self.slots_are_cores and contended, now)
            works = list(portions)
        else:
            self._gather(works)
            contended = contended or self.demand - len(works) + 1 >= self._contention
        for work in works[1:]:
            self._pop(work.flow, work.flow.waiting.index(work))
        dispatch = Dispatch(
            works, self.slots if self.slots_are_cores and (first.exclusive or not contended) else 1, now
        )
        dispatch.overlaps = bool(self.running)
        if len(works) > 1:
            dispatch.portions = portions
        # Charged ahead, so that one flow cannot take every slot before its first bill.
        dispatch.prepaid = first.cost.seconds * dispatch.slots / self.slots / flow.weight
        flow.spent += dispatch.prepaid
        for work in works:
            work.flow.running += 1
        self.running.append(dispatch)
        return dispatch

    def _gather(self, works: list[W]) -> None:
        """Adds waiting work of the same group, leaving the other slots their part of the demand."""
        room = 1.0 - works[0].share + 1e-9
        most = self.demand if self.batch_wait else math.ceil(self.demand / self.slots)
        for work in islice(companions(works[0], self._flows), most - 1):
            if (room := room - work.share) < 0:
                break
            works.append(work)

    def _choose_batch(self, first: W, one_core: bool, now: float) -> Mapping[W, float]:
        """A batch that takes every slot may hold all the demand. Another leaves the other slots their part."""
        most = self.demand
        if not self.batch_wait and (one_core or not self.slots_are_cores):
            most = math.ceil((most + self._regrouping.away(first.group, now)) / self.slots)
        candidates = [first, *islice(companions(first, self._flows), most + _SPARE_CANDIDATES)]
        return cast(Batcher[W], first.group).choose(candidates, most, one_core)

    def _pop(self, flow: Flow, index: int) -> W:
        work = cast(W, flow.waiting.pop(index))
        if not flow.waiting:
            del self._flows[flow]
        return work
