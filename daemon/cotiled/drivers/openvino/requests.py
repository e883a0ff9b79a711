"""An import of a compiled model, and its pool of infer requests.

On the CPU, a run that fails or is cancelled part way leaves its shapes in the stream that ran it. The next run there
then fails, or gives results of those shapes with the other run's data in them. So no request is ever cancelled, and
an import on which a run has failed is *poisoned*, and is not used again.
"""

import threading
from contextlib import nullcontext
from typing import Any

from cotiled.drivers.memory import Memory


class Request:
    def __init__(self, native: Any) -> None:
        self.native = native
        #: Names the last run, by which a call knows that its tensors are still bound.
        self.last_run: object = None
        #: The outputs that point to a caller's memory.
        self.lent: set[int] = set()
        #: On a GPU: the blocks that host inputs are copied to, by position.
        self.blocks: dict[int, Memory] = {}


class RequestPool:
    def __init__(self, model: Any, *, on_cpu: bool) -> None:
        self.model, self._on_cpu, self.poisoned = model, on_cpu, False
        #: `infer` ties each calling thread to one stream, and fails with an output on the device.
        self._starts_async = not on_cpu or int(model.get_property("NUM_STREAMS")) > 1
        #: Held from the look at `poisoned` to the run's end, where one stream takes the runs in turn anyway.
        self.lock = nullcontext() if self._starts_async else threading.Lock()
        #: Making a request can wait for a whole run, so they are kept.
        self.idle: list[Request] = []
        self.running: set[Request] = set()

    def take(self) -> Request:
        try:
            return self.idle.pop()
        except IndexError:
            return Request(self.model.create_infer_request())

    def infer(self, request: Request) -> None:
        """Runs a bound request. Raises RuntimeError if it fails, or may have followed a failed run on its stream."""
        self.running.add(request)
        try:
            if self._starts_async:
                request.native.start_async()
                request.native.wait()
            else:
                request.native.infer(share_outputs=True)
            if self._on_cpu:
                for other in self.running - {request}:
                    other.native.wait_for(0)  # Raises a failure that its own thread has yet to see.
        except RuntimeError:
            self.poisoned = self._on_cpu
            raise
        finally:
            self.running.remove(request)
        if self.poisoned:
            raise RuntimeError("another run of the model failed beside it")
