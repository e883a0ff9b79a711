"""Tells whether systemd looks after a socket, so that no client starts a daemon there, and how to get in."""

import grp
import os
import pwd
from contextlib import suppress
from pathlib import Path

from cotile_proto import paths


def user_config_home() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(base) if os.path.isabs(base) else Path(os.path.expanduser("~/.config"))


def start_command(socket: str) -> str:
    """The command that starts the socket's unit. It is empty if no unit of `cotile systemd` listens there."""
    path, system = Path(socket), Path(paths.SYSTEM_SOCKET)
    installed = os.path.exists(paths.SYSTEM_CONFIG) and os.path.exists("/run/systemd/system")
    if installed and path.parent == system.parent and path.suffix == system.suffix:
        return paths.systemctl("start", "cotiled" if path == system else f"cotiled@{path.stem}")
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    enabled = os.path.exists(user_config_home() / "systemd/user/default.target.wants/cotiled.service")
    # A home may be shared with hosts on which the user's manager does not run.
    if enabled and path == runtime / "cotile/cotile.sock" and os.path.exists(runtime / "systemd"):
        return paths.systemctl("start", user=True)
    return ""


def advice(socket: str) -> str:
    """What to add to the error that nobody answers at a socket."""
    if not (command := start_command(socket)):
        return ""
    folder = Path(paths.SYSTEM_SOCKET).parent
    others = sorted(map(str, folder.glob("*.sock"))) if socket == paths.SYSTEM_SOCKET else []
    if tiles := [f"unix:{other}" for other in others if other != socket]:
        return f"; this host has a daemon for each tile, so set COTILE_ADDRESS to one of {', '.join(tiles)}"
    return f"; systemd runs this daemon, and `{command}` starts it"


def how_to_join(socket: str) -> str:
    """What to add to the advice to join a socket's group."""
    with suppress(OSError, KeyError):
        if not (status := os.stat(socket)).st_mode & 0o060:
            return ", once the daemon's socket_mode lets that in"
        group, user = grp.getgrgid(status.st_gid), pwd.getpwuid(os.geteuid()).pw_name
        if user in group.gr_mem:
            return f" {group.gr_name} by logging in again"
        return f" with `sudo usermod -aG {group.gr_name} {user}`, and log in again"
    return ""
