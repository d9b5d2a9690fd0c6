"""Showing a job's progress: as live bars on a terminal, as one line in a notebook, and as dated lines in a log."""

import threading
import time
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from orchestrator.base.reporter import Reporter, Tone
from orchestrator.report.terminal import printable, say

_STYLES: dict[Tone, str] = {
    "plain": "",
    "heading": "bold",
    "good": "green",
    "warning": "yellow",
    "bad": "red",
    "faint": "dim",
}
_LOG_SECONDS = 45
_NOTEBOOK_SECONDS = 0.5
# A notebook can rewrite only its last line, so that must not wrap.
_NOTEBOOK_WIDTH = 130


class TerminalReporter(Reporter):
    """Progress is shown only inside `with`, which is for jobs that take a while."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._is_notebook = getattr(console.file, "is_notebook", False)
        # Jupyter and many CI systems set FORCE_COLOR, which Rich takes for a terminal. Neither can move the cursor.
        self._has_bars = console.is_terminal and console.file.isatty()
        self.is_live = self._has_bars or self._is_notebook
        self._console = console
        self._lock = threading.RLock()
        self._is_running = False
        self._ended = threading.Event()
        self._drawn = 0
        """The length of the notebook's progress line."""
        self._tasks: dict[str, bars.TaskID] = {}
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=16),
            # It wraps, so that a narrow terminal does not cut off the leader.
            bars.TextColumn("{task.fields[detail]}", markup=False, table_column=Column(overflow="fold")),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not self._has_bars,
        )

    def __enter__(self) -> Self:
        self._is_running = True
        if self._has_bars:
            self._bars.start()
        else:
            threading.Thread(target=self._report_often, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with self._lock:
            self._is_running = False
            self._draw("")
        if self._has_bars:
            self._bars.stop()

    def _report_often(self) -> None:
        while not self._ended.wait(_NOTEBOOK_SECONDS if self._is_notebook else _LOG_SECONDS):
            with self._lock:
                if not self._is_running:
                    return
                parts = ((task.description, task.fields["detail"]) for task in self._bars.tasks)
                line = " | ".join(": ".join(filter(None, part)) for part in parts) or "Working"
                if self._is_notebook:
                    self._draw(line[:_NOTEBOOK_WIDTH])
                else:
                    self.say(line)

    def _draw(self, line: str) -> None:
        """Replace the notebook's progress line."""
        if line or self._drawn:
            self._console.file.write(f"\r{line:<{self._drawn}}" + ("" if line else "\r"))
            self._drawn = len(line)

    def say(self, text: str, tone: Tone = "plain") -> None:
        with self._lock:
            self._draw("")
            if self._is_running and not self.is_live:
                text = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"
            say(self._console, text, _STYLES[tone])

    def show_bar(self, key: str, text: str, detail: str = "", done: float = 0, total: float | None = None) -> None:
        detail = printable(detail)
        with self._lock:
            if key not in self._tasks:
                self._tasks[key] = self._bars.add_task(printable(text), total=total, detail=detail)
            self._bars.update(self._tasks[key], description=printable(text), completed=done, total=total, detail=detail)

    def hide_bar(self, key: str) -> None:
        with self._lock:
            if key in self._tasks:
                self._bars.remove_task(self._tasks.pop(key))
