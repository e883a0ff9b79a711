"""Treats denormal numbers as zero on one thread, for the sessions that ask for it.

onnxruntime does so for a session's own threads. The calling thread it sets once in a process, and for good.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

OPTION = "session.set_denormal_as_zero"
#: The word of libm's floating-point environment that is the control register, and the register's flags.
_WORD, _FLAGS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}.get(platform.machine(), (0, 0))
_libm = ctypes.CDLL("libm.so.6")
_Environment = ctypes.c_uint32 * 16


@contextmanager
def flushed() -> Iterator[None]:
    _libm.fegetenv(before := _Environment())
    during = _Environment(*before)
    during[_WORD] |= _FLAGS
    _libm.fesetenv(during)
    try:
        yield
    finally:
        _libm.fesetenv(before)
