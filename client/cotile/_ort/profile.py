"""A session's profile: onnxruntime makes it in the worker, and this process writes the file."""

import itertools
import os
import threading
import weakref
from datetime import datetime, timedelta
from pathlib import Path

from cotile._api.handle import ModelHandle
from cotile._transport.encoding import decode_tensor
from cotile._transport.waiting import FOREVER, Waiter, finish
from cotile._transport.worker import WorkerConnection
from cotile._warnings import warn
from cotile_proto.errors import Cancelled, Error, Timeout
from cotile_proto.retry import LOSSES
from cotile_proto.v1.service_pb2 import Request
from cotile_proto.v1.tile_pb2 import EndProfile, StartProfile

#: How long a session that is collected waits for its profile to be written, and how long the writing may take.
_COLLECTING, _WRITING = 2.0, 30.0


class Profile:
    """Profiles a model's runs until `end`. As in onnxruntime, it also ends with its session, or with the program."""

    def __init__(self, session: object, handle: ModelHandle, prefix: str) -> None:
        self._handle, self._prefix, self._folder = handle, prefix, Path() if os.path.isabs(prefix) else Path.cwd()
        #: The process that began it, and when it began in the worker.
        self._pid = self._start_ns = 0
        if handle.worker:
            self._start(handle.worker, FOREVER)
        handle.on_load = self._start_again
        self._finalizer = weakref.finalize(session, self._end_unasked)

    @property
    def is_running(self) -> bool:
        return self._finalizer.alive

    def start_ns(self) -> int:
        if self.is_running:
            finish(self._handle.restore(FOREVER))
        return self._start_ns

    def end(self) -> str:
        """Writes the file and returns its name, the first time. After that the name is empty."""
        if not self.is_running:
            return ""
        worker = finish(self._handle.restore(FOREVER))
        return self._write(worker, FOREVER) if self._finalizer.detach() else ""

    def _start(self, worker: WorkerConnection, waiter: Waiter) -> None:
        pending = worker.calls.start(Request(start_profile=StartProfile(model=self._handle.number)))
        self._start_ns, self._pid = finish(pending.result(waiter)).handle.handle, os.getpid()

    def _start_again(self, worker: WorkerConnection, waiter: Waiter) -> None:
        """Follows the model to a new worker, or into a forked or an unpickled copy, which has a profile of its own."""
        if self._pid == os.getpid():
            warn("the worker was lost, so the profile lacks the runs until now")
        try:
            self._start(worker, waiter)
        except (*LOSSES, Cancelled, Timeout):
            raise
        except Error as error:
            warn(f"the session's runs are no longer profiled: {error}")

    def _write(self, worker: WorkerConnection, waiter: Waiter) -> str:
        self._handle.on_load = None
        pending = worker.calls.start(Request(end_profile=EndProfile(model=self._handle.number)))
        text = decode_tensor(finish(pending.result(waiter)).outputs.values[0].tensor, pending.tensors)
        began = datetime.fromtimestamp(self._start_ns / 1e9)
        for later in itertools.count():  # Another session may have begun in the same millisecond.
            stamp = f"{began + timedelta(milliseconds=later):%Y-%m-%d_%H-%M-%S_%f}"[:-3]
            try:
                with (self._folder / (name := f"{self._prefix}_{stamp}.json")).open("xb") as file:
                    file.write(text.data)
                break
            except FileExistsError:
                pass
        return name

    def _end_unasked(self) -> None:
        """A finalizer may run on a thread that holds the connection's locks, so another thread does the work."""

        def write(worker: WorkerConnection) -> None:
            try:
                self._write(worker, Waiter(_WRITING))
            except (Error, OSError) as error:
                warn(f"a session's profile was not written: {error}")

        self._handle.on_load = None
        if not (worker := self._handle.worker) or self._pid != os.getpid():
            return
        if threading.main_thread().is_alive():
            thread = threading.Thread(target=write, args=[worker], name="cotile-profile")
            thread.start()
            thread.join(_COLLECTING)
        else:
            write(worker)
