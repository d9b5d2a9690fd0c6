"""Putting values and users' text on a terminal. Text stays text: no markup, and no control codes."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.spec.space import distinct
from orchestrator.spec.writing import as_text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 400


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.file.isatty() and not console.is_jupyter:
        console.width = _PIPE_WIDTH
    return console


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text


def say(console: Console, text: str = "", style: str = "") -> None:
    console.print(Text(printable(text), style=style), soft_wrap=True)


def show_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(table)


def _cell(value: Any) -> Any:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    return spreadsheet_text(as_text(value))


def write_csv(file: TextIO, trials: Sequence[dict[str, Any]]) -> None:
    """Write what `finesweep.trials` returns, so that it is safe to open in a spreadsheet."""
    rows = []
    for trial in trials:
        flat = {key: value for key, value in trial.items() if key not in ("params", "metrics", "failure")}
        failure = {f"failure.{key}": value for key, value in (trial["failure"] or {}).items()}
        rows.append(flat | trial["params"] | trial["metrics"] | failure)
    columns = distinct(["number", "state", *(key for row in rows for key in row)])
    writer = csv.writer(file)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
