"""Writing to a terminal, a pipe or systemd's journal, for both commands."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

#: The width of what is no terminal, where lines stay whole.
UNLIMITED = 1 << 30

#: A word with the spaces before it. What stands in backquotes or double quotes is one word, so that it can be copied.
_WORD = re.compile(r""" *(?:`[^`]*`|"[^"]*"|\S)+""")
#: As syslog numbers them.
_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6, "debug": 7}


def width(stream: TextIO | None) -> int:
    with suppress(AttributeError, OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or 80  # type: ignore[union-attr]
    return UNLIMITED


def wrap(text: str, columns: int, indent: str = "") -> list[str]:
    """Breaks text into lines at its spaces, never inside a name. `indent` begins each line that a break has made."""
    lines = []
    for paragraph in text.split("\n"):
        line = ""
        for word in _words(paragraph, columns - len(indent)):
            if line and len(line) + len(word) > columns:
                lines.append(line)
                word = word.lstrip()
                line = indent if len(indent) + len(word) <= columns else ""
            line += word
        lines.append(line)
    return lines


def _words(text: str, longest: int) -> Iterator[str]:
    for word in _WORD.findall(text.expandtabs()):
        yield from [word] if len(word.lstrip()) <= longest else re.findall(r" *\S+", word)


def is_journal(stream: TextIO | None) -> bool:
    """Whether systemd has connected the stream to its journal. The variable alone is inherited past a redirection."""
    with suppress(AttributeError, OSError, ValueError):
        status = os.fstat(stream.fileno())  # type: ignore[union-attr]
        return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
    return False


def with_priority(text: str, level: str) -> str:
    """Marks each line with the prefix from which the journal takes its priority."""
    return "\n".join(f"<{_PRIORITIES[level]}>{line}" for line in text.split("\n"))


def complain(text: str, level: str = "error") -> None:
    """Writes a message to standard error. The caller has made it printable."""
    lines = with_priority(text, level) if is_journal(sys.stderr) else "\n".join(wrap(text, width(sys.stderr), "  "))
    if sys.stderr:
        print(lines, file=sys.stderr)


@contextmanager
def quiet_if_pipe_closes() -> Iterator[None]:
    """Ends the program without a word if its reader has left, with the status that SIGPIPE would give."""
    try:
        try:
            yield
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except BrokenPipeError:
        for fd in (1, 2):  # Python flushes both again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
        sys.exit(128 + signal.SIGPIPE)
