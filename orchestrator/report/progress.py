"""Telling the user what is happening: live on a terminal, in plain lines anywhere else."""

import threading
import time
from collections.abc import Sequence
from typing import Self

from rich import progress as bars
from rich.console import Console

from engine.units import format_seconds
from orchestrator.report.text import describe_params, outcome, printable, say
from orchestrator.spec.schema import Objective
from orchestrator.store.records import SweepInfo, Trial

_PLAIN_COUNT_SECONDS = 10


class Progress:
    def __init__(self, console: Console) -> None:
        self._console, self._lock = console, threading.RLock()
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=24),
            bars.TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._tasks: dict[str | int, bars.TaskID] = {}
        self._said: set[str] = set()
        self._objectives: Sequence[Objective] = ()
        self._shares: dict[int, float] = {}
        self._planned = self._ended = 0
        self._work = self._done_before = self._replayed = 0.0
        self._began = self._counted_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def _show(self, key: str | int, text: str, detail: str = "", done: float = 0, total: float | None = None) -> None:
        with self._lock:
            if key not in self._tasks:
                self._tasks[key] = self._bars.add_task(printable(text), total=total, detail=detail)
            self._bars.update(self._tasks[key], description=printable(text), completed=done, total=total, detail=detail)

    def _hide(self, key: str | int) -> None:
        with self._lock:
            if key in self._tasks:
                self._bars.remove_task(self._tasks.pop(key))

    def note(self, text: str, style: str = "") -> None:
        say(self._console, text, style)

    def note_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.note(f"Note: {text}", "yellow")

    def status(self, text: str | None) -> None:
        self._hide("status")
        if text:
            self._show("status", text)

    def count(self, activity: str, done: int, total: int | None = None) -> None:
        detail = f"{done:,} of {total:,} records" if total else f"{done:,} records"
        self._show("status", activity, detail, done, total)
        if not self._console.is_terminal and time.monotonic() - self._counted_at > _PLAIN_COUNT_SECONDS:
            self._counted_at = time.monotonic()
            self.note(f"{activity}: {detail}")

    def sweep_began(self, info: SweepInfo, trials: Sequence[Trial], planned: int, work: float) -> None:
        """`work` is how many whole trainings the planned trials should take, which is fewer if they pause."""
        ended = sum(trial.finished for trial in trials)
        self.note(f"{'Resuming' if trials else 'Starting'} {info.name}: {ended} of {planned} trials done", "bold")
        self.expect(info.objectives, planned, ended, work)
        self._shares = {trial.number: self._share(trial) for trial in trials}
        self._done_before = sum(self._shares.values())

    def expect(self, objectives: Sequence[Objective], planned: int, ended: int = 0, work: float = 0) -> None:
        self._objectives, self._planned, self._ended, self._work = objectives, planned, ended, work or planned
        self._shares, self._done_before, self._replayed = {}, 0, 0
        self._began = time.monotonic()
        self._show_sweep()

    def _share(self, trial: Trial) -> float:
        """Of the work that was expected."""
        return 1 if trial.finished and self._work >= self._planned else trial.share_done

    def _done(self) -> float:
        return self._replayed + sum(list(self._shares.values()))

    def _time_left(self) -> str:
        done = self._done()
        if done - self._done_before < 0.2 or done >= self._work or self._ended >= self._planned:
            return ""
        pace = (time.monotonic() - self._began) / (done - self._done_before)
        return f", about {format_seconds(pace * (self._work - done))} left"

    def _show_sweep(self) -> None:
        total = max(self._planned, self._ended)
        self._show("sweep", "Sweep", f"{self._ended} of {total} trials{self._time_left()}", self._done(), self._work)

    def trial_taken(self, trial: Trial) -> None:
        if trial.state == "paused":
            self.note(f"Trial {trial.number} is promoted")
        self.note(
            f"Trial {trial.number}: {describe_params(trial.params | (trial.replay or {})) or 'the spec as it is'}"
        )
        self._show(trial.number, f"Trial {trial.number}", "loading")

    def trial_began(self, trial: Trial, first_step: int) -> None:
        if first_step > 1:
            self.note(f"Trial {trial.number}: continuing from its checkpoint at step {first_step - 1}")
        if trial.counts and (trial.counts.cut or trial.counts.skipped):
            self.note(
                f"Trial {trial.number}: {trial.counts.cut:,} examples cut, {trial.counts.skipped:,} skipped", "dim"
            )

    def trial_stepped(self, trial: Trial, step: int, loss: float) -> None:
        detail = f"step {step} of {trial.total_steps}, loss {loss:.3f}"
        self._shares[trial.number] = step / trial.total_steps
        self._show(trial.number, f"Trial {trial.number}", detail, step, trial.total_steps)
        self._show_sweep()

    def trial_evaluated(self, trial: Trial, step: int, scores: dict[str, float]) -> None:
        if not self._console.is_terminal:
            shown = (f"{name} {scores[name]:.4f}" for name in ("eval_loss", "preference_accuracy") if name in scores)
            self.note(f"Trial {trial.number}: step {step} of {trial.total_steps}, {', '.join(shown)}")

    def trial_ended(self, trial: Trial) -> None:
        self._hide(trial.number)
        self._shares[trial.number] = self._share(trial)
        if trial.replay is not None:  # several may have one number
            self._replayed += self._shares.pop(trial.number)
        self._ended += trial.finished
        style = {"complete": "green", "failed": "red"}.get(trial.state, "yellow")
        left = "" if self._console.is_terminal else f" [{self._ended} of {self._planned}{self._time_left()}]"
        self.note(f"Trial {trial.number} {outcome(trial, self._objectives)}{left}", style)
        self._show_sweep()
