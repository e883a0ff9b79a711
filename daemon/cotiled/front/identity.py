"""Who a caller is, and what that allows."""

import os
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass

from cotile_proto import blobs
from cotile_proto.errors import PermissionDenied
from cotiled.config.settings import Settings

_SO_PEERGROUPS = 59


@dataclass(frozen=True)
class Identity:
    """A caller's user, process and groups. Without a uid it is a guest."""

    uid: int | None = None
    pid: int | None = None
    groups: frozenset[int] = frozenset()

    @property
    def user(self) -> str:
        """Whose limits apply. All guests share one set, since anybody can become a new guest."""
        return "guest" if self.uid is None else f"uid-{self.uid}"

    def owner(self, secret: str) -> str:
        """Whose uploads these are."""
        return self.user if self.uid is not None else f"guest-{blobs.of_bytes(secret.encode()).digest[:32]}"

    def _among(self, accounts: list[str]) -> bool:
        own = {str(self.uid), *(f"@{group}" for group in self.groups)}
        return self.uid == os.geteuid() or not own.isdisjoint(accounts)

    def is_administrator(self, settings: Settings) -> bool:
        return self.uid == 0 or self._among(settings.administrators)

    def require_administrator(self, settings: Settings, deed: str) -> None:
        if not self.is_administrator(settings):
            raise PermissionDenied(f"{deed} is for the daemon's user, root, and those in its setting `administrators`")

    def is_trusted(self, settings: Settings) -> bool:
        return self._among(settings.native_code)

    def require_trust(self, settings: Settings, why: str) -> None:
        if not self.is_trusted(settings):
            raise PermissionDenied(
                f"this would run native code in the worker ({why}), which only the daemon's user "
                "and those in its setting `native_code` may supply"
            )


def of_peer(sock: socket.socket) -> Identity:
    """Returns the peer's identity, as the kernel recorded it when the peer connected."""
    pid, uid, gid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    groups = {gid}
    with suppress(OSError):  # More than 256 groups do not fit, and then grant nothing.
        groups |= {
            group for (group,) in struct.iter_unpack("I", sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))
        }
    return Identity(uid, pid or None, frozenset(groups))
