"""`cotile daemons`. It reads /proc and connects to none, so it lists a daemon that hangs too."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from cotile._cli.common import Json, show, table
from cotile._cli.formats import format_uptime
from cotile_proto import paths, processes
from cotile_proto.processes import Process


def daemons(as_json: Json = False) -> None:
    """List your daemons on this host, with their batch jobs."""
    found = [entry for process in processes.own() if (entry := _describe(process))]
    if as_json:
        print(json.dumps(found, indent=2))
    elif found:
        rows = [
            (d["pid"], d["job"], format_uptime(d["uptime_seconds"]), d["address"], " ".join(d["flags"])) for d in found
        ]
        show(table(("PID>", "JOB", "UP>", "ADDRESS", "FLAGS"), rows))
    else:
        show("you have no daemon on this host")


def _describe(process: Process) -> dict[str, Any] | None:
    command = process.command()
    names = [os.path.basename(word) for word in command]
    if "cotiled" not in names or not (socket := _socket_of(process)):
        return None
    flags = command[names.index("cotiled") + 1 :]
    if flags[-2:] == ["--socket", socket]:
        del flags[-2:]
    # A site may give each job a /tmp of its own.
    through_proc = f"/proc/{process.pid}/root{socket}"
    return {
        "pid": process.pid,
        "job": paths.job_of_socket(socket),
        "uptime_seconds": time.clock_gettime(time.CLOCK_BOOTTIME) - process.started / os.sysconf("SC_CLK_TCK"),
        "address": f"unix:{socket if _same(socket, through_proc) else through_proc}",
        "flags": flags,
    }


def _socket_of(process: Process) -> str | None:
    """A daemon keeps SOCKET.lock open, and has written its pid there."""
    with suppress(OSError):
        for fd in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):
                if (path := os.readlink(fd)).endswith(".lock") and fd.read_bytes() == b"%d\n" % process.pid:
                    return path.removesuffix(".lock")
    return None


def _same(socket: str, other: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(socket + ".lock", other + ".lock")
    return False
