"""A worker's one context, and how its loss is noticed."""

import weakref
from ctypes import c_size_t, c_void_p
from typing import Any

import dpctl

from cotile_proto.errors import DeviceLost, Error, NotFound, RunFailed
from cotile_proto.v1.model_pb2 import Device
from cotiled.drivers.sycl import native


class Queue:
    def __init__(self, context: "Context", in_order: bool, timed: bool = False) -> None:
        properties = ("in_order",) * in_order + ("enable_profiling",) * timed
        try:
            self._queue = dpctl.SyclQueue(context.sycl, context.device, property=properties or 0)
        except dpctl.SyclQueueCreationError as error:
            raise context.lost("making a queue") from error
        #: Valid while this object lives.
        self.ref = c_void_p(self._queue.addressof_ref())
        if context.device.backend.name == "opencl":
            weakref.finalize(self, _end_with_barrier, self._queue).atexit = False


def _end_with_barrier(queue: Any) -> None:
    """On OpenCL, a dropped queue's last command stays for good. A launch would keep its whole program."""
    native.submit_barrier(c_void_p(queue.addressof_ref()), None, c_size_t(0))


class Context:
    def __init__(self, device: Device) -> None:
        self.name = device.name
        shown = dpctl.get_devices(backend=device.selector["backend"], device_type=device.type)
        if not shown:
            raise NotFound(f"{self.name} is no longer there; check its driver, and see `cotile devices`")
        self.device: Any = shown[0]
        try:
            self.sycl: Any = dpctl.SyclContext(self.device)
        except dpctl.SyclContextCreationError as error:
            raise self.lost("making a context") from error
        self.has_clock: bool = self.device.has_aspect_queue_profiling
        #: For copies and fills. No kernel goes here, and it is out of order, so they wait for nothing.
        self.transfers = Queue(self, in_order=False)
        #: The size of each block that is allocated, by its address.
        self.blocks: dict[int, int] = {}
        self._canary = native.allocate(1, self.transfers.ref)

    def finish(self, event: native.Event) -> None:
        native.wait(event)
        # A wait that fails returns like any other, but leaves the event incomplete.
        if native.status(event) != native.COMPLETE:
            raise self.lost("waiting for work")

    def check(self) -> None:
        """After a call has failed without a reason: raises DeviceLost unless the simplest work still runs."""
        event = native.fill(self.transfers.ref, self._canary, 0, 1)
        if not event:
            raise self.lost("submitting work")
        self.finish(event)

    def refused(self, what: str) -> Error:
        self.check()
        return RunFailed(f"{self.name} refused {what}; the daemon's log has the driver's reason")

    def lost(self, doing: str) -> Error:
        return DeviceLost(
            f"{self.name} failed while {doing}: its context is lost or banned, as after a kernel touches "
            "memory that is not its own. The next call gets a new worker; allocate and build again"
        )
