"""Plain runs: whose results are, and what threads, forks and time-outs do to them."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cotile
from tests import models
from tests.daemon import until

LARGE = 150_528


def full(size, value):
    return np.full(size, value, np.float32)


def shared_bytes(daemon):
    return sum(c["memory"]["shared_bytes"] for c in daemon.status()["clients"] if c["pid"] == os.getpid())


@pytest.mark.parametrize("size", [4, LARGE])
def test_no_later_run_changes_a_result(client, size):
    model = client.load(models.add())
    results = [model.run({"x": full(size, step)})["y"] for step in range(40)]
    results[0][:] = -1
    client.close()
    assert [set(result.tolist()) for result in results] == [{-1}, *({step + 1} for step in range(1, 40))]


def test_a_slice_keeps_a_large_result_alive(client):
    model = client.load(models.add())
    part = model.run({"x": full(LARGE, 1)})["y"][5:9]
    for _ in range(5):
        model.run({"x": full(LARGE, 7)})
    assert part.tolist() == [2] * 4


def test_a_result_can_be_the_next_input(client):
    model, x = client.load(models.add()), full(LARGE, 0)
    for _ in range(20):
        x = model.run({"x": x})["y"]
    assert set(x.tolist()) == {20}


def test_an_array_from_empty_is_read_afresh_at_each_run(client):
    model, rows = client.load(models.add()), client.empty((3, LARGE))
    for step in range(3):
        rows[:] = np.arange(3)[:, None] + 10 * step
        assert [set(model.run({"x": row})["y"].tolist()) for row in rows] == [{10 * step + n} for n in (1, 2, 3)]
    assert set(model.run({"x": rows[1, ::2]})["y"].tolist()) == {22}


def test_shared_memory_is_given_back_with_the_arrays_that_lie_in_it(daemon):
    gc.collect()  # An earlier test's results may still lie in shared memory.
    with daemon.connect() as client:
        until(lambda: not shared_bytes(daemon))
        array = client.empty(1 << 20, "uint8")
        until(lambda: shared_bytes(daemon) == array.nbytes)
        array = None
        until(lambda: not shared_bytes(daemon))


def test_ever_new_shapes_take_bounded_shared_memory_and_descriptors(daemon):
    with daemon.connect() as client:
        model = client.load(models.add())
        gc.collect()
        before = len(os.listdir("/proc/self/fd"))
        for size in range(1, 300_000, 997):
            assert model.run({"x": full(size, 1)})["y"][-1] == 2
        assert len(os.listdir("/proc/self/fd")) <= before + 4
        until(lambda: 0 < shared_bytes(daemon) <= 12 << 20)


def test_more_threads_than_lanes_each_get_their_own_answers(client):
    model = client.load(models.COUNT)
    with ThreadPoolExecutor(100) as pool:
        answers = pool.map(lambda n: model.run(models.count(300, n))["y"].item(), range(600))
        assert list(answers) == [n + 300 for n in range(600)]


def test_a_time_out_stops_the_run_and_leaves_the_client_usable(client, daemon):
    model = client.load(models.COUNT)
    for _ in range(3):
        with pytest.raises(cotile.Timeout, match=r"0\.05 s"):
            model.run(models.count(models.FOREVER), timeout=0.05)
        assert model.run(models.count(3), timeout=60)["y"].item() == 3
    until(lambda: not any(device["usage"]["queued"] for device in daemon.status()["devices"]))


def test_a_run_that_was_short_before_and_is_endless_now_holds_nobody_up(client, daemon):
    model = client.load(models.COUNT)
    for _ in range(50):
        model.run(models.count(1))
    with client.queue() as queue, daemon.connect() as other:
        endless = queue.run(model, models.count(models.FOREVER))
        if len(os.sched_getaffinity(0)) > 1:
            assert other.load(models.add()).run({"x": [1]}, timeout=60)["y"].tolist() == [2]
        assert endless.cancel()


def test_a_closed_model_or_client_says_so(client):
    first, second = client.load(models.add()), client.load(models.add())
    first.close()
    with pytest.raises(cotile.InvalidArgument, match="model is closed"):
        first.run({"x": [1]})
    assert second.run({"x": [1]})["y"].tolist() == [2]
    client.close()
    with pytest.raises(cotile.InvalidArgument, match="client is closed"):
        second.run({"x": [1]})


FORK = """
import os, sys, numpy as np, cotile
from tests import models
client = cotile.connect()
model, size = client.load(models.add()), 150_528
def run(value):
    return model.run({"x": np.full(size, value, np.float32)})["y"]
kept, dropped, source = run(1), run(2), client.empty(size)
source[:] = 3
model.run({"x": source})
go_read, go_write = os.pipe()
if not (child := os.fork()):
    os.read(go_read, 1)
    assert set(kept.tolist()) == {2} and set(dropped.tolist()) == {3} and set(source.tolist()) == {3}
    kept[:] = source[:] = -5
    assert set(model.run({"x": source})["y"].tolist()) == {-4}
    os._exit(0)
del dropped
source[:] = 8
for _ in range(5):
    run(50)
assert set(model.run({"x": source})["y"].tolist()) == {9}
os.write(go_write, b"!")
assert os.waitpid(child, 0)[1] == 0
assert set(kept.tolist()) == {2} and set(source.tolist()) == {8}
print("intact")
"""


def test_arrays_alive_at_a_fork_stay_intact_on_both_sides(daemon):
    done = daemon.python("-c", FORK)
    assert done.stdout == "intact\n", done.stderr
