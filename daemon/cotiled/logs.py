"""Logging, the same in every process of the daemon: for people on a terminal, and JSON otherwise."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TextIO

from cotile_proto.terminal import is_journal, with_priority
from cotile_proto.text import printable
from cotiled.config.settings import Settings

# structlog imports rich if it can, for tracebacks that we do not use. That is a quarter of a worker's start.
_hidden = sys.modules.setdefault("rich", None) is None  # type: ignore[arg-type]
import structlog  # noqa: E402

if _hidden:
    del sys.modules["rich"]

log = structlog.get_logger()
stream: TextIO = sys.stderr

#: Beyond this many unwritten lines, new ones are dropped.
_MOST_LINES = 4096
#: How long the callers in one process wait for their lines, all together.
_WAIT_PER_SECOND = 0.02


def _as_text(_logger: Any, _method: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """Escapes an event's strings for a terminal, which would obey control codes in a client's names and labels."""
    return {
        key: printable(value, "\n" if key == "exception" else "") if isinstance(value, str) else value
        for key, value in event.items()
    }


def configure(settings: Settings, process: str) -> None:
    terminal = stream.isatty()
    console = settings.log_format == "console" or (settings.log_format == "auto" and terminal)
    render: list[Any] = [structlog.processors.JSONRenderer()]
    if console:
        plain = structlog.dev.plain_traceback  # The rich one shows local variables, and so tensors.
        render = [_as_text, structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=plain)]
    if is_journal(stream):
        render.append(lambda _logger, level, text: with_priority(text, level))
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            lambda _logger, _method, event: {"process": process, **event},
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, settings.log_level.upper())),
        logger_factory=lambda *_: _writer,
    )


class _Writer:
    """Writes lines on a thread of its own, so that a full pipe or a slow disk holds up no work.

    A caller waits a moment for its line, so that the line is there even if the process ends next.
    """

    def __init__(self) -> None:
        self._lines: SimpleQueue[tuple[bytes, threading.Event]] = SimpleQueue()
        self._started = threading.Lock()
        self._latest = threading.Event()
        self._latest.set()
        self._dropped = 0
        #: When the present second of waiting began, and how much of it callers have waited.
        self._since = self._waited = 0.0

    def __getattr__(self, _level: str) -> Callable[[str], None]:
        return self._put

    def _put(self, line: str) -> None:
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._write_all, name="log", daemon=True).start()
            atexit.register(self.flush)
        if self._lines.qsize() >= _MOST_LINES:
            self._dropped += 1
            return
        idle, written, now = self._latest.is_set(), threading.Event(), time.monotonic()
        self._latest = written
        self._lines.put((f"{line}\n".encode(errors="backslashreplace"), written))
        if now - self._since > 1:
            self._since, self._waited = now, 0.0
        if idle and self._waited < _WAIT_PER_SECOND:
            written.wait(_WAIT_PER_SECOND - self._waited)
            self._waited += time.monotonic() - now

    def flush(self) -> None:
        self._latest.wait(1)

    def _write_all(self) -> None:
        while True:
            data, written = self._lines.get()
            with suppress(OSError, ValueError):  # A full disk or a closed pipe must fail no work.
                while data:
                    try:
                        data = data[os.write(stream.fileno(), data) :]
                    except BlockingIOError:
                        time.sleep(0.01)
            written.set()
            if self._dropped and self._lines.empty():
                dropped, self._dropped = self._dropped, 0
                log.error("log lines were dropped, because the log was not read", lines=dropped)


_writer = _Writer()
