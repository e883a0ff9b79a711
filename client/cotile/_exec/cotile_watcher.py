"""Watches the command of `cotile exec` from outside, and warns if cotile could not reach what it ran.

The command has replaced `cotile` itself, so this is a process of its own. Each warning has a file in a folder of
marks, and is given by whoever removes that file. The hook loads this too, so it keeps to the syntax of Python 3.6.
"""

import os
import sys

_SHORTEST, _LONGEST = 0.02, 5.0


def _take(folder: str, mark: str) -> bool:
    try:
        os.unlink(os.path.join(folder, mark))
    except OSError:
        return False
    return True


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:  # The process has ended.
        return b""


def check_library(folder: str, pid: int) -> None:
    """Warns if the process has loaded onnxruntime's C library. Its Python package has a copy built in."""
    names = (line.rpartition(b"/")[2] for line in _read(f"/proc/{pid}/maps").splitlines())
    if any(name.startswith((b"libonnxruntime.", b"libonnxruntime-")) for name in names) and _take(folder, "library"):
        os.write(2, b"cotile: warning: the command loaded onnxruntime's C library; what it runs there is not served\n")


def _family(pid: int) -> "list[int]":
    import glob

    children = b" ".join(map(_read, glob.glob(f"/proc/{pid}/task/*/children"))).split()
    return [pid, *(member for child in children for member in _family(int(child)))]


def _watch(folder: str, pid: int, ended: int) -> None:
    import select

    pause = _SHORTEST
    while not select.select([ended], [], [], pause)[0]:
        for member in _family(pid):
            check_library(folder, member)
        pause = min(pause * 1.2, _LONGEST)
    if _take(folder, "unserved"):
        os.write(2, b"cotile: warning: the command ended, and the daemon had served it nothing\n")


if __name__ == "__main__" and not os.fork():  # The command must not find a child that it did not start.
    try:
        _watch(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    finally:
        _take(sys.argv[1], "unserved"), _take(sys.argv[1], "library")
        os.rmdir(sys.argv[1])
