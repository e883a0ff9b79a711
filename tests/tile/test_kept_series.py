"""Many kept outputs of one shape, which are allocated, described and freed together."""

import copy
import gc

import numpy as np
import pytest

import cotile
from tests import models
from tests.daemon import until
from tests.raw import Raw

CACHES, WIDTH, LIMIT = 8, 1024, 1 << 20
PASTS, PRESENTS = ([f"{prefix}{index}" for index in range(CACHES)] for prefix in ("past", "present"))
FLOAT = 1


@pytest.fixture
def daemon(daemon_with):
    return daemon_with("--max-client-memory", LIMIT, "--max-client-handles", 40)


def feed(step, caches, dtype=np.float32):
    return {"x": np.full((1, WIDTH), step, dtype)} | dict(zip(PASTS, caches, strict=True))


def first_caches(rows=1, dtype=np.float32):
    return [np.full((rows, WIDTH), -index, dtype) for index in range(CACHES)]


def columns(caches):
    return [np.asarray(cache)[:, 7].tolist() for cache in caches]


def allocated(client):
    return client.status()["memory"]["allocated_bytes"]


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int32", np.int32)])
def test_kept_caches_go_from_step_to_step_and_each_is_freed_by_itself(client, queued, kind, dtype):
    model, caches, queue = client.load(models.growing(CACHES, WIDTH, kind)), first_caches(1, dtype), client.queue()
    for step in range(5):
        inputs = feed(step, caches, dtype)
        results = queue.run(model, inputs, keep=PRESENTS).result(30) if queued else model.run(inputs, keep=PRESENTS)
        assert list(results) == PRESENTS
        caches = list(results.values())
    assert columns(caches) == [[-index, *range(5)] for index in range(CACHES)]
    del inputs, results
    caches[2].free()
    until(lambda: allocated(client) == (CACHES - 1) * caches[0].nbytes)
    with pytest.raises(cotile.InvalidArgument, match="was freed"):
        model.run(feed(5, caches, dtype), keep=PRESENTS)
    caches.clear()
    gc.collect()
    until(lambda: not allocated(client))


def test_a_copy_of_an_event_does_not_own_its_outputs_again(client):
    event = client.queue().run(client.load(models.add()), {"x": np.ones(4, np.float32)}, keep=["y"])
    assert copy.copy(event).result(30)["y"] is event.result(30)["y"]


def test_buffers_views_and_arrays_mix_and_only_some_outputs_are_kept(client):
    model = client.load(models.growing(CACHES, WIDTH))
    kept = list(model.run(feed(0, first_caches()), keep=PRESENTS).values())
    inputs = [kept[0], kept[0], kept[2][1:], kept[3][:1], kept[4][::-1], kept[5].read(), *kept[6:]]
    results = model.run(feed(1, inputs), keep=PRESENTS[1:-1])
    assert list(results) == PRESENTS
    assert [isinstance(value, cotile.Buffer) for value in results.values()] == [False, *[True] * 6, False]
    assert columns(results.values()) == [[*column, 1] for column in columns(inputs)]


@pytest.mark.parametrize(("rows", "held", "limit"), [(20, 0, "max_client_memory"), (1, 34, "max_client_handles")])
def test_a_limit_refuses_all_of_them_and_keeps_none(daemon, rows, held, limit):
    with daemon.connect(transport="grpc") as client:
        model, past = client.load(models.growing(CACHES, WIDTH)), client.alloc((2 * rows, WIDTH))
        others = [client.alloc(1) for _ in range(held)]
        with pytest.raises(cotile.LimitExceeded, match=limit):
            model.run(feed(0, [past] * CACHES), keep=PRESENTS)
        until(lambda: allocated(client) == past.nbytes + 4 * len(others))
        assert len(model.run(feed(0, [past] * CACHES), keep=PRESENTS[:2])) == CACHES


def test_a_run_of_many_arrays_that_comes_again_reads_them_again(daemon_with):
    with daemon_with().connect(transport="direct") as client:
        model = client.load(models.growing(CACHES, WIDTH))
        for step in range(6):
            (caches := first_caches())[3] += step
            assert columns(model.run(feed(step, caches)).values()) == [[cache[0, 7], step] for cache in caches]


def test_a_bad_series_of_buffers_is_refused(daemon):
    with daemon.connect() as client, Raw(daemon) as raw:
        foreign, worker = client.alloc(WIDTH), raw.open("worker")
        client.load(models.growing(2, WIDTH), name="growing").close()
        model = raw.ask(raw.front, load={"name": "growing"}).loaded.handle
        whole, short = (raw.ask(worker, allocate={"size": size}).handle.handle for size in (4 * WIDTH, 8))

        def run(**changes):
            series = {"dtype": FLOAT, "shape": [1, WIDTH], "names": ["x", *PASTS[:2]], "buffers": [whole] * 3}
            return {"model": model, "series": [series | changes]}

        assert len(raw.ask(worker, run=run()).outputs.values) == 2
        for changes, words in [
            ({"buffers": [whole, whole, short]}, "reaches"),
            ({"buffers": [whole, whole, foreign._allocation.handle]}, "no such buffer"),
            ({"buffers": [whole]}, "a buffer for each"),
            ({"names": ["x", "x", PASTS[0]]}, "distinct names"),
            ({"shape": [-1, WIDTH]}, "shape"),
        ]:
            with pytest.raises(cotile.InvalidArgument, match=words):
                raw.ask(worker, run=run(**changes))
        into = {"outputs": PRESENTS[:1], "into": [{"name": PRESENTS[0]}]}
        commands = {"list": raw.ask(worker, create_list={}).handle.handle, "commands": [{"run": run() | into}]}
        with pytest.raises(cotile.InvalidArgument, match="has no series"):
            raw.ask(worker, extend_list=commands)
        client.unload("growing")
