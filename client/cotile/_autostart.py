"""Starts the user's own daemon. However many clients try at once, one does."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from cotile._target import LOCAL_RANKS, Target
from cotile_proto import places
from cotile_proto.errors import Unavailable, Unsupported

T = TypeVar("T")

_PATIENCE = 60.0
_IDLE_EXIT = "5m"
#: What launchers and hooks set for one process, and a daemon for all must not inherit.
_PERSONAL = (
    *(
        "OMPI_",
        "OPAL_",
        "PMI_",
        "PMIX_",
        "MPI_",
        "MPICH_",
        "MPIR_",
        "I_MPI_",
        "HYDRA_",
        "MV2_",
        "PALS_",
        "FLUX_",
    ),
    *("SLURM_", "OMP_", "GOMP_", "KMP_", "LD_PRELOAD", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_", *LOCAL_RANKS),
)
_DEVICE_MASKS = ("ZE_AFFINITY_MASK", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
#: The shell waits until its cores are set, starts the daemon, and leaves: the daemon is nobody's child.
_DETACH = 'read -r _; "$@" </dev/null >&2 & echo $!'


def daemon_environment(environment: Mapping[str, str], target: Target) -> dict[str, str]:
    ranked = any(variable in environment for variable in LOCAL_RANKS)
    dropped = _PERSONAL + _DEVICE_MASKS * ranked
    kept = {name: value for name, value in environment.items() if not name.startswith(dropped)}
    kept.setdefault("COTILE_IDLE_EXIT", _IDLE_EXIT)
    if target.lts:
        kept["COTILE_LTS"] = "1"
    return kept


def start(path: str, target: Target, attach: Callable[[], T]) -> T:
    """Returns what `attach` gives once a daemon answers at `path`."""
    if not all(map(find_spec, places.DAEMON_MODULES)):
        raise Unavailable(
            "no cotile daemon is running, and this environment has only the client; "
            f"install the daemon with: {places.install_hint('daemon')}"
        )
    places.make_private_folder(os.path.dirname(path))
    give_up, pid = time.monotonic() + _PATIENCE, 0
    with open(path + ".start", "a") as lock:
        while time.monotonic() < give_up:
            with suppress(Unavailable):
                return attach()
            if pid and not _is_alive(pid) and not _is_locked(path):
                said = Path(path + ".log").read_text(errors="replace").strip().splitlines()[-1:]
                raise Unsupported(f"the daemon did not start: {''.join(said)} (see {path}.log)")
            if not pid and _take(lock.fileno()) and not _is_locked(path):
                pid = _spawn(path, target)
            time.sleep(0.02)
    raise Unavailable(f"the daemon did not answer within {_PATIENCE:g} s of its start; see {path}.log")


def _take(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: str) -> bool:
    """Whether a daemon, perhaps one that is starting or stopping, has the socket."""
    with open(path + ".lock", "a") as lock:
        return not _take(lock.fileno())


def _is_alive(pid: int) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def _spawn(path: str, target: Target) -> int:
    command = ["/bin/sh", "-c", _DETACH, "sh", sys.executable, "-P", "-m", "cotiled", "--socket", path]
    with (
        open(path + ".log", "w") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            env=daemon_environment(os.environ, target),
            start_new_session=True,
        ) as shell,
    ):
        # The kernel cuts this down to the cpuset, which under a batch system is the job's cores.
        os.sched_setaffinity(shell.pid, range(os.sysconf("SC_NPROCESSORS_CONF")))
        return int(shell.communicate(b"\n")[0])
