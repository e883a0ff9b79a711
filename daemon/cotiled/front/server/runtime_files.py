"""The files beside a user's own socket: the daemon's settings, and in a batch job all that must go with the job."""

import fcntl
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cotile_proto import batch_jobs, paths, processes
from cotiled.config import load
from cotiled.config.settings import Settings
from cotiled.front.server.sockets import SocketFiles


@contextmanager
def keeping(settings: Settings, files: SocketFiles, drained: Callable[[], bool]) -> Iterator[None]:
    """Records the settings for as long as the daemon runs. At a good exit, a job's daemon takes all its files away.

    A drained daemon leaves them, since a client that waited may start its successor, which must not lose a policy.
    """
    socket, record = Path(settings.socket), Path(paths.settings_file(settings.socket))
    if settings.socket != paths.user_socket():
        yield
        return
    with suppress(OSError):
        _sweep(socket.parent)
    with suppress(OSError):
        record.write_text(load.show(settings), errors="surrogateescape")
    try:
        yield
        if settings.batch_job and files.is_claimed() and not drained():
            _remove(socket)
    finally:
        if files.is_claimed() and not drained():
            record.unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    """Removes what was left by the daemons of jobs that have ended, where the batch system killed them."""
    sockets = {lock.with_suffix("") for lock in folder.glob("job-*.sock.lock")}
    running = {batch_jobs.job_of(process.environment()) for process in processes.own()} if sockets else set()
    for socket in sockets:
        if paths.job_of_socket(str(socket)) not in running:
            with suppress(OSError), open(f"{socket}.lock") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Its job may be in another pid namespace.
                _remove(socket)


def _remove(socket: Path) -> None:
    """Removes a socket and the files that are named for it. The lock goes last, since it keeps a successor waiting."""
    for path in sorted(socket.parent.glob(f"{socket.name}*"), key=lambda path: path.suffix == ".lock"):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
