"""Takes the socket's path for this daemon alone. gRPC would silently take a live one over."""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cotile_proto import paths
from cotile_proto.errors import InvalidArgument, Unavailable
from cotiled.config.settings import Settings


def _paths(settings: Settings) -> tuple[str, str]:
    return settings.socket, paths.direct_socket(settings.socket)


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(path) == 0


@contextmanager
def claimed(settings: Settings) -> Iterator[None]:
    """Holds PATH.lock, having cleared away the sockets of a daemon that died."""
    folder = Path(settings.socket).parent
    try:
        if settings.socket == paths.user_socket():
            paths.make_private_folder(str(folder))
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            missing.mkdir(exist_ok=True)
            missing.chmod(0o755 if settings.socket_mode & 0o077 else 0o700)
        lock = os.open(settings.socket + ".lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise InvalidArgument(f"socket: {folder} cannot be used: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _answers(settings.socket):  # A cleaner of old files may have removed a live daemon's lock.
            raise BlockingIOError
    except BlockingIOError:
        pid = os.read(lock, 16).decode(errors="replace").strip()
        raise Unavailable(f"another daemon{pid and f' (pid {pid})'} is already running on {settings.socket}") from None
    os.ftruncate(lock, 0)
    os.write(lock, b"%d\n" % os.getpid())
    for path in _paths(settings):
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise InvalidArgument(f"socket: {path} exists and is not a socket; move it, or choose another path")
            os.unlink(path)
    try:
        yield
    finally:
        for path in _paths(settings):
            with suppress(OSError):
                os.unlink(path)
        os.close(lock)


def open_up(settings: Settings) -> None:
    """Gives the sockets their group, and then their mode. Until then the umask keeps them private."""
    for path in _paths(settings):
        try:
            if settings.socket_group:
                os.chown(path, -1, int(settings.socket_group))
            os.chmod(path, settings.socket_mode)
        except PermissionError:
            raise InvalidArgument("socket_group: the daemon's user is not a member of that group") from None
