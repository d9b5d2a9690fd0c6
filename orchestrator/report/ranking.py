"""A sweep's ranking and failures, for a terminal or a spreadsheet."""

import csv
from collections.abc import Sequence
from typing import Any, TextIO

from rich.console import Console

from orchestrator.report.comparison import loss_metric
from orchestrator.report.failures import group_failures
from orchestrator.report.summary import by_mean, shortfalls, summary
from orchestrator.report.text import figure, say, show_table, spreadsheet_text
from orchestrator.spec.schema import Objective
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import as_text, short
from orchestrator.store.records import Trial, pareto_front, ranked

HEADERS = {"peak_memory_gib": "peak GiB", "tokens_per_second": "tokens/s"}
_PREFERENCE = ("preference_accuracy", "reward_margin")


def in_rank_order(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """Complete trials, best first, then the rest."""
    order = ("running", "interrupted", "paused", "pruned", "failed")
    rest = sorted((trial for trial in trials if trial.state != "complete"), key=lambda t: order.index(t.state))
    return ranked(trials, objectives) + rest


def shown_metrics(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[str]:
    """The objectives, the loss and the costs, less those that no trial has."""
    loss = loss_metric(objectives)
    names = distinct([*(objective.name for objective in objectives), *_PREFERENCE, loss, "retain_loss", *HEADERS])
    return [name for name in names if any(name in trial.metrics for trial in trials)]


def show_ranking(console: Console, trials: Sequence[Trial], objectives: Sequence[Objective]) -> None:
    if not trials:
        return say(console, "No trial has started yet.")
    keys = distinct(key for trial in trials for key in trial.params)
    leaves = [key.rpartition(".")[2] for key in keys]
    headers = [
        leaf if leaves.count(leaf) == 1 and leaf != "name" else key for key, leaf in zip(keys, leaves, strict=True)
    ]
    metrics = shown_metrics(trials, objectives)
    front = {trial.number for trial in pareto_front(trials, objectives)} if len(objectives) > 1 else set()
    rows = [
        [
            f"{trial.number}{'*' * trial.start_with}{'+' * (trial.number in front)}{'!' * bool(trial.warning)}",
            trial.failure.mode if trial.failure else trial.state,
            *(figure(name, trial.metrics.get(name)) for name in metrics),
            *(short(trial.params[key]) if key in trial.params else "" for key in keys),
        ]
        for trial in in_rank_order(trials, objectives)
    ]
    show_table(console, ["trial", "state", *(HEADERS.get(name, name) for name in metrics), *headers], rows)
    marks = {
        "* from search.start_with": any(trial.start_with for trial in trials),
        "+ on the Pareto front": bool(front),
    }
    if any(marks.values()):
        say(console, "   ".join(mark for mark, used in marks.items() if used), "dim")
    for trial in in_rank_order(trials, objectives):
        if trial.warning:
            say(console, f"! Trial {trial.number}: {trial.warning}", "yellow")
    if any(objectives[0].name in trial.metrics for trial in ranked(trials, objectives)):
        say(console)
    show_winner(console, trials, objectives)


def show_winner(console: Console, trials: Sequence[Trial], objectives: Sequence[Objective]) -> None:
    if (best := ranked(trials, objectives)) and (line := summary(best[0], objectives)):
        say(console, line, "bold")
        if means := by_mean(trials, objectives):
            say(console, means)
        for shortfall in shortfalls(best[0], objectives):
            say(console, shortfall, "bold yellow")


def show_failures(console: Console, trials: Sequence[Trial]) -> None:
    for group in group_failures(trials):
        numbers = ", ".join(str(trial.number) for trial in group.trials)
        say(console, f"\n{group.mode}: trial{'s' * (len(group.trials) > 1)} {numbers}", "bold red")
        if group.pattern:
            say(console, f"  Pattern: {group.pattern}")
        say(console, f"  Trial {group.trials[0].number}: {group.example.evidence}")
        say(console, f"  Remedy: {group.example.remedy}")


def _cell(value: Any) -> Any:
    if value is None or (isinstance(value, int | float) and not isinstance(value, bool)):
        return value
    return spreadsheet_text(as_text(value))


def write_csv(file: TextIO, trials: Sequence[Trial]) -> None:
    rows = []
    for trial in trials:
        public = trial.public()
        failure = {f"failure.{key}": value for key, value in (public.pop("failure") or {}).items()}
        params, metrics = public.pop("params"), public.pop("metrics")
        rows.append(public | params | metrics | failure)
    columns = distinct(["number", "state", *(key for row in rows for key in row)])
    writer = csv.writer(file)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
