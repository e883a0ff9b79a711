"""The LTS policy on a real asynchronous driver. The same hazard on the bare driver is in tests/drivers/sycl."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import cotile
from tests import models
from tests.daemon import until
from tests.tile.rigs import SOURCE, KernelRig, ModelRig, memory, needs, two_cores, value

SIZE = 1 << 20
sycl = needs("sycl:cpu")

DOOMED_CLIENT = """
import sys, cotile
client, (source, gate, size) = cotile.connect(device="sycl:cpu"), sys.argv[1:]
program, queue = client.build(source), client.queue()
victim, address = client.alloc(int(size), "uint8"), client.alloc(1, "uint64")
queue.launch(program["address_of"], 1, [victim, address])
queue.launch(program["gated_write"], 1, [int(gate), address.read()[0], int(size)])
sys.stdin.read()
"""


def corrupted(daemon, where):
    """A buffer is freed before a kernel writes to its address. Says whether a later allocation got the bytes."""
    with daemon.connect("sycl:cpu") as client, daemon.connect("sycl:cpu") as neighbour:
        rig, successors = KernelRig(client), []
        with rig.gate() as (flags, gate):
            if where == "a killed client":
                with daemon.spawn(DOOMED_CLIENT, SOURCE, gate, SIZE) as doomed:
                    try:
                        until(lambda: flags.read()[1])
                    finally:
                        doomed.kill()
                until(lambda: doomed.pid not in [entry["pid"] for entry in client.status()["clients"]])
                queue = None
            else:
                victim = client.alloc(SIZE, "uint8")
                arguments = [gate, rig.address(victim), SIZE]
                batched = where == "another client's batched queue"
                owner = KernelRig(neighbour) if batched else rig
                queue = rig._own[0] if where == "the same queue" else owner.client.queue(batched=batched)
                queue.launch(owner.program["gated_write"], 1, arguments)
                until(lambda: batched or flags.read()[1])
                if where == "a closed queue":
                    queue = None  # Collecting closes it, and frees a buffer, without waiting.
                del victim
            successors += [client.alloc(SIZE, "uint8") for _ in range(3)]
            if queue:
                queue.flush()
        successors += [client.alloc(SIZE, "uint8") for _ in range(3)]
        return any(successor.read().any() for successor in successors)


@sycl
@pytest.mark.parametrize(
    "where", ["the same queue", "another queue", "another client's batched queue", "a closed queue", "a killed client"]
)
def test_a_write_by_address_corrupts_the_next_allocation_without_lts_and_never_with_it(daemon_with, where):
    assert corrupted(daemon_with(), where)
    assert not corrupted(daemon_with("--lts"), where)


@sycl
@two_cores
def test_free_waits_for_the_work_before_it_while_new_work_carries_on(daemon_with, transport):
    daemon = daemon_with("--lts")
    with daemon.connect("sycl:cpu", transport) as client, daemon.connect("sycl:cpu") as other:
        rig, neighbour = KernelRig(client), KernelRig(other)
        victim, x, y = rig.buffer(), rig.buffer(), neighbour.buffer()
        gathering, unflushed, queue = other.queue(batched=True), client.queue(batched=True), client.queue()
        with ThreadPoolExecutor() as threads:
            with neighbour.hold(other.queue()):
                gathered = neighbour.step(gathering, y, y)
                other.queue().close()  # A round trip: the worker has the gathered work.
                freeing = threads.submit(victim.free)
                until(gathered.done)  # The fence is up, and has flushed another client's queue.
                for _ in range(20):
                    rig.step(queue, x, x).wait(30)
                    neighbour.step(gathering, y, y).wait(30)
                later = rig.step(unflushed, x, x)
                assert not freeing.done()
            freeing.result(30)
        later.wait(30)
        assert (value(x), value(y)) == (21, 21)


def test_past_its_bound_a_free_returns_and_the_memory_is_held_back_until_the_work_ends(start):
    daemon = start("--lts", "--drain-timeout", 0.1, "--max-client-memory", "3MiB", "--model-idle", 0)
    with daemon.connect() as client, daemon.connect() as other:
        neighbour, gathering = ModelRig(other), other.queue(batched=True)

        # Unloading a model drains the tile as a free does, so it lets another's gathered work go.
        model = client.load(models.matmul())
        gathered = gathering.run(neighbour.count, models.count(1))
        model.close()
        until(gathered.done)

        victim = client.alloc(2 * SIZE, "uint8")
        with neighbour.hold(other.queue()) as held:
            other.queue().close()
            victim.free()
            assert not held.done()
            until(lambda: memory(client, "held_back_bytes") == memory(client) == 2 * SIZE)
            assert memory(client, "pooled_bytes") == 0
            with pytest.raises(cotile.LimitExceeded, match="max_client_memory"):
                client.alloc(2 * SIZE, "uint8")
            [warning] = daemon.events("the tile did not drain in time; memory is held back")
            assert warning["bytes"] == 2 * SIZE
        until(lambda: memory(client, "held_back_bytes") == memory(client) == 0)
        assert daemon.events("held-back memory is released")
        client.alloc(2 * SIZE, "uint8")


@sycl
def test_lts_picks_the_translator_and_refuses_llvms_modules_and_bfloat16(daemon_with):
    with daemon_with().connect("sycl:cpu") as plain, daemon_with("--lts").connect("sycl:cpu") as client:
        by_llvm, by_translator = plain.build(SOURCE).spirv, client.build(SOURCE).spirv
        assert [int.from_bytes(module[10:12], "little") for module in (by_llvm, by_translator)] == [43, 6]
        with pytest.raises(cotile.PolicyError, match="LLVM's back-end"):
            client.build(by_llvm)
        assert "step_all" in client.build(by_translator).kernels
        with pytest.raises(cotile.PolicyError, match="bfloat16"):
            client.build("kernel void k(global __bf16 *a) { a[0] = a[1] + a[2]; }")


@pytest.mark.parametrize("how", ["argument", "COTILE_LTS", "ONEAPI_LTS"])
def test_a_client_that_asks_for_lts_gets_it_or_is_refused(daemon_with, monkeypatch, transport, how):
    plain, lts = daemon_with(), daemon_with("--lts")
    asked = {"lts": True} if how == "argument" else {}
    if not asked:
        monkeypatch.setenv(how, "Yes")
    with pytest.raises(cotile.PolicyError, match="--lts"):
        plain.connect(None, transport, **asked)
    with lts.connect(None, transport, **asked) as client:
        assert client.status()["policy"] == {"lts": True, "sync_each_submission": False}
    if not asked:
        plain.connect(None, transport, lts=False).close()
        monkeypatch.setenv(how, "maybe")
        with pytest.raises(cotile.InvalidArgument, match=how):
            plain.connect(None, transport)
