"""Starts the user's own daemon. However many clients try at once, one does."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from cotile._discovery import environment, exec_settings
from cotile._discovery.options import ConnectOptions
from cotile_proto import paths
from cotile_proto.errors import Error, Unavailable, Unsupported

T = TypeVar("T")

_START_SECONDS = 60.0
_IDLE_EXIT = "5m"
#: The shell waits until its cores are set, starts the daemon, and leaves: the daemon is nobody's child.
_DETACH = 'read -r _; "$@" </dev/null >&2 & echo $!'


def _daemon_python() -> str:
    """This Python, or else that of the `cotile exec` above us, which says so only if it has the daemon."""
    if has_daemon():
        return sys.executable
    if python := os.environ.get(exec_settings.PYTHON):
        return python
    raise Unavailable(
        "no cotile daemon is running, and this environment has only the client; "
        f"install the daemon with: {paths.install_hint('daemon')}"
    )


def has_daemon() -> bool:
    return all(map(find_spec, paths.DAEMON_MODULES))


def start(path: str, options: ConnectOptions, attach: Callable[[], T]) -> T:
    """Returns what `attach` gives once a daemon answers at `path`."""
    python = _daemon_python()
    try:
        return _start(python, path, options, attach)
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise Unavailable(f"no daemon can be started at unix:{path} ({error}); check XDG_RUNTIME_DIR") from None


def _start(python: str, path: str, options: ConnectOptions, attach: Callable[[], T]) -> T:
    paths.make_private_folder(os.path.dirname(path))
    give_up, pid = time.monotonic() + _START_SECONDS, 0
    with _lock_file(path + ".start") as lock:
        while time.monotonic() < give_up:
            with suppress(Unavailable):
                return attach()
            if pid and not _is_alive(pid) and not _is_locked(path):
                said = Path(path + ".log").read_text(errors="replace").strip().splitlines()[-1:]
                raise Unsupported(f"the daemon did not start: {''.join(said)} (see {path}.log)")
            if not pid and _take(lock) and not _is_locked(path):
                pid = _spawn(python, path, options)
            time.sleep(0.02)
    raise Unavailable(f"the daemon did not answer within {_START_SECONDS:g} s of its start; see {path}.log")


@contextmanager
def _lock_file(path: str) -> Iterator[int]:
    with open(path, "a") as file:
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing would leave it to a child that another thread has forked.


def _take(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: str) -> bool:
    """Whether a daemon, perhaps one that is starting or stopping, has the socket."""
    with _lock_file(path + ".lock") as lock:
        return not _take(lock)


def _is_alive(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def _spawn(python: str, path: str, options: ConnectOptions) -> int:
    command = ["/bin/sh", "-c", _DETACH, "sh", python, "-P", "-m", "cotiled", "--socket", path]
    variables = (
        {"COTILE_IDLE_EXIT": _IDLE_EXIT} | environment.environment() | ({"COTILE_LTS": "1"} if options.lts else {})
    )
    with (
        open(path + ".log", "w") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env=variables,
            start_new_session=True,
        ) as shell,
    ):
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(shell.pid, environment.cores())
        return int(shell.communicate(b"\n")[0])
