"""What queues, events and buffers do on every device, under every policy."""

import pickle

import numpy as np
import pytest

import cotile
from tests.daemon import until
from tests.tile.rigs import DEVICES, N, memory, needs, rig_for, two_cores, value

#: The daemon's flags, and whether the client asks for sync-each itself.
POLICIES = {
    "plain": ((), False),
    "lts": (("--lts",), False),
    "sync": (("--sync-each-submission",), False),
    "both": (("--lts",), True),
}
SETUPS = [
    *((device, policy, "direct") for device in ("ort:cpu", "sycl:cpu") for policy in POLICIES),
    ("ort:cpu", "lts", "grpc"),
    ("sycl:cpu", "plain", "grpc"),
    ("openvino:cpu", "plain", "direct"),
    ("ort:qnn", "plain", "direct"),
]


def conformance(*abilities, policies=tuple(POLICIES)):
    """Runs a test in each setup whose device has not declared that it lacks one of the abilities."""
    able = [setup for setup in SETUPS if setup[1] in policies and not DEVICES[setup[0]][1] & set(abilities)]
    params = [pytest.param(setup, id="-".join(setup), marks=needs(setup[0])) for setup in able]
    return pytest.mark.parametrize("setup", params)


@pytest.fixture
def connect(daemon_with, setup):
    device, policy, transport = setup
    flags, alone = POLICIES[policy]
    return lambda: daemon_with(*flags).connect(device, transport, sync_each_submission=alone)


@pytest.fixture
def rig(connect):
    with connect() as client:
        yield rig_for(client)


def modes(client):
    """A queue of each of the four kinds, and whether it is in order."""
    return [(client.queue(in_order, batched), in_order) for in_order in (True, False) for batched in (False, True)]


@conformance()
def test_each_output_feeds_the_next_by_order_or_by_events(rig):
    for queue, in_order in modes(rig.client):
        x, y, after = rig.buffer(1), rig.buffer(), []
        for _ in range(70):  # Past a batched queue's limit.
            event = rig.step(queue, x, y, after)
            x, y, after = y, x, [] if in_order else [event]
        queue.synchronize(30)
        assert event.done()
        assert (value(x), value(y)) == (71, 70)


@conformance()
def test_events_order_work_across_queues_of_every_kind(rig):
    queues, x, y, after = modes(rig.client), rig.buffer(), rig.buffer(), []
    for index in (0, 1, 2, 3, 1, 3, 0, 2, 1, 0, 3, 2):
        after = [rig.step(queues[index][0], x, y, after)]
        x, y = y, x
    after[0].wait(30)
    assert value(x) == 12


@conformance()
def test_read_and_write_flush_and_wait_for_the_work_that_names_the_buffer(rig):
    for queue, _ in modes(rig.client):
        x, y = rig.buffer(1), rig.buffer()
        rig.step(queue, x, y)
        x.write([7] * N, 30)
        assert value(y) == 2
        rig.step(queue, x, y)
        assert value(y) == 8


@conformance(policies=("plain", "sync"))  # Under lts, any free flushes every queue.
def test_a_batched_queue_gathers_until_a_flush_a_wait_or_its_limit(rig):
    x, y, other = rig.buffer(), rig.buffer(), rig.client.queue()
    for in_order in (True, False):
        queue = rig.client.queue(in_order, batched=True)
        for way in ("flush", "wait", "limit"):
            events = [rig.step(queue, x, y) for _ in range(63 if way == "limit" else 2)]
            rig.step(other, x, y).wait(30)
            assert not any(event.done() for event in events)
            if way == "limit":
                rig.step(queue, x, y)
            else:
                queue.flush() if way == "flush" else events[0].wait(30)
            until(lambda: all(event.done() for event in events))  # noqa: B023


@conformance()
def test_a_failure_passes_to_what_depends_on_it_and_to_nothing_else(rig):
    x, y, z, other = rig.buffer(1), rig.buffer(), rig.buffer(), rig.client.queue()
    for queue, _ in modes(rig.client):
        failed = rig.fail(queue)
        child = rig.step(queue, x, y, [failed])
        grandchild = rig.step(other, x, y, [child])
        bystander = rig.step(queue, x, z)
        for event in (grandchild, child, rig.step(queue, x, y, [failed])):
            with pytest.raises(cotile.DependencyFailed, match=r"Timeout|RunFailed"):
                event.wait(30)
        bystander.wait(30)
        with pytest.raises((cotile.Timeout, cotile.RunFailed)):
            queue.synchronize()
        queue.synchronize()
        with pytest.raises((cotile.Timeout, cotile.RunFailed)):
            failed.wait()
        assert (value(y), value(z)) == (0, 2)


@conformance("hold")
def test_waits_time_out_and_cancelling_removes_queued_work(rig):
    x, y, z = rig.buffer(1), rig.buffer(), rig.buffer()
    for queue, in_order in modes(rig.client):
        with rig.hold(queue) as held:
            queued = rig.step(queue, x, y, [] if in_order else [held])
            dependent = rig.step(queue, x, y, [queued])
            for wait in (queued.wait, queue.synchronize, y.read):
                with pytest.raises(cotile.Timeout):
                    wait(0.002)
            assert not (held.done() or queued.done())
            assert queued.cancel()
            survivor = rig.step(queue, x, z)
        with pytest.raises(cotile.Cancelled):
            queued.wait(30)
        with pytest.raises(cotile.DependencyFailed):
            dependent.wait(30)
        survivor.wait(30)
        assert not survivor.cancel()
        assert (value(y), value(z)) == (0, 2)


@conformance("hold")
def test_cancelling_stops_running_work_where_the_driver_can(rig, setup):
    can = "stop" not in DEVICES[setup[0]][1]
    with rig.hold(rig.client.queue()) as held:
        rig.buffer(1)  # Round trips, during which it starts.
        assert held.cancel() == can
        if can:
            with pytest.raises(cotile.Cancelled):
                held.wait(30)
    if not can:
        held.wait(30)


@two_cores
@conformance("hold", "overlap", policies=("plain", "lts"))
def test_an_out_of_order_queue_lets_work_pass_a_long_submission(rig):
    queue, x, y = rig.client.queue(in_order=False), rig.buffer(1), rig.buffer()
    rig.step(queue, x, x).wait(30)
    with rig.hold(queue) as held:
        rig.step(queue, x, y).wait(30)
        assert not held.done()
    assert value(y) == 3


@conformance()
def test_a_queue_drains_when_it_is_closed_or_collected(rig):
    x, y = rig.buffer(), rig.buffer()
    for queue, _ in modes(rig.client):
        event = rig.step(queue, x, y)
        queue.close()
        assert event.done()
        event.wait()
        with pytest.raises(cotile.InvalidArgument, match="closed"):
            rig.step(queue, x, y)
    until(rig.step(rig.client.queue(batched=True), y, x).done)
    assert value(x) == 2


@conformance()
def test_a_buffer_that_is_freed_under_its_work_lasts_until_that_has_ended(rig):
    for queue, _ in modes(rig.client):
        x, y = rig.buffer(1), rig.buffer()
        event = rig.step(queue, x, y)
        x.free()
        successor = rig.buffer(50)
        event.wait(30)
        assert (value(y), value(successor)) == (2, 50)


@conformance()
def test_new_memory_is_zeroed_whoever_had_it_before(rig, connect):
    with connect() as other:
        for client in (rig.client, rig.client, other, rig.client):
            with client.alloc((3, 40_000), "uint8") as buffer:
                assert not buffer.read().any()
                buffer.write(np.full(buffer.shape, 255, np.uint8))


@conformance()
def test_views_read_and_write_their_own_elements(rig):
    array = np.arange(24, dtype=np.int16).reshape(4, 6)
    buffer = rig.client.alloc((4, 6), "int16")
    buffer.write(array)
    buffer[::2, ::-3].write([[-1, -2], [-3, -4]])
    array[::2, ::-3] = [[-1, -2], [-3, -4]]
    np.testing.assert_array_equal(buffer.T.read(), array.T)
    assert buffer[2, 5].read() == -3
    assert rig.client.alloc((0, 4)).read().shape == (0, 4)
    with pytest.raises(cotile.InvalidArgument, match="expected int16"):
        buffer.write(array.astype(np.float32))


@conformance()
def test_a_freed_or_foreign_handle_is_an_error(rig, connect):
    queue, x, freed = rig.client.queue(), rig.buffer(1), rig.buffer()
    view = freed[:]
    freed.free()
    for use in (freed.read, freed.free, view.read, lambda: rig.step(queue, x, freed)):
        with pytest.raises(cotile.InvalidArgument, match="freed"):
            use()
    with connect() as client:
        other = rig_for(client)
        own, its_queue = other.buffer(), client.queue()
        with pytest.raises(cotile.InvalidArgument, match="another client's"):
            other.step(its_queue, x, own)
        with pytest.raises(cotile.InvalidArgument, match="of this queue's client"):
            other.step(its_queue, own, own, [rig.step(queue, x, x)])
        # With the SDK's own checks out of the way, the worker refuses.
        own._allocation.handle, its_queue._handle = x._allocation.handle, queue._handle
        with pytest.raises(cotile.InvalidArgument, match="no such buffer"):
            own.read()
        with pytest.raises(cotile.InvalidArgument, match="no such queue"):
            other.step(its_queue, other.buffer(), other.buffer()).wait(30)
    assert value(x) == 2
    with pytest.raises(TypeError, match="belongs to its client"):
        pickle.dumps(x)


@conformance()
def test_garbage_collection_and_leaving_give_memory_back(rig, connect):
    queue, x, y = rig.client.queue(), rig.buffer(), rig.buffer()
    rig.step(queue, x, y).wait(30)
    with connect() as client:
        other = rig_for(client)
        gathering, held = client.queue(batched=True), other.buffer()
        other.step(gathering, held, held)
        until(lambda: memory(rig.client) == 3 * 4 * N)
        del y
    until(lambda: memory(rig.client) == 4 * N)
