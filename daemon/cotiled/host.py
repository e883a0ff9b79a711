"""What this process may use of the host, which can be less than the host has."""

import ctypes
import math
import os
import platform
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's control group and of its ancestors, in either cgroup version."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                inner = Path(group.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / part for part in (inner, *inner.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist; none where one says "max"."""
    try:
        files = (folder / name for name in names)
        return [int(word) for file in files if file.exists() for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores in our affinity mask, cut down to the cgroup's quota."""
    cores = len(core_groups(root))
    for folder in _cgroups("cpu", root):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def core_groups(root: Path = Path("/")) -> list[list[int]]:
    """The CPUs in our affinity mask, grouped by physical core, in order of NUMA node."""
    groups: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        siblings = folder / "topology/thread_siblings_list"
        node = next((path.name for path in folder.glob("node*")), "")
        groups.setdefault((node, siblings.read_text() if siblings.exists() else str(cpu)), []).append(cpu)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def memory(root: Path = Path("/")) -> tuple[int, float]:
    """The bytes that we may use, and how full the fullest limit above us is, in percent."""
    host = psutil.virtual_memory()
    total, percent = host.total, host.percent
    for folder in _cgroups("memory", root):
        files = ("memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes")
        match _numbers(folder, *files):
            case [limit, used] if 0 < limit < host.total:
                total, percent = min(total, limit), max(percent, 100 * (used - _reclaimable(folder)) / limit)
    return total, percent


def _reclaimable(folder: Path) -> int:
    """File pages that the kernel drops before it kills anything. Version 1 counts descendants under another key."""
    try:
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
    except (OSError, ValueError):
        return 0


def memory_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for lack of memory, on the host or in a control group."""
    with suppress(OSError):
        return int(dict(line.split() for line in (root / "proc/vmstat").read_text().splitlines()).get("oom_kill", 0))
    return 0


def cpu_identity(root: Path = Path("/")) -> str:
    """Returns a string that differs between processors for which a runtime may choose different code or layouts."""
    telling = ("vendor_id", "model name", "flags", "Features", "CPU implementer", "CPU part")
    first = (root / "proc/cpuinfo").read_text().partition("\n\n")[0]
    facts = "\n".join(line for line in first.splitlines() if line.startswith(telling))
    return f"{platform.machine()}-{zlib.crc32(facts.encode()):08x}"


def bound_heap(spare_bytes: int) -> None:
    """Has glibc keep one heap for each core at most, and so many freed bytes at the end of each for reuse.

    By itself it keeps eight heaps for each core, with up to 64 MiB that `trim_heap` reaches only in the first.
    """
    trim_threshold, mmap_threshold, most_heaps = -1, -3, -8
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(most_heaps, usable_cores())
        set_option(mmap_threshold, spare_bytes // 2)
        set_option(trim_threshold, spare_bytes)


def trim_heap() -> None:
    """Gives this process's freed memory back to the system, where the C library keeps it otherwise."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
