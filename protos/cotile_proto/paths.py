"""Where a daemon lives when nobody says. The client and the daemon must agree on it."""

import ipaddress
import os
import re
import stat
from pathlib import Path

from cotile_proto.batch_jobs import job_of
from cotile_proto.errors import PermissionDenied

SYSTEM_SOCKET = "/run/cotile/cotile.sock"
SYSTEM_CONFIG = "/etc/cotile/cotile.toml"
#: The variable that tells a daemon that a client has started it.
AUTOSTARTED = "COTILED_AUTOSTARTED"
#: What the extra `daemon` brings, and a daemon cannot do without.
DAEMON_MODULES = ("structlog", "psutil", "uvloop", "grpc_health", "grpc_reflection", "onnx", "onnxruntime")
#: What `sockaddr_un` holds, less the direct socket's suffix.
LONGEST_SOCKET_PATH = 107 - len(".direct")


def direct_socket(socket: str) -> str:
    return socket + ".direct"


def settings_file(socket: str) -> str:
    """Where a user's own daemon keeps a copy of its settings while it runs."""
    return socket + ".toml"


def job_of_socket(socket: str) -> str:
    """The batch job that a socket is named for, or ""."""
    found = re.fullmatch(r"job-(\w+)\.sock", os.path.basename(socket))
    return found[1] if found else ""


def user_socket() -> str:
    """The path of the user's own socket: one for each user of a host, or within a batch job one for each job."""
    name = f"job-{job}.sock" if (job := job_of(os.environ)) else "cotile.sock"
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    path = os.path.join(runtime, "cotile", name)
    if os.path.isabs(runtime) and len(os.fsencode(path)) <= LONGEST_SOCKET_PATH and _is_own_folder(runtime):
        return path
    # Not TMPDIR, which launchers set for each rank and clusters put on shared file systems.
    return f"/tmp/cotile-{os.geteuid()}/{name}"


def _is_own_folder(path: str) -> bool:
    return os.path.isdir(path) and os.stat(path).st_uid == os.geteuid()


def make_private_folder(folder: str) -> None:
    """Makes a private folder, and refuses one that others control: anybody can make it in /tmp first, and listen."""
    os.makedirs(folder, 0o700, exist_ok=True)
    info = os.lstat(folder)
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o022:
        raise PermissionDenied(
            f"{folder} is not a folder that only this user can write to; remove it, or set XDG_RUNTIME_DIR"
        )


def is_loopback(address: str) -> bool:
    """Whether HOST:PORT stays on this host. Beyond it, both sides use TLS."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def user_cache() -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return str((Path(base) if os.path.isabs(base) else Path(os.path.expanduser("~/.cache"))) / "cotile")


def systemctl(verb: str, unit: str = "cotiled", *, user: bool = False) -> str:
    return f"systemctl --user {verb} {unit}" if user else f"sudo systemctl {verb} {unit}"


def install_hint(extra: str, *, origin: bool = True) -> str:
    """The command that adds an extra to this installation; with `origin`, from wherever that came."""
    import json
    from importlib import metadata

    try:
        came = json.loads(metadata.distribution("cotile").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        came = {}
    # The GPU wheel of onnxruntime writes the files of the CPU wheel.
    command = "pip uninstall -y onnxruntime && pip install" if extra == "cuda" else "pip install"
    if not origin or "url" not in came:
        return f'{command} "cotile[{extra}]"'
    vcs = came.get("vcs_info")
    url = f"{vcs['vcs']}+{came['url']}@{vcs['commit_id']}" if vcs else came["url"]
    return f'{command} "cotile[{extra}] @ {url}"'
