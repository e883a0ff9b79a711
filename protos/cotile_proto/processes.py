"""This user's processes on this host, as /proc shows them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    #: In clock ticks since the boot. It tells this process from a later one with its pid.
    started: int
    pid: int

    def is_alive(self) -> bool:
        return find(self.pid) == self

    def environment(self) -> dict[str, str]:
        """The variables that it started with. There are none if it has ended, or is another user's."""
        return dict(entry.partition("=")[::2] for entry in self._words("environ"))

    def command(self) -> list[str]:
        return self._words("cmdline")

    def _words(self, name: str) -> list[str]:
        with suppress(OSError):
            return os.fsdecode(Path(f"/proc/{self.pid}/{name}").read_bytes()).split("\0")[:-1]
        return []

    def parent(self) -> "Process | None":
        return find(int(fields[1])) if (fields := _stat(self.pid)) else None

    def cores(self) -> set[int]:
        with suppress(OSError):
            return os.sched_getaffinity(self.pid)
        return set()


def _stat(pid: int) -> list[bytes]:
    """The fields of a process's `stat` that follow its name, or none if it has ended."""
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        if fields and fields[0] != b"Z":
            return fields
    return []


def find(pid: int) -> Process | None:
    return Process(int(fields[19]), pid) if (fields := _stat(pid)) else None


def own() -> list[Process]:
    """This user's processes, the oldest first."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if os.stat(f"/proc/{name}").st_uid == os.geteuid() and (process := find(int(name))):
                found.append(process)
    return sorted(found)
