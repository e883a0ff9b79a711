"""A worker: one process for one device."""

import gc
import os
import threading

from cotile_proto.errors import Error, Unsupported, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.internal_pb2 import Report
from cotiled import child, drivers
from cotiled.logs import log
from cotiled.tile.scheduling.executor import Tile
from cotiled.tile.scheduling.loop import Crew
from cotiled.tile.server.control import Orders


def _die(hook: threading.ExceptHookArgs) -> None:
    """The thread may have held the tile's lock. A new worker is the only safe way on."""
    log.error("the worker failed", exc_info=hook.exc_value)
    os._exit(1)


def main() -> None:
    front, order, settings = child.start("worker")
    threading.excepthook = _die
    if order.open.cores:
        os.sched_setaffinity(0, order.open.cores)
    try:
        driver = drivers.open_driver(order.open, settings)
    except Exception as error:
        failure = error if isinstance(error, Error) else Unsupported(f"{order.open.name} cannot be opened: {error}")
        packets.send(front, Report(id=order.id, failure=to_failure(failure)).SerializeToString())
        return
    crew = Crew()
    tile = Tile(driver, settings, crew)
    Orders(tile, front)
    tile.report(Report(id=order.id))
    tile.figures.beat()
    gc.freeze()  # What is imported stays, and need not be walked at every full collection.
    crew.run(tile)


if __name__ == "__main__":
    main()
