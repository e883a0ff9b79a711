"""Shows a slow upload or compile on a terminal. Quick ones, and all that runs elsewhere, show nothing."""

import sys
import threading
from typing import Any, Self

from cotile_proto.text import printable

_AFTER = 1.0


class Display:
    def __init__(self, label: str) -> None:
        self._label = printable(label)
        self._state: dict[str, Any] = {"description": self._label, "total": None, "completed": 0}
        self._over = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        if not getattr(sys.stderr, "closed", False) and getattr(sys.stderr, "isatty", bool)():
            self._thread = threading.Thread(target=self._show, daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._thread:
            self._thread.join()

    def stage(self, stage: str, done: int = 0, total: int | None = None) -> None:
        self._state = {"description": f"{self._label}: {printable(stage)}", "total": total, "completed": done}

    def _show(self) -> None:
        if self._over.wait(_AFTER):
            return
        from rich import console, progress, table

        text = progress.TextColumn("{task.description}", markup=False, table_column=table.Column(overflow="fold"))
        columns = (text, progress.BarColumn(8), progress.TaskProgressColumn(), progress.TimeElapsedColumn())
        quiet: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True, **quiet) as bar:
            task = bar.add_task("")
            while not self._over.is_set():
                state = self._state
                bar.tasks[0].total = state["total"]
                bar.update(task, description=state["description"], completed=state["completed"], refresh=True)
                self._over.wait(0.1)
