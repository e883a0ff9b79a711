"""Tells systemd how the daemon is, if systemd started it."""

import os
import socket
from contextlib import suppress


def notify(*lines: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            target = "\0" + address[1:] if address.startswith("@") else address
            sock.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, target)


def watchdog_period() -> float | None:
    """How often systemd should hear from us: a third of its limit."""
    limit = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(limit) / 3e6 if ours and limit.isdecimal() and int(limit) else None
