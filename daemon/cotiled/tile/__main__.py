"""A worker: one process for one device."""

import gc
import os
import threading

from cotile_proto.errors import Error, Unsupported, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.internal_pb2 import Response
from cotiled import child, drivers
from cotiled.logs import log
from cotiled.tile.scheduling.executor import Tile
from cotiled.tile.scheduling.loop import EventLoop
from cotiled.tile.server.control import Control


def _die(hook: threading.ExceptHookArgs) -> None:
    """The thread may have held the tile's lock. A new worker is the only safe way on."""
    log.error("the worker failed", exc_info=hook.exc_value)
    os._exit(1)


def main() -> None:
    front, command, settings = child.start("worker")
    threading.excepthook = _die
    if command.open.cores:
        os.sched_setaffinity(0, command.open.cores)
    try:
        driver = drivers.open_driver(command.open, settings)
    except Exception as error:
        failure = error if isinstance(error, Error) else Unsupported(f"{command.open.name} cannot be opened: {error}")
        packets.send(front, Response(id=command.id, failure=to_failure(failure)).SerializeToString())
        return
    loop = EventLoop()
    tile = Tile(driver, settings, loop)
    Control(tile, front)
    tile.report(Response(id=command.id))
    tile.statistics.beat()
    gc.freeze()  # What is imported stays, and need not be walked at every full collection.
    loop.run(tile)


if __name__ == "__main__":
    main()
