"""The kernels that a worker is running, in memory that the front can still read after a crash.

The memory is a row of slots. One that is in use has a client's number and its kernels' names, with spaces between
and a zero byte after them.
"""

import mmap
import os
from collections.abc import Sequence

_SLOTS, _SLOT_BYTES = 64, 1024
SIZE = _SLOTS * _SLOT_BYTES


class RunningKernels:
    """The worker's side. Any thread may use it."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, SIZE)
        self._free = list(range(0, SIZE, _SLOT_BYTES))

    def share(self, fd: int) -> None:
        """Moves it, before any kernel runs, to a file of SIZE bytes that the front has made."""
        self._memory = mmap.mmap(fd, SIZE)

    def enter(self, client: int, kernels: Sequence[str]) -> int | None:
        """Notes kernels that are about to run, and returns what to give to `leave`."""
        if not kernels:
            return None
        start = self._free.pop()  # The tile runs far fewer dispatches at once.
        entry = f"{client} {' '.join(dict.fromkeys(kernels))}".encode()[: _SLOT_BYTES - 1] + b"\0"
        self._memory[start : start + len(entry)] = entry
        return start

    def leave(self, start: int | None) -> None:
        if start is not None:
            self._memory[start] = 0
            self._free.append(start)


def read(fd: int) -> dict[int, list[str]]:
    """Each client's kernels. A kernel that crashes may have written anything here."""
    running: dict[int, dict[str, None]] = {}
    for start in range(0, SIZE, _SLOT_BYTES):
        client, *kernels = os.pread(fd, _SLOT_BYTES, start).partition(b"\0")[0].decode(errors="replace").split(" ")
        if client.isdecimal() and kernels:
            running.setdefault(int(client), {}).update(dict.fromkeys(kernels))
    return {client: list(kernels) for client, kernels in running.items()}
