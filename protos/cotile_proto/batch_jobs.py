"""Batch jobs under Slurm, PBS, LSF and Flux: which one a process is in, and what runs of it on this host.

A job has a *script*, which runs on its first host for as long as the job lasts. The script launches *steps*
(`srun`, `mpiexec`, `blaunch`, `flux run`), whose processes are *tasks*.
"""

import os
import re
import socket
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress

from cotile_proto import processes
from cotile_proto.processes import Process

Environment = Mapping[str, str]

#: The variables that tell which job a process is in.
JOB_VARIABLES = (
    *("FLUX_ENCLOSING_ID", "FLUX_URI", "FLUX_JOB_ID"),
    *("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX"),
)
#: Where launchers put a process's rank among those on its host. A launcher's own comes before Slurm's,
#: which under `mpirun` numbers the launcher's helpers.
LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
    "LOCAL_RANK",
    "JSM_NAMESPACE_LOCAL_RANK",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)
#: Likewise for its rank among all the hosts.
_RANKS = (
    *("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "RANK"),
    *("JSM_NAMESPACE_RANK", "PMI_RANK", "FLUX_TASK_RANK", "SLURM_PROCID"),
)


def job_of(environment: Environment) -> str:
    """The id of a process's job, fit for a file name, or "". Flux comes first, since it runs within the others."""
    job = (
        _flux_job(environment)
        or environment.get("SLURM_JOB_ID")
        or environment.get("PBS_JOBID", "").partition(".")[0]
        or _lsf_job(environment)
    )
    return re.sub("[^0-9A-Za-z]", "_", job.replace("ƒ", "f"))[:32]


def _flux_job(environment: Environment) -> str:
    """Flux runs a batch job as an instance of its own, in which each step is a job with its own FLUX_JOB_ID.

    An instance that Flux did not launch has no id, and goes by the name of its folder.
    """
    folder = re.search(r"/(flux-\w{6})/local-\d+$", environment.get("FLUX_URI", ""))
    return environment.get("FLUX_ENCLOSING_ID") or (folder[1] if folder else environment.get("FLUX_JOB_ID", ""))


def _lsf_job(environment: Environment) -> str:
    """The elements of an array share their LSB_JOBID."""
    job, index = environment.get("LSB_JOBID", ""), environment.get("LSB_JOBINDEX") or "0"
    return f"{job}_{index}" if job and index != "0" else job


def is_task(environment: Environment) -> bool:
    """Whether a launcher started this process. Slurm and PBS number a script too, but that is in no step."""
    marks = (*(name for name in LOCAL_RANKS if name != "SLURM_LOCALID"), "SLURM_STEP_ID", "LSF_PM_TASKID")
    return any(name in environment for name in marks) or environment.get("PBS_TASKNUM", "1") != "1"


def rank_of(environment: Environment) -> int | None:
    ranks = (environment.get(name, "") for name in _RANKS if is_task(environment))
    return next((int(rank) for rank in ranks if re.fullmatch("[0-9]{1,9}", rank)), None)


def _members(environment: Environment) -> Iterator[tuple[Process, Environment]]:
    """The processes on this host that are in the same job, the oldest first."""
    job = job_of(environment)
    for process in processes.own() if job else ():
        if job_of(theirs := process.environment()) == job:
            yield process, theirs


def tasks_of(environment: Environment) -> Iterator[Process]:
    """The job's tasks on this host, and what they have started."""
    return (process for process, theirs in _members(environment) if is_task(theirs))


def script_of(environment: Environment) -> Process | None:
    """The job's script, if it is on this host. Under Flux it is the job's broker, of which each host has one."""
    if broker := _flux_broker(environment.get("FLUX_URI", "")):
        return broker
    for oldest, theirs in _members(environment):
        return None if is_task(theirs) else oldest
    return None


def _flux_broker(uri: str) -> Process | None:
    """The process that listens at `uri`, unless it is another user's, as the cluster's own broker is."""
    if uri.startswith("local://"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(1)
            sock.connect(uri.removeprefix("local://"))
            pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid == os.geteuid():
                return processes.find(pid)
    return None
