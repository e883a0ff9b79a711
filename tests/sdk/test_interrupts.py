"""Nothing stays in the daemon when a caller gives up at the moment that its reply comes."""

import gc
import itertools

import numpy as np
import pytest

from cotile._transport.calls import Calls, Pending
from tests import models
from tests.compile.support import serving
from tests.daemon import until

HANDLES = 6


@pytest.fixture(scope="module")
def own():
    with serving("--max-client-handles", HANDLES) as daemon:
        with daemon.connect() as client:
            client.load(models.add(), "add")
        yield daemon


def interrupt(patch, client, moment):
    """Raises KeyboardInterrupt once: as a request has just been sent, or as its reply has just come."""
    first = itertools.count()

    def after(function, wait):
        def interrupted(*arguments):
            result = function(*arguments)
            if not next(first):
                if wait:
                    until(lambda: result.done)
                raise KeyboardInterrupt
            return result

        return interrupted

    if moment == "sent":
        for wire in {client._link().calls._wire, client._worker().calls._wire}:
            patch.setattr(wire, "send", after(wire.send, wait=False))
    else:
        patch.setattr(Calls, "_start", after(Calls._start, wait=True))
    patch.setattr(Pending, "cancel", lambda _: None)  # It comes too late.


def test_a_load_that_is_interrupted_before_its_caller_waits_holds_no_model(own, transport, monkeypatch):
    source, start = models.add(7 if transport == "direct" else 8), Calls.start

    def interrupted(calls, request, *payload, **fields):
        pending = start(calls, request, *payload, **fields)
        if request.HasField("load") and next(loads):
            raise KeyboardInterrupt
        return pending

    with own.connect(transport=transport) as client:
        loads, before = itertools.count(), len(own.events("loaded"))  # The first is answered with a call for the file.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Calls, "start", interrupted)
            client.load(source)
        until(lambda: len(own.events("loaded")) > before)
        client.model("add").close()  # Its reply follows that of the load.
        until(lambda: (gc.collect(), not any(model["clients"] for model in client.status()["models"]))[1], 10)


@pytest.mark.parametrize("moment", ["sent", "answered"])
def test_what_an_interrupted_call_was_given_goes_back(own, transport, moment, monkeypatch):
    with own.connect(transport=transport) as client:
        model, queue, x = client.model("add"), client.queue(), {"x": np.ones(4, np.float32)}
        calls = [lambda: client.alloc(4), client.queue, lambda: queue.run(model, x, keep=["y"])]
        calls += [lambda: model.run(x, keep=["y"])] * (transport == "grpc")
        calls += [lambda: client.model("add")] * (moment == "answered")
        for call in calls:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                interrupt(patch, client, moment)
                call()

        def all_free():
            gc.collect()
            try:
                return [client.alloc(1) for _ in range(HANDLES - 2)]
            except Exception:
                return False

        until(all_free, 10)
