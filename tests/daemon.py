"""A real daemon for a test or a benchmark, in a folder of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import cotile


def until(condition: Callable[[], Any], seconds: float = 30) -> Any:
    """Waits for `condition` to give something true, and returns that."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"this never became true: {condition}"
        time.sleep(0.02)
    return result


def alive(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


class Daemon:
    def __init__(self, *flags: object, env: dict[str, str] | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="cotile-"))  # A socket's path must be short.
        self.socket, self.cache = self.folder / "s", self.folder / "cache"
        self.address = f"unix:{self.socket}"
        self.flags, self.env = list(map(str, flags)), env or {}
        self.process: Any = None

    @property
    def command(self) -> list[str]:
        return [
            sys.executable,
            "-m",
            "cotiled",
            "--socket",
            str(self.socket),
            "--cache-dir",
            str(self.cache),
            *self.flags,
        ]

    def start(self) -> Self:
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(self.command, stderr=log, env=os.environ | self.env)
        until(self._serves)
        return self

    def _serves(self) -> Any:
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(cotile.Unavailable):
            return self.status()["pid"] == self.process.pid and self.events("serving")
        return False

    def stop(self, how: int = signal.SIGTERM) -> Any:
        self.process.send_signal(how)
        try:
            return self.process.wait(45)
        finally:
            self.process.kill()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.process:
            self.stop(signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def connect(self, device: str | None = None, transport: str | None = None, **options: Any) -> cotile.Client:
        return cotile.connect(self.address, device, transport, **options)

    def status(self) -> dict[str, Any]:
        with self.connect("", "direct", reconnect=0, lts=False) as client:
            return client.status()

    def worker(self, device: str = "ort:cpu") -> Any:
        """The pid of the device's worker, once it has one."""
        return until(lambda: next(d["worker_pid"] for d in self.status()["devices"] if d["name"] == device))

    def events(self, event: str | None = None) -> list[Any]:
        """The log so far, which must be all JSON."""
        lines = (self.folder / "log").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]

    def cli(self, *arguments: object, **options: Any) -> Any:
        return self.python("-m", "cotile", *arguments, **options)

    def python(self, *arguments: object, env: dict[str, str] | None = None, **options: Any) -> Any:
        """Runs Python as another client of this daemon."""
        environment = os.environ | {"COTILE_ADDRESS": self.address} | (env or {})
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150, **options)

    def spawn(self, code: str, *arguments: object) -> Any:
        """Starts a client that the test talks to over its standard streams, and must end."""
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-u", "-c", code, *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | {"COTILE_ADDRESS": self.address}, **pipes)
