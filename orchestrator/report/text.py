"""Putting values and users' text on a terminal. Text stays text: no markup, and no control codes."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.spec.schema import Objective
from orchestrator.spec.writing import short
from orchestrator.store.records import Trial

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 400


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal and not console.is_jupyter:
        console.width = _PIPE_WIDTH
    return console


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def spreadsheet_text(text: str) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def say(console: Console, text: str = "", style: str = "") -> None:
    console.print(Text(printable(text), style=style), soft_wrap=True)


def show_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(table)


def print_json(value: Any) -> None:
    """Strict JSON: a number that is not finite is null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def describe_params(params: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={short(value)}" for key, value in params.items())


def figure(name: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return ""
    return (
        f"{value:,.0f}" if name in ("tokens_per_second", "steps") else f"{value:.{2 if name.endswith('_gib') else 4}f}"
    )


def outcome(trial: Trial, objectives: Sequence[Objective]) -> str:
    if failure := trial.failure:
        return f"failed: {failure.mode} in {failure.phase} at step {failure.step}: {failure.evidence}"
    if not trial.finished and trial.state != "paused":
        return trial.state
    names = dict.fromkeys([*(objective.name for objective in objectives), "peak_memory_gib", "tokens_per_second"])
    scores = ", ".join(f"{name} {figure(name, trial.metrics[name])}" for name in names if name in trial.metrics)
    when = (
        "" if trial.state == "complete" else f" at step {trial.metrics.get('steps', max(trial.rungs, default=0)):.0f}"
    )
    return f"{trial.state}{when}: {scores}"
