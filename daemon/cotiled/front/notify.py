"""Tells systemd how the daemon is, if systemd started it."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def notify(*lines: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            target = "\0" + address[1:] if address.startswith("@") else address
            sock.sendto("\n".join(lines).encode(errors="replace"), socket.MSG_DONTWAIT, target)


@contextmanager
def reloading() -> Iterator[None]:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
    try:
        yield
    finally:
        notify("READY=1")


def watchdog_period() -> float | None:
    """How often systemd should hear from us: a third of its limit."""
    limit = os.environ.get("WATCHDOG_USEC", "")
    ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    return int(limit) / 3e6 if ours and limit.isdecimal() and int(limit) else None
