"""cotile.aio, and the plain SDK under gevent."""

import asyncio
import inspect
import os
import pickle
import signal
import threading
import tracemalloc
from contextlib import asynccontextmanager
from functools import wraps
from importlib.util import find_spec

import numpy as np
import pytest

import cotile
import cotile.aio
from tests import models
from tests.daemon import until

X = np.float32([1, 2, 3])


def on_a_loop(test):
    return wraps(test)(lambda *arguments, **fixtures: asyncio.run(test(*arguments, **fixtures)))


@asynccontextmanager
async def loaded(daemon, transport, model, **options):
    async with await cotile.aio.connect(daemon.address, None, transport, **options) as client:
        assert client.transport == transport
        yield client, await client.load(model)


async def working(client, expected):
    """Waits until the daemon has, or has not, work of this process's."""
    async with asyncio.timeout(30):
        while expected != any(
            c["usage"]["queued"] for c in (await client.status())["clients"] if c["pid"] == os.getpid()
        ):
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("name", ["Client", "Model", "Buffer", "Queue", "Event"])
def test_every_public_name_of_the_plain_sdk_is_there(name):
    plain, ours = getattr(cotile, name), getattr(cotile.aio, name)
    made = inspect.getsource(ours.__init__)
    assert not [n for n in dir(plain) if n[0] != "_" and not hasattr(ours, n) and f"self.{n}" not in made]


@on_a_loop
async def test_a_thousand_tasks_get_their_own_results_with_no_thread_each(daemon, transport):
    async with loaded(daemon, transport, models.add()) as (_, model):
        await model.run({"x": X})
        before, threads = threading.active_count(), []

        async def one(index):
            x = np.full(40_000 if index % 100 == 0 else 1 + index % 7, index, np.float32)
            np.testing.assert_array_equal((await model.run({"x": x}))["y"], x + 1)
            threads.append(threading.active_count())

        await asyncio.gather(*map(one, range(1000)))
        assert max(threads) < before + 16


@on_a_loop
async def test_a_burst_of_large_runs_shares_a_few_arenas(start):
    async with loaded(start("--max-client-memory", "128MiB"), "direct", models.add()) as (_, model):
        x = np.ones(1 << 19, np.float32)

        async def one():
            return (await model.run({"x": x}))["y"][-1]

        assert await asyncio.gather(*(one() for _ in range(100))) == [2] * 100


@on_a_loop
async def test_tasks_that_wait_their_turn_hold_no_copy_of_their_inputs(start):
    async with loaded(start("--max-client-queued", "4"), "grpc", models.add()) as (client, model):
        x, queue = np.ones(1 << 16, np.float32), await client.queue()
        buffer = await client.alloc(x.shape)

        async def run():
            await model.run({"x": x})

        tracemalloc.start()
        try:
            for work in (run, lambda: queue.run(model, {"x": x}, {"y": buffer}), lambda: buffer.write(x)):
                await asyncio.gather(*(work() for _ in range(200)))
            assert tracemalloc.get_traced_memory()[1] < 50 * x.nbytes
        finally:
            tracemalloc.stop()


def test_a_stopped_loop_holds_up_no_other(start):
    daemon = start("--max-client-queued", "1")

    async def leave_a_task_waiting():
        client = await cotile.aio.connect(daemon.address)
        model, queue = await client.load(models.COUNT), await client.queue()
        event = await queue.run(model, models.count(models.FOREVER))
        waiting = asyncio.create_task(queue.run(model, models.count(1)))
        await asyncio.sleep(0)
        return client, event, waiting

    async def use(client, event):
        await event.cancel()
        return await asyncio.wait_for(client.alloc(4), 30)

    with asyncio.Runner() as first:
        client, event, waiting = first.run(leave_a_task_waiting())
        assert asyncio.run(use(client, event)).shape == (4,)
        assert not waiting.done()


@on_a_loop
async def test_cancelling_a_task_or_a_time_out_stops_the_run_in_the_daemon(daemon, transport):
    async with loaded(daemon, transport, models.COUNT) as (client, model):
        endless, queue = models.count(models.FOREVER), await client.queue()
        event = await queue.run(model, endless)
        with pytest.raises(cotile.Timeout):
            await event.wait(0.01)
        assert not event.done()
        for awaited in (event.wait, lambda: model.run(endless)):
            task = asyncio.create_task(awaited())
            await asyncio.sleep(0)
            await working(client, True)
            task.cancel()
            await working(client, False)
            assert task.cancelled()
        with pytest.raises(cotile.Cancelled):
            await event
        with pytest.raises(cotile.Timeout):
            await model.run(endless, timeout=0.05)
        tasks = [asyncio.create_task(model.run(endless)) for _ in range(100)]
        await working(client, True)
        for task in tasks:
            task.cancel()
        assert (await model.run(models.count(2), timeout=60))["y"] == [2]
        await working(client, False)


@on_a_loop
async def test_buffers_queues_and_events_are_awaited(daemon, transport):
    async with loaded(daemon, transport, models.add()) as (client, model):
        a, b = await client.alloc(3), await client.alloc(3)
        await a.write(X)
        async with await client.queue(batched=True) as queue:
            first = await queue.run(model, {"x": a}, into={"y": b})
            kept = (await model.run({"x": b}, keep=["y"]))["y"]
            second = await queue.run(model, {"x": kept}, after=[first])
            np.testing.assert_array_equal((await second)["y"], X + 3)
            assert await first.shapes() == {"y": (3,)} and not await first.cancel()
            for _ in range(300):  # More than the client's credits.
                await queue.run(model, {"x": a}, into={"y": b})
                await queue.run(model, {"x": b}, into={"y": a})
            await queue.synchronize()
        np.testing.assert_array_equal(await a[1:].read(), X[1:] + 600)
        await a.free()
        with pytest.raises(cotile.InvalidArgument, match="freed"):
            await a.read()
        with pytest.raises(cotile.InvalidArgument, match="expected tensor"):
            await model.run({"x": np.int8([1])})
        assert await client.device() == model.device == "ort:cpu"
        assert (await client.empty((2, 3))).shape == (2, 3) and "lts" in await client.policy()


@pytest.mark.skipif(not find_spec("dpctl"), reason="this needs the sycl extra")
@on_a_loop
async def test_a_kernel_is_built_and_launched(daemon):
    async with await cotile.aio.connect(daemon.address, "sycl:cpu") as client:
        program = await client.build("kernel void fill(global float *a, float v) { a[get_global_id(0)] = v; }")
        buffer, queue = await client.alloc(3), await client.queue()
        await (await queue.launch(program["fill"], 3, [buffer, 2.5])).wait()
        assert (await buffer.read()).tolist() == [2.5] * 3


@on_a_loop
async def test_names_compiles_and_pickles(daemon, tmp_path):
    async with cotile.aio.connect(daemon.address) as client:
        stages = []
        await client.compile(models.add(41), tmp_path, progress=lambda _: stages.append(threading.get_ident()))
        assert set(stages) == {threading.get_ident()}
        await client.load(tmp_path, "aio-named")
        model = pickle.loads(pickle.dumps(await client.model("aio-named")))
        assert (await model.run({"x": [1]}))["y"] == [42]
        await client.unload("aio-named")


@on_a_loop
async def test_a_compile_is_cancelled_by_its_task_or_by_an_exception_from_progress(daemon, tmp_path):
    async with await asyncio.create_task(cotile.aio.connect(daemon.address)) as client:
        with pytest.raises(ZeroDivisionError):
            await client.compile(models.add(51), tmp_path / "out", progress=lambda _: 1 / 0)
        task = asyncio.create_task(client.compile(models.add(52), tmp_path / "out", progress=lambda _: task.cancel()))
        await asyncio.wait([task])
        assert task.cancelled()
        await asyncio.to_thread(until, lambda: "cotile-aio" not in [thread.name for thread in threading.enumerate()])
        assert (await client.compile(models.add(52), tmp_path / "out")).path.exists()


@on_a_loop
async def test_the_loop_runs_on_while_the_daemon_is_away_and_tasks_resume(start):
    daemon = start()
    async with (
        loaded(daemon, "direct", models.add()) as (client, direct),
        loaded(daemon, "grpc", models.add()) as (_, remote),
        loaded(daemon, "direct", models.add(), reconnect=0.2) as (_, impatient),
    ):
        await direct.run({"x": X})
        daemon.process.send_signal(signal.SIGSTOP)
        loading = asyncio.create_task(client.load(models.add(9)))
        await asyncio.wait([loading], timeout=0.1)
        loading.cancel()
        await asyncio.to_thread(until, lambda: "cotile-aio" not in [thread.name for thread in threading.enumerate()])
        daemon.stop(signal.SIGKILL)
        await asyncio.to_thread(until, lambda: direct._handle.worker.calls.lost and impatient._handle.worker.calls.lost)
        runs = asyncio.gather(
            client.alloc(1), *(model.run({"x": [i]}) for i in range(100) for model in (direct, remote))
        )
        failures = await asyncio.gather(*(impatient.run({"x": X}) for _ in range(200)), return_exceptions=True)
        assert {type(failure) for failure in failures} == {cotile.Unavailable}
        await asyncio.to_thread(daemon.start)
        assert [result["y"][0] for result in (await runs)[1:]] == [i + 1 for i in range(100) for _ in range(2)]
        os.kill(daemon.worker(), signal.SIGKILL)
        for result in await asyncio.gather(*(model.run({"x": X}) for model in (direct, remote) * 20)):
            np.testing.assert_array_equal(result["y"], X + 1)


GEVENT = """
import os, signal, sys
from gevent import monkey
transport, when = sys.argv[1:]
if when != "after a fork":
    monkey.patch_all()
import gevent, numpy as np, cotile
client = cotile.connect(transport=transport)
model = client.load({model!r})
def count(steps, **options):
    return model.run(dict(steps=np.array(steps), x=np.zeros(1, np.float32)), **options)["y"][0]
count(1)
if when != "first":
    if pid := os.fork():
        status = os.waitpid(pid, 0)[1]
        sys.exit(bool(status or count(2) != 2))
    monkey.patch_all()
signal.alarm(120)  # A child that hangs must not outlive the test.
if (transport, when) == ("grpc", "before a fork"):
    try:
        count(1)
    except cotile.Unsupported as error:
        print(error, file=sys.stderr, flush=True)
    os._exit(0)
assert [job.get() for job in [gevent.spawn(count, steps) for steps in range(70)]] == list(range(70))
endless = gevent.spawn(count, 2**60)
def queued():
    return any(c["usage"]["queued"] for c in client.status()["clients"] if c["pid"] == os.getpid())
while not queued():  # This greenlet goes on only if the other one's wait yields.
    gevent.sleep(0.02)
endless.kill()
while queued():
    gevent.sleep(0.02)
queue = client.queue()
event = queue.run(model, dict(steps=np.array(2**60), x=np.zeros(1, np.float32)))
gevent.spawn_later(0.01, event.cancel)
queue.synchronize()
def copy(index):
    buffer = client.alloc(7000)
    buffer.write(np.full(7000, index, np.float32))
    return buffer.read()[-1]
assert [job.get() for job in [gevent.spawn(copy, index) for index in range(60)]] == list(range(60))
print("yielded")
"""


@pytest.mark.parametrize("when", ["first", "before a fork", "after a fork"])
@pytest.mark.slow
def test_under_gevent_the_plain_sdks_waits_yield(daemon, transport, when):
    done = daemon.python("-c", GEVENT.format(model=models.COUNT), transport, when)
    if (transport, when) == ("grpc", "before a fork"):
        assert done.returncode == 0 and "patch or connect after the fork" in done.stderr, done.stderr
    else:
        assert (done.returncode, done.stdout) == (0, "yielded\n"), done.stderr
        assert "Traceback" not in done.stderr
