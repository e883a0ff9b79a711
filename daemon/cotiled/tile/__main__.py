"""A worker: one process for one device."""

import gc
import os
import sys
import threading

from cotile_proto.errors import Error, Unsupported, to_failure
from cotile_proto.ipc import mappings, packets
from cotile_proto.v1.internal_pb2 import Response
from cotiled import child, host
from cotiled.config.settings import LiveSettings
from cotiled.drivers import loader
from cotiled.logs import log
from cotiled.tile.memory.allocator import Allocator
from cotiled.tile.memory.guard import Guard
from cotiled.tile.memory.releaser import Releaser
from cotiled.tile.memory.trimmer import Trimmer
from cotiled.tile.scheduling.executor import Executor
from cotiled.tile.scheduling.loop import EventLoop
from cotiled.tile.scheduling.scheduler import Scheduler
from cotiled.tile.scheduling.task import Task
from cotiled.tile.server.control import Control


def _die(hook: threading.ExceptHookArgs) -> None:
    """Ends the worker when a thread fails. That thread may have held the lock, so nothing else is safe."""
    log.error("the worker failed", exc_info=hook.exc_value)
    os._exit(1)


def main() -> None:
    front, command, first_settings = child.start("worker")
    threading.excepthook = _die
    if command.open.cores:
        os.sched_setaffinity(0, command.open.cores)
    host.bound_heap(8 << 20)
    try:
        driver = loader.open_driver(command.open, first_settings)
        driver.cap_runs(first_settings.max_run_memory or host.memory()[0] * 3 // 4)
    except Exception as error:
        failure = error if isinstance(error, Error) else Unsupported(f"{command.open.name} cannot be opened: {error}")
        packets.send(front, Response(id=command.id, failure=to_failure(failure)).SerializeToString())
        return
    settings, loop = LiveSettings(first_settings), EventLoop()
    scheduler = Scheduler[Task](driver.slots, driver.slots_are_cores, first_settings.batch_wait)
    scheduler.can_overlap = driver.slots > 1 or driver.device.type == "cpu"
    executor = Executor(loop, scheduler, settings, driver.device)
    releaser = Releaser(executor)
    mappings.unmap_by = releaser.free
    allocator = Allocator(Guard(driver, releaser), releaser, executor, settings)
    Control(front, executor, allocator, releaser, settings).start(command.id)
    Trimmer(driver, executor)
    sys.setswitchinterval(0.001)  # A thread that decodes or copies in Python soon lets the others in.
    gc.freeze()  # What is imported stays, and need not be walked at every full collection.
    loop.run(executor)


if __name__ == "__main__":
    main()
