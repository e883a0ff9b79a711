"""The daemon's claim on its socket's path, and the files that it has put there."""

import fcntl
import os
import secrets
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cotile_proto import paths
from cotile_proto.errors import InvalidArgument, Unavailable
from cotiled.config.settings import Settings


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(path) == 0


class SocketFiles:
    """PATH, PATH.direct and PATH.lock. They may vanish, as at a logout, and another daemon may then make its own."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.grpc, self.direct = settings.socket, paths.direct_socket(settings.socket)
        self._lock = settings.socket + ".lock"
        #: A descriptor of each file that we made. While it is open, no other file can have that inode.
        self._own: dict[str, int] = {}

    def is_ours(self, path: str) -> bool:
        try:
            return path in self._own and os.path.samestat(os.fstat(self._own[path]), os.lstat(path))
        except OSError:
            return False

    def is_claimed(self) -> bool:
        return self.is_ours(self._lock)

    def intact(self) -> bool:
        return all(map(self.is_ours, (self._lock, self.grpc, self.direct)))

    def claim(self, *, parents: bool) -> None:
        """Takes the lock, and clears away the sockets of a daemon that died. `parents` allows making those folders."""
        if not self.is_claimed():
            self._remember(self._lock, self._take_lock(parents))
        for path in (self.grpc, self.direct):
            with suppress(FileNotFoundError):
                if not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise InvalidArgument(f"socket: {path} exists and is not a socket; move it, or choose another path")
                if not self.is_ours(path):
                    os.unlink(path)

    def _take_lock(self, parents: bool) -> int:
        folder = Path(self.grpc).parent
        try:
            if self.grpc == paths.user_socket() and (parents or folder.parent.exists()):
                paths.make_private_folder(str(folder))
            for missing in reversed(
                [path for path in (folder, *folder.parents[: None if parents else 0]) if not path.exists()]
            ):
                missing.mkdir(exist_ok=True)
                missing.chmod(0o755 if self._settings.socket_mode & 0o077 else 0o700)
            lock = os.open(self._lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise InvalidArgument(f"socket: {folder} cannot be used: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A cleaner of old files may have removed a live daemon's lock.
            if not self.is_ours(self.grpc) and _answers(self.grpc):
                raise BlockingIOError
            os.ftruncate(lock, 0)
            os.write(lock, b"%d\n" % os.getpid())
        except OSError as error:
            pid = os.read(lock, 16).decode(errors="replace").strip()
            os.close(lock)
            if isinstance(error, BlockingIOError):
                raise Unavailable(
                    f"another daemon{pid and f' (pid {pid})'} is already running on {self.grpc}"
                ) from None
            raise InvalidArgument(
                f"socket: {self._lock} cannot be locked: {error.strerror}; choose a path on a local file system"
            ) from None
        return lock

    @contextmanager
    def binding(self, path: str) -> Iterator[str]:
        """Gives a name to bind to, and moves that socket to `path` once it has its group and mode.

        gRPC removes whatever has the name that it was given, both when it binds and when it stops.
        """
        draft = f"{self.grpc}.{secrets.token_hex(3)}"
        try:
            yield draft
            try:
                if self._settings.socket_group:
                    os.chown(draft, -1, int(self._settings.socket_group))
            except PermissionError:
                raise InvalidArgument("socket_group: the daemon's user is not a member of that group") from None
            os.chmod(draft, self._settings.socket_mode)
            self._remember(path, os.open(draft, os.O_PATH))
            os.rename(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _remember(self, path: str, fd: int) -> None:
        if path in self._own:
            os.close(self._own[path])
        self._own[path] = fd

    def close(self) -> None:
        for path in (self.grpc, self.direct):
            if self.is_ours(path):
                with suppress(OSError):
                    os.unlink(path)
        while self._own:
            os.close(self._own.popitem()[1])
