"""The scheduler against a simulated tile and clock."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotile_proto.v1.tile_pb2 import HIGH, LOW, NORMAL
from cotiled.tile.scheduling.cost import Cost
from cotiled.tile.scheduling.flows import Flow
from cotiled.tile.scheduling.scheduler import OVERDUE, Scheduler


@dataclass(eq=False)
class Work:
    flow: Flow
    seconds: float = 0.001
    arrived: float = 0.0
    exclusive: bool = False
    group: object = None
    share: float = 1.0
    batchable: bool = False
    cost: Cost = field(default_factory=Cost)
    isolation: float = float("inf")
    may_overlap: bool = False
    is_serial: bool = False

    def __post_init__(self):
        self.cost.learn(self.seconds)


@dataclass
class Caller:
    """Keeps `depth` requests outstanding, sending the next `pause` after each answer."""

    seconds: float
    depth: int = 1
    priority: int = NORMAL
    pause: float = 0.0001
    begins: float = 0.0
    exclusive: bool = False


def simulate(callers, slots=1, slots_are_cores=False, seconds=10.0):
    """Returns each caller's device time, and the longest that one of its requests waited."""
    scheduler, flows = Scheduler(slots, slots_are_cores), [Flow(caller.priority) for caller in callers]
    due = [(caller.begins, index) for index, caller in enumerate(callers) for _ in range(caller.depth)]
    used, waited, ends, now = Counter(), Counter(), {}, 0.0
    while now < seconds:
        for dispatch in [dispatch for dispatch, end in ends.items() if end <= now]:
            del ends[dispatch]
            index = flows.index(dispatch.works[0].flow)
            used[index] += scheduler.finish(dispatch, now)
            due.append((now + callers[index].pause, index))
        for when, index in [item for item in due if item[0] <= now]:
            due.remove((when, index))
            scheduler.add(Work(flows[index], callers[index].seconds, now, callers[index].exclusive), now)
        while dispatch := scheduler.take(now):
            work = dispatch.works[0]
            index = flows.index(work.flow)
            waited[index] = max(waited[index], now - work.arrived)
            ends[dispatch] = now + work.seconds / dispatch.slots
            assert len(ends) <= slots + (slots > 1)
            assert len(ends) == 1 or not any(running.exclusive for running in ends)
        again = [scheduler.ask_again] if scheduler.ask_again else []
        now = max(min([*ends.values(), *(when for when, _ in due), *again]), now + 1e-9)
    return [used[index] for index in range(len(callers))], [waited[index] for index in range(len(callers))]


@pytest.mark.parametrize(("slots", "depth"), [(1, 1), (1, 16), (2, 16), (4, 16)])
def test_callers_whose_requests_differ_tenfold_get_equal_time(slots, depth):
    cheap, dear = simulate([Caller(0.002, depth), Caller(0.02, depth)], slots)[0]
    assert cheap == pytest.approx(dear, rel=0.05)
    assert cheap + dear > 9


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_a_deep_queue_delays_another_caller_by_at_most_one_run(slots):
    waited = simulate([Caller(0.05, 64), Caller(0.001, pause=0.013, begins=1)], slots, slots_are_cores=slots > 1)[1]
    assert 0 < waited[1] <= 0.05


def test_priorities_weigh_eightfold_and_low_does_not_starve():
    high, normal, low = simulate([Caller(0.002, 4, priority) for priority in (HIGH, NORMAL, LOW)])[0]
    assert high / normal == pytest.approx(8, rel=0.1)
    assert normal / low == pytest.approx(8, rel=0.1)


def test_being_idle_saves_up_little():
    waited = simulate([Caller(0.002, 2), Caller(0.002, 2, begins=8)])[1]
    assert waited[0] < 0.1


def started(scheduler, works, now=0.0):
    for work in works:
        scheduler.add(work, now)
    return list(iter(lambda: scheduler.take(now), None))


@pytest.mark.parametrize(("slots", "starts"), [(1, False), (2, True)])
def test_high_priority_starts_beside_long_runs_if_the_driver_allows(slots, starts):
    scheduler, busy = Scheduler(slots, False), Flow(NORMAL)
    assert len(started(scheduler, [Work(busy, 5) for _ in range(4)])) == slots
    assert not started(scheduler, [Work(Flow(NORMAL))], 0.01)
    assert bool(started(scheduler, [Work(Flow(HIGH))], 0.02)) == starts


@pytest.mark.parametrize("first_is_a_retry", [True, False])
def test_retries_start_in_turn_beside_a_run_that_outlasts_their_isolation(first_is_a_retry):
    def retry():
        return Work(Flow(NORMAL), exclusive=True, isolation=5, may_overlap=True)

    scheduler = Scheduler(2, True)
    started(scheduler, [retry() if first_is_a_retry else Work(Flow(NORMAL))])
    waiting = [retry(), retry(), retry()]
    assert not started(scheduler, [*waiting, Work(Flow(NORMAL), exclusive=True, isolation=5)], 1) + started(
        scheduler, [], 4.9
    )
    [short] = started(scheduler, [], 5)
    scheduler.finish(short, 5.1)
    [long] = started(scheduler, [], 5.1)
    assert not started(scheduler, [], 10) and scheduler.ask_again == 10.1
    [last] = started(scheduler, [], 10.1)
    assert [*short.works, *long.works, *last.works] == waiting
    assert not started(scheduler, [], 100), "a request that asked for the tile goes on waiting"


def test_runs_that_go_on_and_on_do_not_shut_others_out():
    scheduler, busy, other = Scheduler(2, False), Flow(NORMAL), Flow(NORMAL)
    started(scheduler, [Work(busy) for _ in range(4)])
    assert not started(scheduler, [Work(other)], 0.01)
    assert scheduler.ask_again == OVERDUE
    assert scheduler.take(OVERDUE).works[0].flow is other


def test_a_lone_caller_gets_every_core_and_a_crowd_one_each():
    scheduler = Scheduler(4, True)
    [dispatch] = started(scheduler, [Work(Flow(NORMAL))])
    assert dispatch.slots == 4
    assert not started(scheduler, [Work(Flow(NORMAL)) for _ in range(6)], 0.001)
    scheduler.finish(dispatch, 0.002)
    assert [dispatch.slots for dispatch in started(scheduler, [], 0.002)] == [1] * 4


def test_a_lone_run_that_is_mostly_python_leaves_its_other_cores_to_newcomers():
    scheduler = Scheduler(4, True)
    assert started(scheduler, [Work(Flow(NORMAL), is_serial=True)])[0].slots == 4
    assert [dispatch.slots for dispatch in started(scheduler, [Work(Flow(NORMAL)) for _ in range(6)], 0.001)] == [1] * 3


def test_a_caller_is_lone_again_soon_after_the_crowd_has_gone():
    scheduler = Scheduler(2, True)
    for dispatch in started(scheduler, [Work(Flow(NORMAL)) for _ in range(2)]):
        scheduler.finish(dispatch, 0.001)
    assert started(scheduler, [Work(Flow(NORMAL))], 1.0)[0].slots == 2


@dataclass(frozen=True)
class Batcher:
    """Takes all the work that fits, and charges it by its shares."""

    name: str = "a"

    def choose(self, candidates, most, contended):
        totals = [total for total in accumulate(work.share for work in candidates[:most]) if total <= 1]
        return {work: work.share / totals[-1] for work in candidates[: len(totals)]}


def batchable(group="a", share=0.1, arrived=0.0, flow=None):
    return Work(flow or Flow(NORMAL), group=Batcher(group), share=share, batchable=True, arrived=arrived)


def test_waiting_work_of_one_group_merges_up_to_a_full_turn_and_a_lone_one_goes_at_once():
    assert len(started(Scheduler(1, False), [batchable()])) == 1
    [dispatch] = started(Scheduler(1, False), [batchable(share=0.25) for _ in range(6)] + [batchable("b")])
    assert [work.group.name for work in dispatch.works] == ["a"] * 4


def test_a_crowd_is_merged_into_a_batch_for_each_lane():
    assert [len(dispatch.works) for dispatch in started(Scheduler(2, True), [batchable() for _ in range(8)])] == [4, 4]


def after_a_merged_run(seconds):
    scheduler = Scheduler(2, False)
    first, _ = started(scheduler, [batchable() for _ in range(8)])
    scheduler.finish(first, seconds)
    return scheduler


def test_the_callers_of_a_merged_run_merge_again_though_they_come_back_one_by_one():
    scheduler = after_a_merged_run(0.016)
    sizes = [
        [len(dispatch.works) for dispatch in started(scheduler, [batchable()], 0.016 + n * 0.0002)] for n in range(4)
    ]
    assert sizes == [[], [], [], [4]]


@pytest.mark.parametrize(("seconds", "wait"), [(0.0016, 0.0002), (0.16, 0.005)])
def test_they_are_waited_for_only_briefly(seconds, wait):
    scheduler = after_a_merged_run(seconds)
    assert not started(scheduler, [batchable()], seconds)
    assert scheduler.ask_again == pytest.approx(seconds + wait)
    assert scheduler.take(scheduler.ask_again)


def test_other_work_urgent_work_and_a_full_batch_do_not_wait_for_them():
    for work in (batchable("b"), Work(Flow(NORMAL)), batchable(flow=Flow(HIGH)), batchable(share=0.6)):
        assert started(after_a_merged_run(0.016), [work], 0.016)


def test_the_optional_wait_ends_on_time_or_when_the_batch_is_full():
    scheduler = Scheduler(1, False, batch_wait=0.005)
    assert not started(scheduler, [batchable(share=0.4)])
    assert scheduler.ask_again == 0.005
    assert not started(scheduler, [batchable(share=0.4, arrived=0.001)], 0.001)
    assert len(scheduler.take(0.005).works) == 2
    assert len(started(Scheduler(1, False, batch_wait=9), [batchable(share=0.5), batchable(share=0.5)])) == 1


def test_each_caller_that_comes_back_renews_the_wait_for_up_to_half_a_run():
    scheduler = Scheduler(1, False)
    scheduler.finish(started(scheduler, [batchable() for _ in range(10)])[0], 0.008)
    sizes = [[len(each.works) for each in started(scheduler, [batchable()], 0.008 + n * 0.0009)] for n in range(6)]
    assert sizes == [[], [], [], [], [], [6]]


def test_callers_too_few_for_a_core_each_share_one_batch_on_every_core():
    [dispatch] = started(Scheduler(16, True), [batchable() for _ in range(6)])
    assert (len(dispatch.works), dispatch.slots) == (6, 16)


def test_each_caller_pays_its_portion_of_a_batch():
    scheduler, works = Scheduler(1, False), [batchable(share=0.1), batchable(share=0.3)]
    scheduler.finish(started(scheduler, works)[0], 0.4)
    assert [work.flow.spent for work in works] == pytest.approx([0.1, 0.3])


def served_in_batches(depths):
    """How many runs each flow gets, if it keeps so many waiting, and a run takes as long in a batch as alone."""
    scheduler, served, now = Scheduler(1, False), Counter(), 0.0
    for flow, depth in depths.items():
        for _ in range(depth):
            scheduler.add(batchable(flow=flow), now)
    while now < 20:
        dispatch = scheduler.take(now)
        scheduler.finish(dispatch, now := now + 0.002 * len(dispatch.works))
        for work in dispatch.works:
            served[work.flow] += 1
            scheduler.add(batchable(flow=work.flow), now)
    return [served[flow] for flow in depths]


def test_priorities_and_fair_shares_hold_inside_batches():
    high, normal, low = served_in_batches({Flow(HIGH): 1, Flow(NORMAL): 1, Flow(LOW): 1})
    assert (high / normal, normal / low) == pytest.approx((8, 8), rel=0.15)
    shallow, deep = served_in_batches({Flow(NORMAL): 1, Flow(NORMAL): 32})
    assert deep / shallow == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("batch_wait", [0, 1])
def test_the_steps_of_a_decision_grow_no_faster_than_the_waiting_clients(batch_wait):
    def steps(clients):
        scheduler, counted = Scheduler(2, True, batch_wait), Counter()
        for n in range(clients):
            scheduler.add(batchable(str(n % 4), share=1 / 64), 0)

        def trace(frame, event, argument):
            counted[event] += 1
            return trace

        former = sys.gettrace()
        sys.settrace(trace)
        scheduler.take(0)
        sys.settrace(former)
        return counted["line"]

    assert steps(1024) < 4.5 * steps(256)


def test_removed_work_never_starts():
    scheduler, flow = Scheduler(1, False), Flow(NORMAL)
    works = [Work(flow), Work(flow)]
    for work in works:
        scheduler.add(work, 0)
    scheduler.remove(works[0])
    assert [dispatch.works for dispatch in started(scheduler, [])] == [[works[1]]]
    assert not scheduler.waiting()


CALLERS = st.builds(
    Caller,
    seconds=st.sampled_from([0.003, 0.01, 0.04]),
    depth=st.integers(1, 6),
    priority=st.sampled_from([HIGH, NORMAL, LOW]),
    pause=st.sampled_from([0.0001, 0.01]),
    exclusive=st.booleans(),
)


@given(st.lists(CALLERS, min_size=1, max_size=5), st.integers(1, 4), st.booleans())
def test_any_mix_keeps_to_the_lanes_and_serves_everyone(callers, slots, slots_are_cores):
    assert all(simulate(callers, slots, slots_are_cores, seconds=1.0)[0])
