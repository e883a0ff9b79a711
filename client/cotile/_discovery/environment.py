"""What a daemon takes from the process that starts it: the job's cores and devices, and nothing of one rank's."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cotile._discovery import exec_settings
from cotile_proto import processes
from cotile_proto.batch_jobs import JOB_VARIABLES, LOCAL_RANKS, is_task, job_of, script_of, tasks_of
from cotile_proto.processes import Process

#: How the variables begin that launchers and hooks set for one process.
_PERSONAL = (
    *("OMPI_", "OPAL_", "PMI_", "PMIX_", "MPI_", "MPICH_", "MPIR_", "I_MPI_", "HYDRA_", "MV2_", "PALS_", "FLUX_"),
    *("SLURM_", "JSM_", "LSF_PM_", "PBS_TASKNUM", "RANK", "WORLD_SIZE"),
    *("OMP_", "GOMP_", "KMP_", "MKL_NUM_THREADS", "COTILE_EXEC_", "COTILE_TILE", "COTILED_"),
    *("LD_PRELOAD", "LD_AUDIT", "PYTHONINSPECT", "PYTHONWARNINGS", "NOTIFY_SOCKET", "WATCHDOG_", "LISTEN_"),
    *LOCAL_RANKS,
)
_DEVICE_MASKS = (
    *("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "CUDA_VISIBLE_DEVICES"),
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
_PATHS = ("COTILE_CONFIG", "COTILE_CACHE_DIR", "COTILE_STATE_DIR")


def _launchers() -> Iterator[Process]:
    """This process's ancestors within its job that are no task, such as mpirun, and then the job's script.

    The script is no ancestor where the batch system's own daemon starts the tasks, as under srun.
    """
    job, process = job_of(os.environ), processes.find(os.getppid())
    while process and process.pid > 1 and (theirs := process.environment()) and job_of(theirs) == job:
        if not is_task(theirs):
            yield process
        process = process.parent()
    if script := script_of(os.environ):
        yield script


def _device_masks() -> dict[str, str]:
    """The masks for a daemon that a task starts: its launcher's, or else those of all Slurm's tasks together."""
    if launcher := next(_launchers(), None):
        return {name: mask for name, mask in launcher.environment().items() if name in _DEVICE_MASKS}
    tasks = [theirs for task in tasks_of(os.environ) if "SLURM_STEP_GPUS" in (theirs := task.environment())]
    masks = {}
    for name in _DEVICE_MASKS:
        devices = {device for task in tasks for device in task.get(name, "").split(",")}
        if devices and all(map(str.isdecimal, devices)):
            masks[name] = ",".join(sorted(devices, key=int))
    return masks


def environment() -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if name in JOB_VARIABLES or not name.startswith(_PERSONAL)}
    if is_task(os.environ):
        kept = {name: value for name, value in kept.items() if name not in _DEVICE_MASKS} | _device_masks()
    # The daemon works in "/".
    kept |= {name: os.path.abspath(kept[name]) for name in _PATHS if kept.get(name)}
    hook = os.path.join("cotile", os.path.basename(exec_settings.HOOK))  # It may be another environment's.
    folders = [
        folder for folder in kept.pop("PYTHONPATH", "").split(os.pathsep) if folder and not folder.endswith(hook)
    ]
    try:
        folders = list(map(os.path.abspath, folders))
    except FileNotFoundError:  # The working directory is gone, and with it what lay there.
        folders = list(filter(os.path.isabs, folders))
    if folders:
        kept["PYTHONPATH"] = os.pathsep.join(folders)
    return kept


def cores() -> set[int]:
    """Returns the CPUs for the daemon. The kernel cuts them down to the cpuset, which confines most batch jobs."""
    if job_of(os.environ) and (bound := _step_cores().union(*(each.cores() for each in _launchers()))):
        return bound | os.sched_getaffinity(0)
    return set(range(os.sysconf("SC_NPROCESSORS_CONF")))


def _step_cores() -> set[int]:
    """The CPUs of all the tasks of a Slurm step on this host. Slurm lists the masks of those yet to start, too."""
    if "SLURM_STEP_ID" not in os.environ:
        return set()
    bound = os.sched_getaffinity(0).union(*(task.cores() for task in tasks_of(os.environ)))
    if os.environ.get("SLURM_CPU_BIND_TYPE", "").startswith("mask_cpu"):
        with suppress(ValueError):
            masks = [int(mask, 16) for mask in os.environ.get("SLURM_CPU_BIND_LIST", "").split(",")]
            bound |= {cpu for mask in masks for cpu in range(mask.bit_length()) if mask >> cpu & 1}
    return bound


def why_it_ends_with_the_step(cgroups: Path = Path("/proc/self/cgroup")) -> str:
    """Why a daemon that this process starts would end with its step and not with its job, or ""."""
    if not (job_of(os.environ) and is_task(os.environ)):
        return ""
    with suppress(OSError):
        if re.search(r"/job_\d+/step_\d+", cgroups.read_text()):
            return "Slurm ends every process in a step's control group"
    if script_of(os.environ) or job_of(os.environ) == job_of({"FLUX_JOB_ID": os.environ.get("FLUX_JOB_ID", "")}):
        return ""  # The second is a step that was submitted as a job of its own.
    return "the job's script is not on this host"
