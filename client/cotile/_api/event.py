"""The outcome of work in a queue."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cotile._transport.calls import Deadline, Pending
from cotile_proto.errors import DeviceLost, Timeout
from cotile_proto.v1.service_pb2 import Cancel, Request

#: The failures that have been raised to the caller, and that `Queue.synchronize` need not raise again.
told: "weakref.WeakSet[Pending]" = weakref.WeakSet()


class Event:
    """From `Queue.run` or `Queue.launch`. A failed event stays failed."""

    _results: dict[str, Any] | None = None

    def __init__(
        self, pending: Pending, flush: Callable[[], object], read: Callable[[], dict[str, Any]] = dict
    ) -> None:
        self._pending, self._flush, self._read = pending, flush, read
        self._owner = pending.calls.owner()

    def done(self) -> bool:
        """Whether it has ended, well or not. This neither waits nor flushes."""
        return self._pending.done

    def wait(self, timeout: float | None = None) -> None:
        """Flushes its queue, waits, and raises what it failed with. After a Timeout the work goes on."""
        self._settle(Deadline(timeout))
        self._raise()

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits, and returns the outputs by name. Those on the device are Buffers of their real shape."""
        self.wait(timeout)
        return self._outputs()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The real shape of each tensor output. This waits."""
        return {name: value.shape for name, value in self.result().items() if hasattr(value, "shape")}

    def cancel(self) -> bool:
        """Takes queued work out, or stops a run. True means that the event fails; False, that it is too late."""
        with suppress(DeviceLost):
            if not self.done():
                return bool(self._start_cancel().result().handle.handle)
        return False

    def _start_cancel(self) -> Pending:
        return self._pending.calls.start(Request(cancel=Cancel(request=self._pending.id)))

    def _settle(self, deadline: Deadline) -> None:
        if not self._pending.done:
            self._flush()
            try:
                self._pending.settle(deadline)
            except Timeout:
                raise
            except BaseException:  # Ctrl-C.
                self._pending.abandon()
                raise

    def _raise(self) -> None:
        if self._pending.error:
            told.add(self._pending)
            self._pending.outcome()

    def _outputs(self) -> dict[str, Any]:
        with self._pending.calls.reading:  # Kept buffers must be adopted once.
            if self._results is None:
                self._results, self._read = self._read(), dict
        return self._results
