"""Warns the user, on whichever thread."""

import sys
import warnings
from contextlib import suppress

from cotile_proto.text import printable

_printed: set[str] | None = None


def print_from_now_on() -> None:
    """For `cotile exec`. A program that does not know of cotile must neither hide its warnings nor die of them."""
    global _printed
    _printed = set()


def warn(text: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warns at the nearest caller outside cotile. On a thread of cotile's own, it names no line."""
    if _printed is None:
        level, frame = 2, sys._getframe().f_back
        while frame and frame.f_globals.get("__name__", "").startswith("cotile."):
            level, frame = level + 1, frame.f_back
        warnings.warn(f"cotile: {text}", category, stacklevel=level)
    elif text not in _printed and sys.stderr:
        _printed.add(text)
        with suppress(OSError, ValueError):  # The program may have closed it.
            print(f"cotile: warning: {printable(text)}", file=sys.stderr)


def warn_without_raising(text: str) -> None:
    """As `warn`, but a warning that a filter has made an error is only shown."""
    try:
        warn(text)
    except RuntimeWarning as warning:
        warnings.showwarning(warning, RuntimeWarning, __file__, 0)
