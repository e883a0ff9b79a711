"""Clients that die, stop, never read or send garbage harm only themselves."""

import fcntl
import os
import random
import signal
import termios
import threading
from contextlib import suppress

import grpc
import numpy as np
import pytest

import cotile
from cotile_proto import PROTOCOL, __version__, blobs
from cotile_proto import protocol as versions
from cotile_proto.ipc import packets
from cotile_proto.v1.service_pb2 import Hello, Reply, Request, UploadRequest
from tests import models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until
from tests.load import Load, queued
from tests.raw import Raw, descriptors, dial, hung_up, receive

FLOAT = 1
NO_PROTOBUF = b"\xff" * 40

BUSY = """
import sys, numpy as np, cotile
client = cotile.connect(transport=sys.argv[1])
model, buffer = client.model("count"), client.alloc(1 << 20)
def count(steps):
    return model.run({"steps": np.array(steps), "x": np.zeros(1, np.float32)})["y"]
try:
    count(2**60)
except KeyboardInterrupt:
    print(count(5), buffer.read().sum())
    input()
"""

READS_MUCH = """
import os, signal, sys, cotile
client = cotile.connect(transport=sys.argv[1])
model, queue, x = client.model("add"), client.queue(), client.alloc(10_000)
events = [queue.run(model, {"x": x}) for _ in range(250)]
os.kill(os.getpid(), signal.SIGSTOP)
print(all((event.result()["y"] == 3).all() for event in events))
"""


@pytest.fixture(scope="module")
def served():
    with Daemon() as own:
        with own.connect() as client:
            client.load(models.add(3), "add")
            client.load(models.COUNT, "count")
            client.load(models.parse("g (string[n] x) => (string[n] y) { y = Identity(x) }"), "echo")
        yield own
        assert not internal_errors(own)


@pytest.fixture(autouse=True)
def others(served):
    """Well-behaved clients, who must notice nothing. Afterwards the daemon holds nothing of the bad one's."""
    pids = served.process.pid, served.worker()
    with Load(served, lambda client: client.model("add")) as load:
        load.advance()
        until(lambda: len(served.status()["clients"]) == 2)
        before = [descriptors(pid) for pid in pids]
        yield load
        load.advance()
        until(lambda: len(served.status()["clients"]) == 2 and not served.status()["memory"]["allocated_bytes"])
        until(lambda: all(descriptors(pid) <= count for pid, count in zip(pids, before, strict=True)))
    assert served.worker() == pids[1] and load.amounts == {3}


def counting(served):
    return next(copy["usage"]["queued"] for copy in served.status()["models"] if copy["names"] == ["count"])


def test_all_that_a_killed_client_held_comes_back(served, transport):
    with served.spawn(BUSY, transport) as process:
        try:
            until(lambda: counting(served))
            status = served.status()
            assert status["memory"]["allocated_bytes"] == 4 << 20
            assert process.pid in [client["pid"] for client in status["clients"]]
        finally:
            process.kill()
    until(lambda: not counting(served))


def test_ctrl_c_cancels_the_work_and_leaves_the_connection_usable(served, transport):
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + BUSY
    with served.spawn(code, transport) as process:
        try:
            until(lambda: counting(served))
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "[5.] 0.0\n"
            until(lambda: not counting(served))
        finally:
            process.kill()


def test_a_stopped_client_holds_nobody_up_and_gets_its_answers_later(served, others, transport):
    with served.spawn(READS_MUCH, transport) as process:
        try:
            os.waitpid(process.pid, os.WUNTRACED)
            others.advance()
            process.send_signal(signal.SIGCONT)
            assert process.stdout.readline() == "True\n"
        finally:
            process.kill()


@pytest.mark.parametrize("place", ["front", "worker"])
def test_a_client_that_never_reads_is_no_longer_read(served, others, place):
    with Raw(served) as raw:
        sock, sent = raw.open(place), 0
        sock.settimeout(0.3)
        with pytest.raises(TimeoutError):
            while (sent := sent + 1) < 20_000:
                sock.send(Request(id=100 + sent, cancel={"request": 1}).SerializeToString())
        others.advance()


def test_a_cancel_that_comes_too_late_does_not_lose_the_reply(served):
    with Raw(served) as raw:
        numbers = range(100, 350)  # Their replies do not all fit in the socket, so the last waits in the front.
        for number in numbers:
            raw.front.send(Request(id=number, unload={"name": "x" * 200}).SerializeToString())
        raw.front.send(Request(cancel={"request": numbers[-1]}).SerializeToString())
        until(lambda: not any(fcntl.ioctl(raw.front, termios.TIOCOUTQ, bytes(4))))
        assert sorted(receive(raw.front)[0].id for _ in numbers) == list(numbers)


def garbage(seed):
    """Noise, real requests with bytes changed, and real requests that make no sense."""
    rng = random.Random(seed)
    tensor = {"dtype": FLOAT, "shape": [2], "raw": bytes(8)}
    view = {"dtype": FLOAT, "shape": [2], "buffer": {"handle": 1}}
    blob = {"digest": "0" * 64, "size": 9}
    real = [
        {"run": {"model": 7, "inputs": [{"name": "x", "tensor": tensor}], "submission": {"after": [1]}}},
        {"run": {"model": 7, "inputs": [{"name": "x", "tensor": view}], "room": {"arena": 1, "size": 64}}},
        {"write": {"target": view, "data": tensor}},
        {"read": {"source": view}},
        {"launch": {"program": 7, "kernel": "k", "global_range": [1]}},
        {"map_arena": {"arena": 1}},
        {"close_queue": {"queue": 1}},
        {"upload": {"blob": blob, "offset": 1, "data": b"x"}},
        {"upload": {"blob": blob, "data": b"123456789"}},
        {"load": {"source": {"main": blob}, "name": "../x"}},
        {"output_shapes": {"name": "add", "inputs": {"shapes": {"x": {"dims": [-5, 2]}}}}},
        {"fetch": {"key": "k", "name": "../x"}},
        {"chunk": {"data": b"xx"}},
        {"release": {"handle": 99}},
    ]
    for number in range(10, 400):
        message = bytearray(Request(id=number, **rng.choice(real)).SerializeToString())
        for _ in range(rng.choice([0, 1, 2])):
            message[rng.randrange(4, len(message))] = rng.randrange(256)
        with suppress(Exception):  # One that does not parse would end the conversation here.
            if not Request.FromString(bytes(message)).HasField("stop"):
                yield bytes(message)
    yield NO_PROTOBUF


@pytest.mark.parametrize("place", ["front", "worker", "lane"])
def test_garbage_ends_only_its_senders_connection(served, place):
    with Raw(served) as raw:
        sock = raw.open(place)
        raw.ask(raw.front, load={"name": "add", "handle": 7})
        reader = threading.Thread(target=hung_up, args=[sock])
        if place != "lane":
            reader.start()
        for message in garbage(place):
            sock.send(message)
            if place == "lane" and message != NO_PROTOBUF:
                receive(sock)
        if place != "lane":
            reader.join()
        assert hung_up(sock)


@pytest.mark.parametrize("place", ["front", "worker", "lane"])
def test_bad_packets_end_only_their_senders_connection(served, place):
    unsealed, huge = packets.new_memfd(), packets.sealed(1 << 40)
    for message, fd in [(b"\0", None), (b"\0", unsealed), (b"\0", huge), (b"x" * 100_000, None)]:
        with Raw(served) as raw:
            sock = raw.open(place)
            sock.send(message) if fd is None else packets.send(sock, message, fd)
            assert hung_up(sock)
    packets.close(unsealed, huge)


def test_a_request_that_would_take_the_front_long_to_decode_is_refused_unread(served, transport):
    with served.connect(transport=transport) as client:
        with pytest.raises(cotile.LimitExceeded, match="that the front takes"):
            client.model("x" * (17 << 20))
        words = np.array(["word" * 250] * 3000, object)
        assert (client.model("echo").run({"x": words})["y"] == words).all()


@pytest.mark.parametrize("place", ["worker", "lane"])
def test_a_large_request_with_its_tensor_inside_is_served_in_its_turn(served, place):
    x = np.arange(5 << 20, dtype=np.float32)  # More than the worker decodes of one request.
    run = {"model": 7, "inputs": [{"name": "x", "tensor": {"dtype": FLOAT, "shape": x.shape, "raw": x.tobytes()}}]}
    with Raw(served) as raw:
        sock = raw.open(place)
        raw.ask(raw.front, load={"name": "add", "handle": 7})
        with pytest.raises(cotile.LimitExceeded, match="apart from its large tensors' data"):
            raw.ask(sock, run={"model": 7, "outputs": ["y" * (17 << 20)]})
        raw.send(sock, run=run)
        if place == "worker":  # A lane's caller waits for its answer first.
            raw.ask(raw.front, release={"handle": 7})
        reply, payload = receive(sock)
        assert not reply.failure.message
        assert np.array_equal(np.frombuffer(os.pread(payload, x.nbytes, 0), np.float32), x + 3)
        packets.close(payload)
        raw.send(sock, run=run)  # It leaves while that is read.


def test_a_large_piece_of_an_upload_is_taken_by_each_way_in(served):
    def piece(fill):
        data = fill * (17 << 20)
        return UploadRequest(blob=blobs.of_bytes(data), data=data)

    with Raw(served) as raw, grpc.insecure_channel(served.address) as channel:
        raw.ask(raw.front, upload=(direct := piece(b"a")))
        channel.unary_unary("/cotile.v1.Cotile/Upload")((call := piece(b"b")).SerializeToString(), timeout=60)
        requests = Request(id=1, hello={}), Request(id=2, upload=(attached := piece(b"c")))
        list(channel.stream_stream("/cotile.v1.Cotile/Attach")(map(Request.SerializeToString, requests), timeout=60))
    for each in (direct, call, attached):
        assert (served.cache / "models-v1" / each.blob.digest / "data").read_bytes() == each.data


def test_garbage_on_grpc_ends_only_its_own_stream(served):
    with grpc.insecure_channel(served.address) as channel:
        opened = threading.Event()

        def messages():
            yield Request(id=1, hello={}).SerializeToString()
            yield Request(id=2, load={"name": "add", "handle": 7}).SerializeToString()
            yield Request(id=3, open_tile={}).SerializeToString()
            opened.wait(60)
            yield from garbage("grpc")

        failures = []
        for reply in map(Reply.FromString, channel.stream_stream("/cotile.v1.Cotile/Attach")(messages(), timeout=60)):
            if reply.id == 3:
                opened.set()
            failures.append(reply.failure.message)
        assert "that was no Request" in failures
        with pytest.raises(grpc.RpcError):
            channel.unary_unary("/cotile.v1.Cotile/Upload")(NO_PROTOBUF, timeout=60)


def test_shared_memory_cannot_shrink_and_may_be_emptied_or_closed(served):
    with Raw(served) as raw:
        worker = raw.open("worker")
        raw.ask(raw.front, load={"name": "add", "handle": 7})
        os.ftruncate(unsealed := packets.new_memfd(), 4096)
        with pytest.raises(cotile.InvalidArgument, match="sealed against shrinking"):
            raw.ask(worker, unsealed, map_arena={"arena": 1})
        arena = packets.sealed(4096, [(0, np.ones(2, np.float32))])
        raw.ask(worker, arena, map_arena={"arena": 1})
        with pytest.raises(PermissionError):
            os.ftruncate(arena, 0)
        packets.close(arena, unsealed)

        def run(offset):
            x = {"dtype": FLOAT, "shape": [2], "region": {"arena": 1, "offset": offset, "size": 8}}
            return raw.ask(worker, run={"model": 7, "inputs": [{"name": "x", "tensor": x}]}).outputs.values[0]

        assert np.frombuffer(run(0).tensor.raw, np.float32).tolist() == [4, 4]
        with pytest.raises(cotile.InvalidArgument):
            run(4096)


def test_a_client_reaches_only_its_own_handles(served):
    with Raw(served) as owner, Raw(served) as thief:
        own, other = owner.open("worker"), thief.open("worker")
        buffer = owner.ask(own, allocate={"size": 8}).handle.handle
        queue = owner.ask(own, create_queue={}).handle.handle
        model = owner.ask(owner.front, load={"name": "count"}).loaded.handle
        owner.ask(own, arena := packets.sealed(4096), map_arena={"arena": 1})
        packets.close(arena)
        steps = {"name": "steps", "tensor": {"dtype": 7, "raw": models.FOREVER.to_bytes(8, "little")}}
        x = {"name": "x", "tensor": {"dtype": FLOAT, "shape": [1], "raw": bytes(4)}}
        own.send(Request(id=1000, run={"model": model, "inputs": [steps, x]}).SerializeToString())
        until(lambda: counting(served))
        view = {"dtype": FLOAT, "shape": [2], "buffer": {"handle": buffer}}
        mine = thief.ask(thief.front, load={"name": "count"}).loaded.handle
        for operation in (
            {"read": {"source": view}},
            {"write": {"target": view, "data": {"dtype": FLOAT, "shape": [2], "raw": b"x" * 8}}},
            {"free": {"buffer": buffer}},
            {"close_queue": {"queue": queue}},
            {"unmap_arena": {"arena": 1}},
            {"run": {"model": model, "inputs": [steps, x]}},
            {"run": {"model": mine, "inputs": [steps, x], "submission": {"queue": queue}}},
            {"run": {"model": mine, "inputs": [steps, x], "submission": {"after": [1000]}}},
        ):
            with pytest.raises(cotile.InvalidArgument, match=r"this client"):
                thief.ask(other, **operation)
        with pytest.raises(cotile.InvalidArgument, match="not this client's"):
            thief.ask(thief.front, release={"handle": model})
        assert not thief.ask(other, cancel={"request": 1000}).handle.handle
        assert owner.ask(own, read={"source": view}).outputs.values[0].tensor.raw == bytes(8)
        assert queued(served)


@pytest.mark.parametrize("protocol", [0, PROTOCOL + 1], ids=["older", "newer"])
def test_a_client_of_another_version_learns_the_daemons_and_is_served(served, protocol):
    with Raw(served, protocol=protocol, version="9.9") as raw:
        assert (raw.welcome.protocol, raw.welcome.version) == (PROTOCOL, __version__)
        for sock in (raw.front, raw.open("worker")):
            sock.send(Request(id=50).SerializeToString() + b"\xca\x3e\x00")  # An operation numbered 1001.
            assert "may be older than the client" in receive(sock)[0].failure.message
        assert raw.ask(raw.front, load={"name": "add"}).loaded.handle


def test_a_peer_that_is_too_old_is_told_which_side_to_upgrade(served, monkeypatch):
    monkeypatch.setattr(versions, "OLDEST", PROTOCOL + 1)
    with pytest.raises(
        cotile.Unsupported, match=f"needs protocol {PROTOCOL + 1}.*speaks {PROTOCOL}; upgrade the daemon"
    ):
        served.connect()
    with pytest.raises(cotile.Unsupported, match=r"speaks protocol 1.*upgrade the client"):
        versions.check_client(Hello())


def test_the_first_request_must_be_a_hello(served):
    with dial(served) as sock:
        sock.send(Request(id=1, status={}).SerializeToString())
        assert "must be a Hello" in receive(sock)[0].failure.message
