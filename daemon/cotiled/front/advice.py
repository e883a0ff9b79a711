"""Works out how the daemon was started, and so how an operator restarts it, reloads it and reads its log."""

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from cotile_proto import batch_jobs, paths, terminal
from cotile_proto.v1.status_pb2 import Advice


@cache
def advice() -> Advice:
    """The advice for this process."""
    groups = log_file = ""
    with suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text()
    with suppress(OSError):
        log_file = path if os.path.isfile(path := os.readlink("/proc/self/fd/2")) else ""
    return advice_for(os.environ, os.getpid(), groups, log_file, journal=terminal.is_journal(sys.stderr))


def advice_for(environment: Mapping[str, str], pid: int, groups: str, log_file: str, *, journal: bool) -> Advice:
    """`groups` is the text of /proc/PID/cgroup. `log_file` is the file that standard error goes to, if it is one."""
    result = Advice(reload="run `cotile reload`", log=log_file or "its standard error")
    # Every process of a desktop inherits systemd's other variables.
    if environment.get("SYSTEMD_EXEC_PID") == str(pid) or environment.get("NOTIFY_SOCKET"):
        user, unit = environment.get("MANAGERPID", "1") != "1", _unit(groups)
        result.started_by = "systemd"
        for verb in ("start", "restart", "reload"):
            setattr(result, verb, f"run `{paths.systemctl(verb, unit, user=user)}`")
        if journal:
            result.log = f"`journalctl {'--user ' * user}-u {unit}`"
    elif batch_jobs.job_of(environment):
        result.started_by, result.start = "job", "run `cotile start` in the job's script"
        result.restart = "run `cotile stop`, and then `cotile start` in the job's script"
    elif environment.get(paths.AUTOSTARTED):
        result.started_by, result.start = "client", "run any client"
        result.restart = "run `cotile stop`, and the next client starts another"
    else:
        result.started_by, result.start = "hand", "run the command that started it"
        result.restart = "run `cotile stop`, and then the command that started it"
    return result


def _unit(groups: str) -> str:
    """The service's name, which a namespace may hide."""
    found = re.search(r"^\d+:(?:name=systemd)?:.*/([^/]+)\.service$", groups, re.MULTILINE)
    return found[1] if found else "cotiled"
