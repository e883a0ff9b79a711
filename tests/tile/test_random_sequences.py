"""Seeded sequences of submit, free, cancel and disconnect, against a model of what each buffer holds."""

import random
from dataclasses import dataclass

import pytest

import cotile
from tests.daemon import until
from tests.tile.rigs import N, memory, on, rig_for, value


@dataclass(eq=False)
class Step:
    event: cotile.Event
    x: int
    y: int
    after: list
    cancelled: bool = False
    failed: bool = False


class Player:
    """One client. `values` has None for a buffer that a stopped run may have half written."""

    def __init__(self, client, chance):
        self.client, self.rig, self.chance = client, rig_for(client), chance
        self.queues = [self._queue() for _ in range(3)]
        self.buffers, self.values, self.steps = {}, [], []
        self.outcomes = set()

    def _queue(self):
        return self.client.queue(self.chance.random() < 0.5, self.chance.random() < 0.5)

    def allocate(self):
        self.buffers[len(self.values)] = self.rig.buffer()
        self.values.append(0)

    def submit(self):
        while len(self.buffers) < 4:
            self.allocate()
        x, y = self.chance.choices(list(self.buffers), k=2)
        after = [step for step in self.steps if {x, y} & {step.x, step.y}]
        queue = self.chance.choice(self.queues)
        event = self.rig.step(queue, self.buffers[x], self.buffers[y], [step.event for step in after])
        self.steps.append(Step(event, x, y, after))

    def free(self):
        if self.buffers:
            self.buffers.pop(self.chance.choice(list(self.buffers))).free()

    def collect(self):
        if self.buffers:
            del self.buffers[self.chance.choice(list(self.buffers))]

    def cancel(self):
        if self.steps:
            step = self.chance.choice(self.steps[-2:])
            step.cancelled |= step.event.cancel()

    def replace_queue(self):
        self.queues[self.chance.randrange(3)] = self._queue()

    def check(self):
        for step in self.steps:
            doomed = any(earlier.failed for earlier in step.after)
            try:
                step.event.wait(30)
            except (cotile.Cancelled, cotile.DependencyFailed) as error:
                step.failed = True
                self.outcomes.add(type(error))
                unknown = self.values[step.x] is None
                assert step.cancelled if isinstance(error, cotile.Cancelled) else doomed or unknown
                if not doomed:
                    self.values[step.y] = None
            else:
                assert not (step.cancelled or doomed)
                self.values[step.y] = None if self.values[step.x] is None else self.values[step.x] + 1
        self.steps.clear()
        for index, buffer in self.buffers.items():
            if self.values[index] is None:
                buffer.write([index] * N)
                self.values[index] = index
            assert value(buffer) == self.values[index]


MOVES = {"submit": 20, "allocate": 2, "free": 2, "collect": 2, "cancel": 4, "replace_queue": 1, "check": 3, "leave": 1}


@pytest.mark.parametrize(("seed", "flags"), [(1, ()), (2, ("--lts",)), (3, ("--sync-each-submission",))])
@pytest.mark.parametrize("device", [on("ort:cpu"), on("sycl:cpu")])
def test_any_sequence_leaves_right_values_and_no_memory_behind(daemon_with, device, seed, flags):
    daemon, chance, outcomes = daemon_with(*flags), random.Random(seed), set()

    def join(seat):
        return Player(daemon.connect(device, "direct" if seat else "grpc"), chance)

    players = [join(seat) for seat in range(3)]
    try:
        for move in chance.choices(list(MOVES), list(MOVES.values()), k=700):
            seat = chance.randrange(3)
            if move == "leave":
                players[seat].client.close()
                players[seat] = join(seat)
            else:
                getattr(players[seat], move)()
            outcomes |= players[seat].outcomes
        for player in players:
            player.check()
        until(lambda: memory(players[0].client) == sum(4 * N * len(player.buffers) for player in players))
    finally:
        for player in players:
            player.client.close()
    until(lambda: daemon.status()["memory"]["allocated_bytes"] == 0)
    assert cotile.Cancelled in outcomes or "--lts" in flags  # There, every free lets gathered work go.
