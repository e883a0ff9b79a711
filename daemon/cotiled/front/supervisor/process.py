"""A worker or a compile process, from the front's side."""

import asyncio
import contextvars
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from google.protobuf.message import DecodeError

from cotile_proto.errors import Error, LimitExceeded, Unsupported, from_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.internal_pb2 import Command, Response
from cotiled import installation
from cotiled.config.settings import Settings
from cotiled.front.advice import advice
from cotiled.front.peer import Peer
from cotiled.front.tasks import Progress, spawn
from cotiled.logs import log

INSTALLED = installation.stamp()
CHANGED = "the installation has changed since the daemon started"
#: How long a killed child may take to go. One that is stuck in a kernel driver never does.
_DYING = 5.0

_stuck: list["subprocess.Popen[bytes]"] = []


def stuck() -> list[int]:
    """The children that were killed long ago, and have yet to end."""
    _stuck[:] = [child for child in _stuck if child.poll() is None]
    return [child.pid for child in _stuck]


def _changed() -> Unsupported:
    return Unsupported(f"{CHANGED}; to restart it, {advice().restart}")


class ProcessEnded(Exception):
    """A child process has ended. The message says how: "was killed by SIGSEGV"."""


def _spawn(module: str, theirs: socket.socket) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.PIPE,  # Never written to: its end kills the child's group.
            stdout=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            process_group=0,  # A terminal's Ctrl-C is for the front, which stops in good order.
            cwd="/",
            env=_environment(),
        )
    except OSError as error:
        if installation.stamp() != INSTALLED or isinstance(error, FileNotFoundError):
            raise _changed() from None
        raise LimitExceeded(f"the daemon cannot start a process: {error.strerror}") from None
    finally:
        theirs.close()


def _own_paths(settings: Settings) -> re.Pattern[str]:
    """Matches the daemon's folders, which its errors must not name."""
    code = os.path.dirname(os.path.dirname(installation.__file__))
    own = settings.cache_dir, settings.state_dir, sys.prefix, sys.base_prefix, code
    folders = "|".join(re.escape(os.path.realpath(path)) + "|" + re.escape(path) for path in own)
    return re.compile(rf"(?:{folders})(?:/[^\s'\":]*/|/|\b)")


class ChildProcess:
    """A child, spawned and never forked. It is killed with all that it started, and dies with the front.

    Spawning reads the disk, so a thread does it. Commands wait in the socket meanwhile.
    """

    def __init__(self, module: str, settings: Settings) -> None:
        #: Gets what the child says unasked.
        self.on_response: Callable[[Response], object] = lambda _: None
        #: Gets the exit status, before anyone who waits for an answer hears of the end.
        self.on_end: Callable[[int], object] = lambda _: None
        #: 0 until it is spawned.
        self.pid = 0
        self._settings, self._killed = settings, False
        self._process: subprocess.Popen[bytes] | None = None
        ours, theirs = packets.pair()
        self._peer, self._ids = Peer(ours), itertools.count(1)
        self._waiting: dict[int, tuple[asyncio.Future[Response], Progress | None]] = {}
        self._failure: Exception | None = None
        self.ended = spawn(self._live(module, asyncio.get_running_loop().run_in_executor(None, _spawn, module, theirs)))

    async def call(self, command: Command, fd: int | None = None, progress: Progress | None = None) -> Response:
        """Sends a command, and returns its response. Raises the child's error, or ProcessEnded."""
        if self.ended.done():
            raise self._failure or ProcessEnded("has ended")
        command.id, answer = next(self._ids), asyncio.get_running_loop().create_future()
        self._waiting[command.id] = answer, progress
        try:
            await self._peer.send(command.SerializeToString(), fd)
            response: Response = await answer
        finally:
            del self._waiting[command.id]
        if response.HasField("failure"):
            log.debug("a command failed", child=self.pid, error=response.failure.message)
            paths = await asyncio.to_thread(_own_paths, self._settings)
            response.failure.message = paths.sub("", response.failure.message)
            raise from_failure(response.failure)
        return response

    def tell(self, command: Command) -> None:
        spawn(self._peer.send(command.SerializeToString()))

    def kill(self) -> None:
        self._killed = True
        if self._process and self._process.returncode is None:  # Until it is reaped, its id can be no other's.
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    async def _live(self, module: str, spawning: "asyncio.Future[subprocess.Popen[bytes]]") -> int:
        """Serves the child from its start to its end, and returns its exit status."""
        try:
            process = self._process = await spawning
        except Error as error:
            self._peer.close()
            self._failure, status = error, 1
        else:
            assert process.stdout
            self.pid = process.pid
            # A compiler's chatter is of use only to someone who is looking for it.
            _log_output(process.stdout, self.pid, "debug" if module.endswith("compile") else "warning")
            status = await self._listen(process)
        self.on_end(status)
        self._failure = self._failure or ProcessEnded(describe_status(status))
        for answer, _ in self._waiting.values():
            if not answer.done():
                answer.set_exception(self._failure)
        return status

    async def _listen(self, process: "subprocess.Popen[bytes]") -> int:
        if self._killed:
            self.kill()
        with suppress(EOFError, Error, DecodeError):
            while True:
                self._hear(Response.FromString((await self._peer.receive())[0]))
        self.kill()
        self._peer.close()
        assert process.stdin
        process.stdin.close()
        status = await _reap(process)
        if status > 0 and await asyncio.to_thread(installation.stamp) != INSTALLED:
            self._failure = _changed()  # It may not have got as far as its first word.
        return status

    def _hear(self, response: Response) -> None:
        if response.HasField("installation") and response.installation != INSTALLED:
            log.error(CHANGED, was=INSTALLED, now=response.installation)
            self._failure = _changed()
            self.kill()
        elif not response.id:
            self.on_response(response)
        elif waiting := self._waiting.get(response.id):
            answer, progress = waiting
            if response.HasField("progress"):
                if progress:
                    progress(response.progress)
            elif not (answer.done() or self._failure):
                answer.set_result(response)


async def _reap(process: "subprocess.Popen[bytes]") -> int:
    began = time.monotonic()
    while (status := process.poll()) is None:
        if (waited := time.monotonic() - began) > _DYING:
            log.error("a killed process has not ended; its device may need a reset", child=process.pid)
            _stuck.append(process)
            return -signal.SIGKILL
        await asyncio.sleep(0.001 + waited / 8)
    return status


def _log_output(pipe: IO[bytes], pid: int, level: str) -> None:
    """Logs what a child prints. uvloop's pipe transport is avoided: it closes its descriptor twice."""
    loop, fd = asyncio.get_running_loop(), pipe.fileno()

    def read() -> None:
        with suppress(BlockingIOError):
            if text := os.read(fd, 4096):
                getattr(log, level)("a library printed", child=pid, text=text.decode(errors="replace").strip())
            else:
                loop.remove_reader(fd)
                pipe.close()

    os.set_blocking(fd, False)
    contextvars.Context().run(loop.add_reader, fd, read)  # The child outlives the request that started it.


def _environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NOTIFY_", "WATCHDOG_"))}
    if path := environment.get("PYTHONPATH"):  # A child has another working directory.
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    return environment | {"OPENBLAS_NUM_THREADS": "1"}


def describe_status(status: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}"
