"""The order in which jobs get their slots."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from cotiled.front.models.restores import Restores
from cotiled.front.supervisor import slots
from cotiled.front.supervisor.slots import EXPRESS_AFTER, EXPRESS_SECONDS, Job, Slots, SlotScheduler
from cotiled.front.tasks import Requester, requester


def arrive(scheduler, user, client, now=0.0):
    scheduler.jobs.append(job := Job(Requester(user, client), now))
    scheduler.assign(now)
    return job


def test_users_take_turns_and_so_do_the_clients_of_each():
    scheduler, order = SlotScheduler(1, has_express=False), []
    for user, client in ["a1", "a1", "a1", "a2", "a2", "b3", "b3"]:
        arrive(scheduler, user, client)
    for now in range(1, 8):
        [running] = [job for job in scheduler.jobs if job.started is not None]
        order.append("".join(running.requester))
        scheduler.remove(running)
        scheduler.assign(now)
    assert order == ["a1", "b3", "a2", "b3", "a1", "a2", "a1"]


def test_the_express_slot_is_for_a_client_with_nothing_running_and_is_taken_back_from_a_long_job():
    scheduler = SlotScheduler(2)
    first, _, third = (arrive(scheduler, "a", 1) for _ in range(3))
    long = arrive(scheduler, "b", 2)
    assert long.started is None
    scheduler.assign(EXPRESS_AFTER)
    assert scheduler.express is long and third.started is None
    scheduler.assign(now := 5 * EXPRESS_SECONDS)
    assert scheduler.express is long, "nobody else wants the slot"
    small = arrive(scheduler, "c", 3, now)
    scheduler.assign(now + EXPRESS_AFTER)
    assert scheduler.express is small and long.started is None
    scheduler.remove(small)
    scheduler.assign(now + 2)
    assert long.started is None, "it has had its turn there"
    scheduler.remove(first)
    scheduler.assign(now + 3)
    assert long.started and third.started is None


def test_a_newcomer_waits_for_one_turn_in_the_express_slot_however_many_long_jobs_came_before():
    scheduler = SlotScheduler(2)
    for client in range(8):
        arrive(scheduler, "a", client)
    small = arrive(scheduler, "a", 8, EXPRESS_AFTER)
    assert scheduler.express not in (None, small)
    scheduler.assign(EXPRESS_AFTER + EXPRESS_SECONDS)
    assert scheduler.express is small


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 40)), min_size=1, max_size=12), st.integers(1, 3))
def test_every_job_ends_is_preempted_at_most_once_and_one_more_than_the_slots_run_at_most(work, count):
    scheduler, now = SlotScheduler(count), 0
    lengths = {arrive(scheduler, f"user{client % 2}", client): length for client, length in work}
    starts = {job: {job.started} - {None} for job in lengths}
    while scheduler.jobs:
        now += 1
        for job in [job for job in scheduler.jobs if job.started is not None and now - job.started >= lengths[job]]:
            scheduler.remove(job)
        scheduler.assign(now)
        running = [job for job in scheduler.jobs if job.started is not None]
        assert min(count, len(scheduler.jobs)) <= len(running) <= count + 1
        for job in running:
            starts[job].add(job.started)
    assert all(len(each) in (1, 2) for each in starts.values())


def test_models_that_many_clients_ask_for_come_back_four_at_a_time():
    async def main():
        restores, loading, at_once = Restores(), set(), []

        async def ask(client):
            async def load():
                loading.add(client)
                await asyncio.sleep(0)
                at_once.append(len(loading))
                loading.remove(client)
                return client

            requester.set(Requester("a", client))
            return await restores.in_slot(load)

        assert await asyncio.gather(*map(ask, range(12))) == list(range(12))
        assert max(at_once) in (4, 5)  # On a slow machine, the express slot may open.

    asyncio.run(main())


def test_preempted_work_is_cancelled_and_done_again(monkeypatch):
    monkeypatch.setattr(slots, "EXPRESS_AFTER", 0)
    monkeypatch.setattr(slots, "EXPRESS_SECONDS", 0)

    async def main():
        shared, go, began = Slots(1), asyncio.Event(), []

        async def run(client):
            async def work():
                began.append(client)
                await (asyncio.sleep(0) if client == 3 else go.wait())
                return client

            return await shared.run(Requester("a", client), work, lambda: None)

        tasks = [asyncio.create_task(run(client)) for client in (1, 2, 3)]
        await tasks[2]
        go.set()
        assert await asyncio.gather(*tasks) == [1, 2, 3] == began[:3] and began[3:] == [2]

    asyncio.run(main())
