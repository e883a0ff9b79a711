"""Running out of descriptors refuses the newcomer, or the one call, and loses nothing."""

import os
import resource
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import cotile
from tests import models
from tests.compile.support import serving
from tests.daemon import until
from tests.raw import descriptors

X = np.arange(1 << 19, dtype=np.float32)


@pytest.fixture(scope="module")
def own():
    with serving() as daemon:
        with daemon.connect() as client:
            client.load(models.add(), "add")
        yield daemon
        assert not daemon.events("a worker was lost")


@contextmanager
def limited(pid, count):
    former = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (count, former[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, former)


def refusal(who):
    return pytest.raises(cotile.LimitExceeded, match=f"{who} has run out of file descriptors")


def filled(client):
    buffer = client.alloc(X.shape)
    buffer.write(X)
    return buffer


@pytest.mark.parametrize("who", ["the daemon", "the daemon's worker"])
def test_newcomers_are_refused_and_the_others_go_on(own, transport, who):
    pid = own.process.pid if who == "the daemon" else own.worker()
    with own.connect(transport=transport) as client, limited(pid, 128):
        model, buffer = client.model("add"), filled(client)
        before = descriptors(pid)
        with ExitStack() as crowd:
            with refusal(who):
                for _ in range(128):
                    crowd.enter_context(own.connect("cpu", "direct"))
            assert own.status()["clients"]  # An administrator can still look.
            assert (buffer.read() == X).all() and (model.run({"x": X})["y"] == X + 1).all()
        until(lambda: descriptors(pid) <= before + 4)
        own.connect("cpu", transport).close()


def test_a_worker_with_none_left_fails_the_one_call(own, transport):
    with own.connect(transport=transport) as client:
        buffer = filled(client)
        with limited(own.worker(), 3):
            for call in (buffer.read, lambda: buffer.write(X + 1)):
                with refusal("the daemon's worker"):
                    call()
        assert (buffer.read() == X).all()


def test_a_client_with_none_left_fails_the_one_call(own):
    with own.connect() as client:
        model, buffer = client.model("add"), filled(client)
        calls = buffer.read, lambda: buffer.write(X + 1), lambda: model.run({"x": X}), own.connect
        with limited(os.getpid(), 3):
            for call in calls:
                with refusal("this program"):
                    call()
        assert (buffer.read() == X).all() and (model.run({"x": X})["y"] == X + 1).all()


@pytest.mark.parametrize("who", ["this program", "the daemon's worker"])
def test_a_long_message_that_is_lost_fails_only_its_own_call(own, who):
    echo = models.parse("g (seq(float[1]) x) => (seq(float[1]) y) { y = Identity(x) }")
    items = [np.ones(1, np.float32)] * 6000
    with own.connect() as client:
        add, model, buffer, queue = client.model("add"), client.load(echo), filled(client), client.queue(batched=True)
        waiting = client.queue(batched=True).run(add, {"x": X[:4]})
        lost = queue.run(model, {"x": items}) if who == "this program" else None
        with limited(os.getpid() if lost else own.worker(), 3), refusal(who):
            (lost or queue.run(model, {"x": items})).result(30)
        assert (waiting.result(30)["y"] == X[:4] + 1).all() and (buffer.read() == X).all()
        assert len(client.queue().run(model, {"x": items}).result(30)["y"]) == len(items)
