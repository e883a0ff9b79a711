"""Maps memfds as arrays. Unlike `mmap.mmap`, a mapping here keeps no descriptor open."""

import ctypes
import mmap
import operator
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cotile_proto.errors import LimitExceeded
from cotile_proto.text import format_size

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

#: Makes the call that unmaps. The last to unmap a memfd frees its pages, so a worker has another thread do that.
unmap_by: Callable[[Callable[[], object]], object] = operator.call


def address_of(array: NDArray[Any]) -> int:
    """Where an array begins. Through the buffer protocol that takes a third of the time that `array.ctypes` does."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # It is read-only, strided or empty, or of a type that NumPy lacks.
        return array.ctypes.data


class Mapping:
    """A mapped memfd, unmapped when the last array on it has gone. Writes to a private one stay in this process."""

    def __init__(self, fd: int, size: int, *, shared: bool) -> None:
        self.size = size
        self.address = self._map(None, fd, mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.address, False)}
        weakref.finalize(self, unmap_by, partial(_libc.munmap, self.address, size)).atexit = False

    def _map(self, address: int | None, fd: int, flags: int) -> int:
        mapped: int = _libc.mmap(address, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if mapped == -1:
            reason = os.strerror(ctypes.get_errno())
            raise LimitExceeded(f"cannot map {format_size(self.size)} of shared memory: {reason}")
        return mapped

    def array(self) -> NDArray[np.uint8]:
        """A new array over all of it. Views of that array have it as their `base`."""
        return np.asarray(self)

    def make_private(self, fd: int) -> None:
        """Remaps it privately, with the same address and contents. Nobody may write to the memfd afterwards."""
        self._map(self.address, fd, mmap.MAP_PRIVATE | _MAP_FIXED)
