"""Starts the user's own daemon. However many clients try at once, one does."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from cotile._discovery import environment, exec_settings
from cotile._discovery.options import ConnectOptions
from cotile._warnings import warn_without_raising
from cotile_proto import batch_jobs, paths, processes
from cotile_proto.errors import Error, Unavailable, Unsupported

T = TypeVar("T")

_START_SECONDS = 60.0
_IDLE_EXIT = "5m"
#: The shell waits until its cores are set, starts the daemon, and leaves: the daemon is nobody's child.
_DETACH = 'read -r _; "$@" </dev/null >&2 & echo $!'


@dataclass(frozen=True)
class Launch:
    """How a daemon is to be started."""

    command: Sequence[str]
    variables: dict[str, str]
    cores: set[int]
    log: str
    #: Whether the log's earlier lines stay.
    append: bool
    folder: str | None = "/"


def daemon_command() -> list[str]:
    """The command `cotiled`, of this Python, or else of the `cotile exec` above us if that has the daemon."""
    if python := sys.executable if has_daemon() else os.environ.get(exec_settings.PYTHON):
        return [python, "-P", "-m", "cotiled"]
    raise Unavailable(
        "no cotile daemon is running, and this environment has only the client; "
        f"install the daemon with: {paths.install_hint('daemon')}"
    )


def has_daemon() -> bool:
    return all(map(find_spec, paths.DAEMON_MODULES))


def for_client(path: str, options: ConnectOptions, attach: Callable[[], T], *, again: bool) -> T:
    """Returns what `attach` gives once a daemon answers at `path`. `again` says that the client has lost one there."""
    command = daemon_command()

    def launch() -> Launch:
        variables = environment.environment() | {paths.AUTOSTARTED: "1"}
        # A daemon that was killed or drained has left its settings. Its successor must not lose a policy that it had.
        succeeds = bool(again or batch_jobs.job_of(os.environ)) and os.path.exists(paths.settings_file(path))
        if succeeds:
            variables = {name: value for name, value in variables.items() if not name.startswith("COTILE_")}
            variables["COTILE_CONFIG"] = paths.settings_file(path)
        else:
            variables.setdefault("COTILE_IDLE_EXIT", _IDLE_EXIT)
        if options.lts:
            variables["COTILE_LTS"] = "1"
        return Launch([*command, "--socket", path], variables, environment.cores(), path + ".log", append=succeeds)

    return start(path, launch, attach)[0]


def start(path: str, launch: Callable[[], Launch], attach: Callable[[], T]) -> tuple[T, int | None]:
    """Starts a daemon at `path` unless one is there. Returns what `attach` gives, and any pid that it started."""
    try:
        return _start(path, launch, attach)
    except OSError as error:
        if isinstance(error, Error):
            raise
        hint = "; check XDG_RUNTIME_DIR" * (path == paths.user_socket())
        raise Unavailable(f"no daemon can be started at unix:{path} ({error}){hint}") from None


def _start(path: str, launch: Callable[[], Launch], attach: Callable[[], T]) -> tuple[T, int | None]:
    if path == paths.user_socket():
        paths.make_private_folder(os.path.dirname(path))
    else:
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
    give_up, pid, log = time.monotonic() + _START_SECONDS, None, path + ".log"
    with _lock_file(path + ".start") as lock:
        while time.monotonic() < give_up:
            with suppress(Unavailable):
                return attach(), pid
            if pid and not processes.find(pid) and not _is_locked(path):
                raise Unsupported(f"the daemon did not start: {_last_line(log)} (see {log})")
            if not pid and _take(lock) and not _is_locked(path):
                how = launch()
                pid, log = _spawn(how), how.log
                _warn_of_a_short_life()
            time.sleep(0.02)
    raise Unavailable(f"the daemon did not answer within {_START_SECONDS:g} s of its start; see {log}")


def _last_line(log: str) -> str:
    return "".join(Path(log).read_text(errors="replace").strip().splitlines()[-1:]) if os.path.isfile(log) else ""


def _warn_of_a_short_life() -> None:
    if why := environment.why_it_ends_with_the_step():
        warn_without_raising(  # An error would fail one rank of many.
            f"the daemon on {os.uname().nodename} will end with this step, not with the job, because {why}; "
            "to keep it for later steps, run `cotiled` on each host as a background step of the job's script, "
            "then `cotile wait`"
        )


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


def _spawn(launch: Launch) -> int:
    with (
        open(launch.log, "a" if launch.append else "w") as log,
        subprocess.Popen(
            ["/bin/sh", "-c", _DETACH, "sh", *launch.command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=launch.folder,
            env=launch.variables,
            start_new_session=True,
        ) as shell,
    ):
        with suppress(OSError):  # A sandbox may forbid it.
            os.sched_setaffinity(shell.pid, launch.cores)
        return int(shell.communicate(b"\n")[0])
