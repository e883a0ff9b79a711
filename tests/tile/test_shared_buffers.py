"""Buffers that are shared by name."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cotile
from tests import models
from tests.daemon import until
from tests.tile.rigs import KernelRig, memory, needs, on

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=[on("ort:cpu"), on("sycl:cpu")])
def pair(daemon_with, request, transport):
    daemon = daemon_with()
    with daemon.connect(request.param) as owner, daemon.connect(request.param, transport) as other:
        until(lambda: memory(owner) == 0)
        yield owner, other


def share(client, name, **how):
    (buffer := client.alloc(TABLE.shape)).write(TABLE)
    buffer.share(name, **how)
    return buffer


def test_a_buffer_is_counted_once_and_lives_while_anyone_holds_it(pair):
    owner, other = pair
    with ThreadPoolExecutor() as threads:
        opening = threads.submit(other.open_buffer, "table")
        table = share(owner, "table")
        opened = opening.result(60)
    table[::-1, 1].share("column")
    with pytest.raises(cotile.InvalidArgument, match="shared as 'table' already"):
        other.alloc(0).share("table")
    until(lambda: memory(other) == TABLE.nbytes)
    owner.close()
    until(lambda: TABLE.nbytes in [client["memory"]["allocated_bytes"] for client in other.status()["clients"]])
    column = other.open_buffer("column", timeout=0)
    np.testing.assert_array_equal(opened.read(), TABLE, strict=True)
    opened.free()
    assert column.read().tolist() == [9, 5, 1]
    column.free()
    until(lambda: memory(other) == 0)
    with pytest.raises(cotile.Timeout, match="has shared 'table'"):
        other.open_buffer("table", timeout=0.01)


def test_only_a_writable_buffer_can_be_written_by_others(pair):
    owner, other = pair
    kept, open_to_all = share(owner, "kept"), share(owner, "open", writable=True)
    table, queue, model = other.open_buffer("kept"), other.queue(), other.load(models.add())
    attempts = [
        lambda: table.write(TABLE),
        lambda: queue.fill(table[0], 1).wait(),
        lambda: queue.copy(table[0], table[1]).wait(),
        lambda: queue.run(model, {"x": table[0]}, into={"y": table[1]}).wait(),
        lambda: table.share("again", writable=True),
    ]
    assert not table.writable
    for _ in ("by the SDK", "by the worker"):
        for attempt in attempts:
            with pytest.raises(cotile.PermissionDenied, match="reading only"):
                attempt()
        table._allocation.writable = True
    assert model.run({"x": table[1]})["y"].tolist() == [5, 6, 7, 8]
    np.testing.assert_array_equal(kept.read(), TABLE)
    other.open_buffer("open")[0].write([7] * 4)
    assert open_to_all[0].read().tolist() == [7] * 4


def test_reads_and_writes_wait_for_the_work_of_every_holder(pair):
    owner, other = pair
    table, gathering = share(owner, "table", writable=True), owner.queue(batched=True)
    opened, queue, copy = other.open_buffer("table"), other.queue(), other.alloc(TABLE.shape)
    gathering.fill(table, 1)
    assert (opened.read() == 1).all()
    for value, read in [
        (2, lambda: queue.read(opened).result()),
        (3, lambda: queue.copy(copy, opened) and copy.read()),
    ]:
        gathering.fill(table, value)
        owner.alloc(1)  # Once this is answered, the tile has the fill.
        assert (read() == value).all()
    earlier = gathering.read(table)
    opened.write(TABLE)
    assert (earlier.result() == 3).all()


@needs("sycl:cpu")
def test_a_read_waits_for_another_holders_write_that_is_itself_waiting(daemon_with):
    daemon = daemon_with()
    with daemon.connect("sycl:cpu") as owner, daemon.connect("sycl:cpu") as other, ThreadPoolExecutor() as threads:
        (table := owner.alloc(1 << 22)).share("large")
        opened, queue, ones = other.open_buffer("large"), owner.queue(), np.ones(table.shape, np.float32)
        with KernelRig(owner).hold(queue):
            queue.fill(table, 2)
            gathering = owner.queue(batched=True)
            flushed = gathering.fill(owner.alloc(1), 0)
            writing = threads.submit(table.write, ones)
            until(flushed.done)  # By the write, which the tile therefore has.
            last = other.queue().read(opened[-1:])
            other.alloc(1)  # Once this is answered, the tile has the read.
        assert last.result(60) == 1
        writing.result()


def test_a_guest_can_neither_open_nor_share(start):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    with start("--listen", address).connect("cpu") as owner, cotile.connect(address, "cpu") as guest:
        with share(owner, "secret table"):
            for attempt in (lambda: guest.open_buffer("secret table", 5), lambda: guest.alloc(1).share("mine")):
                with pytest.raises(cotile.PermissionDenied, match="guest"):
                    attempt()
            assert "secret table" not in str(guest.status())
        for name in ("", "x" * 201, "a\nb", 5):
            with pytest.raises(cotile.InvalidArgument, match="name"):
                owner.open_buffer(name)
