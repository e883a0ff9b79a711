"""What the SDK waits for and keeps alive on its caller's behalf."""

import threading

import psutil
import pytest

import cotile
from cotile._transport.deadline import Deadline
from tests import models
from tests.daemon import until
from tests.tile.rigs import ADD, NARROW, ModelRig, memory, two_cores


@two_cores
def test_a_long_submission_does_not_hold_up_the_credits_that_others_give_back(daemon_with, transport):
    with daemon_with(*NARROW).connect(None, transport) as client:
        rig, queue = ModelRig(client), client.queue(batched=True)
        x, y = rig.buffer(), rig.buffer()
        rig.step(queue, x, y).wait(30)
        with rig.hold(client.queue()) as held:
            for _ in range(40):
                rig.step(queue, x, y)
            queue.synchronize(30)
            assert not held.done()


def test_frees_that_met_a_full_socket_arrive_though_nothing_follows_them(daemon_with):
    daemon = daemon_with()
    with daemon.connect() as client:
        buffers, worker = [client.alloc(1) for _ in range(400)], psutil.Process(daemon.worker())
        until(lambda: memory(client) == 1600)
        worker.suspend()
        try:
            buffers.clear()
        finally:
            worker.resume()
        until(lambda: memory(client) == 0)


def test_a_plain_run_waits_for_every_queued_run_that_fills_its_input_but_not_past_its_time_out(daemon_with, transport):
    with daemon_with().connect(None, transport) as client:
        rig, slow, other, rows = ModelRig(client), client.queue(), client.queue(batched=True), client.alloc(2)
        add = rig.add
        with rig.hold(slow):
            slow.run(add, {"x": [1]}, {"y": rows[:1]})
            assert other.run(add, {"x": [2]}, {"y": rows[1:]}).cancel()
            with pytest.raises(cotile.Timeout):
                add.run({"x": rows}, timeout=0.3 if transport == "direct" else 0.01)  # Past the scheduler's OVERDUE.
        assert add.run({"x": rows})["y"].tolist() == [3, 1]


def test_writing_part_of_what_a_failed_run_spoiled_does_not_clear_the_rest(daemon_with):
    with daemon_with().connect() as client:
        rows = client.alloc(3)
        client.queue().run(client.load(models.LOOKUP), {"index": [1, 99, 2]}, {"y": rows})
        rows[1:2].write([5])
        assert rows[1].read() == 5
        for part in (rows[0], rows[2]):
            with pytest.raises(cotile.DependencyFailed):
                part.read()
            part.write(6)
        assert rows.read().tolist() == [6, 5, 6]


def test_a_buffer_or_an_event_keeps_its_client_connected(daemon_with, transport):
    def submit(client):
        return client.queue(batched=True).run(client.load(ADD), {"x": [1]})

    buffer = daemon_with().connect(None, transport).alloc(2)
    event = submit(daemon_with().connect(None, transport))
    assert buffer.read().tolist() == [0, 0]
    assert event.result(30)["y"].tolist() == [2]


def test_an_interrupt_just_as_a_lock_is_got_does_not_leave_it_held():
    class Interrupted(Deadline):
        def acquire(self, lock):
            super().acquire(lock)
            raise KeyboardInterrupt

    lock = threading.RLock()
    with pytest.raises(KeyboardInterrupt):
        Interrupted(None).holding(lock, dict)
    with pytest.raises(RuntimeError, match="un-acquired"):
        lock.release()
