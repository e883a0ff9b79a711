"""Whether the daemon is draining or stopping, and what a stop has to wait for."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from cotile_proto.errors import Unavailable

STOPPING = "the daemon is stopping"


class Lifecycle:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.stopping = asyncio.Event()
        #: Set for good when the daemon takes no new clients, and is to stop once the present ones have gone.
        self.draining = asyncio.Event()
        #: Operations under way, which a stop lets finish.
        self.in_flight = 0

    def check_running(self) -> None:
        if self.stopping.is_set():
            raise Unavailable(STOPPING)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
