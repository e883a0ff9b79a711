"""After any sequence of operations, cancels and disconnects, what is charged is what is held, and returns to zero.

The charges are read as a user meets them: by how much more a limit allows.
"""

import random
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import cotile
from tests import models, neighbours
from tests.daemon import until

MEMORY, HANDLES, QUEUED = 64 << 20, 200, 40
LIMITS = ("--max-user-memory", MEMORY, "--max-user-handles", HANDLES, "--max-user-queued", QUEUED)


class Actor:
    """A client, and the buffers that it holds."""

    def __init__(self, daemon, chance):
        self.client, self.chance = daemon.connect(None, chance.choice(["direct", "grpc"])), chance
        self.add, self.expand = self.client.load(models.add()), self.client.load(neighbours.EXPAND)
        self.growing = self.client.load(models.growing(6, 16))
        self.queue, self.buffers, self.events = self.client.queue(), [], []

    def _array(self):
        return np.ones(self.chance.choice([1, 1000, 100_000]), np.float32)

    def _some(self):
        return self.chance.choice(self.buffers) if self.buffers else self._array()

    def allocate(self):
        self.buffers.append(self.client.alloc(self._array().shape))

    def free(self):
        if self.buffers:
            self.buffers.pop(self.chance.randrange(len(self.buffers))).free()

    def keep(self):
        timeout = self.chance.choice([None, self.chance.uniform(1e-5, 2e-3)])
        self.buffers.append(self.add.run({"x": self._some()}, timeout=timeout, keep=["y"])["y"])

    def keep_several(self):
        timeout, row = self.chance.choice([None, self.chance.uniform(1e-5, 2e-3)]), np.ones((1, 16), np.float32)
        inputs, names = {port.name: row for port in self.growing.inputs}, [port.name for port in self.growing.outputs]
        self.buffers.append(self.growing.run(inputs, timeout=timeout, keep=names)["present3"].reshape(32))

    def submit(self):
        self.events.append(self.queue.run(self.add, {"x": self._some()}, keep=self.chance.choice([[], ["y"]])))

    def ask_for_much(self):
        self.events.append(self.queue.run(self.expand, neighbours.expansion(1 << 20)))

    def ask_for_too_much(self):
        self.expand.run(neighbours.expansion(MEMORY + 4), keep=["y"])

    def repeat_a_list(self):
        steps, buffer = self.client.command_list(), self.client.alloc(16)
        steps.run(self.add, {"x": buffer}, into={"y": buffer})
        self.events.append(self.queue.submit(steps, repeat=20))

    def cancel(self):
        if self.events:
            self.events[-1].cancel()

    def replace_queue(self):
        self.queue = self.client.queue(self.chance.random() < 0.5, self.chance.random() < 0.5)

    def settle(self):
        """Waits for its work, and returns the bytes that it then holds."""
        while self.events:
            with suppress(cotile.Cancelled, cotile.LimitExceeded):
                result = self.events.pop().result(30) or {}
                self.buffers += [each for each in result.values() if isinstance(each, cotile.Buffer)]
        self.queue = self.client.queue()  # The last one remembers its first failure.
        return sum(buffer.nbytes for buffer in self.buffers)


MOVES = [name for name in vars(Actor) if not name.startswith("_") and name != "settle"]


def fits(client, size):
    with suppress(cotile.LimitExceeded), client.alloc(size, "uint8"):
        return True
    return False


def is_charged(probe, held):
    """Whether exactly the rest of the limit can be had, beside the shared memory that is left after the attempt."""
    if fits(probe, MEMORY - held + 1):
        return False
    shown = probe.status()["memory"]
    rest = MEMORY - held - shown["shared_bytes"]
    return shown["allocated_bytes"] == held and not fits(probe, rest + 1) and fits(probe, rest)


def spare_handles(probe):
    with ExitStack() as queues, suppress(cotile.LimitExceeded):
        for count in range(HANDLES + 1):  # noqa: B007
            queues.enter_context(probe.queue())
    return count


@pytest.mark.parametrize("seed", [1, 2])
def test_the_charges_equal_what_is_held_and_return_to_zero(daemon_with, seed):
    daemon, chance = daemon_with(*LIMITS), random.Random(seed)
    with daemon.connect(None, "grpc") as probe:
        actors = [Actor(daemon, chance) for _ in range(3)]
        try:
            for _ in range(4):
                for _ in range(60):
                    index = chance.randrange(len(actors))
                    if chance.random() < 0.03:
                        actors[index].client.close()
                        actors[index] = Actor(daemon, chance)
                    with suppress(cotile.LimitExceeded, cotile.Timeout):
                        getattr(actors[index], chance.choice(MOVES))()
                held = sum(actor.settle() for actor in actors)
                until(lambda: is_charged(probe, held))  # noqa: B023
        finally:
            for actor in actors:
                actor.client.close()
        until(lambda: not probe.status()["memory"]["shared_bytes"] and is_charged(probe, 0))
        until(lambda: spare_handles(probe) == HANDLES)
        add, queue = probe.load(models.add()), probe.queue(batched=True)
        events = [queue.run(add, {"x": np.ones(1, np.float32)}) for _ in range(QUEUED + 1)]
        with pytest.raises(cotile.LimitExceeded, match="max_user_queued"):
            events.pop().wait(30)
        assert all(event.result(30)["y"] == 2 for event in events)
