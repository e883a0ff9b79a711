"""For tests that do something to a daemon while it serves."""

import signal
import threading
import time
from contextlib import contextmanager

import numpy as np

from tests.daemon import until


def queued(daemon, model=None):
    """The unfinished work, of one model or of all."""
    copies = daemon.status()["models"]
    return sum(copy["usage"]["queued"] for copy in copies if model is None or copy["digest"] == model.digest)


def reload(daemon):
    count = len(daemon.events("reloaded"))
    daemon.process.send_signal(signal.SIGHUP)
    until(lambda: len(daemon.events("reloaded")) > count)


@contextmanager
def configured(daemon, config, line):
    """Within the block, the daemon's file has one more line."""
    text = config.read_text()
    config.write_text(f"{text}\n{line}")
    reload(daemon)
    try:
        yield
    finally:
        config.write_text(text)
        reload(daemon)


class Load:
    """Plain inference in the background. `open_model` gives one of `models.add`. A failed request fails the test."""

    def __init__(self, daemon, open_model, transports=("direct", "grpc")):
        self.clients = [daemon.connect(transport=transport) for transport in transports]
        self.models = [open_model(client) for client in self.clients]
        #: What the answers have added to their inputs, in all and at the last.
        self.amounts, self.latest = set(), [None] * len(transports)
        self._counts, self._errors, self._over = [0] * len(transports), [], threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=[index], daemon=True) for index in range(len(transports))
        ]

    def _run(self, index):
        try:
            while not self._over.wait(0.005):
                x = np.arange(8, dtype=np.float32) + self._counts[index] % 1000
                [amount] = set(self.models[index].run({"x": x})["y"] - x)
                self.amounts.add(amount)
                self.latest[index] = amount
                self._counts[index] += 1
        except Exception as error:
            self._errors.append(error)

    def advance(self):
        """Waits until every client has had an answer to a request that it made from now on."""
        goals = [count + 2 for count in self._counts]
        until(lambda: self._errors or all(map(int.__ge__, self._counts, goals)), 60)
        assert not self._errors

    def stall(self):
        """Waits until no client has been answered for a while."""
        counts = None
        while counts != (counts := list(self._counts)):
            time.sleep(0.3)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failed, *_):
        self._over.set()
        for thread, client in zip(self._threads, self.clients, strict=True):
            thread.join(0 if failed else 60)
            client.close()
        assert failed or not (self._errors or any(thread.is_alive() for thread in self._threads)), self._errors
