"""Telling the user how far a sweep and its trials have come."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from engine.units import counted, format_bytes
from orchestrator.base.reporter import Reporter, Tone
from orchestrator.metrics.table import METRICS, RESOURCES, format_score
from orchestrator.report.remaining import Outlook, Pace, estimate
from orchestrator.results.ranking import ranked
from orchestrator.spec.objectives import Objective
from orchestrator.spec.writing import describe_params
from orchestrator.store.records import Trial
from orchestrator.store.states import State
from orchestrator.store.status import Leader, SweepStatus

_TONES: dict[State, Tone] = {"complete": "good", "failed": "bad"}
_REDRAW_SECONDS = 0.25
# In a log, an evaluation's line ends with the sweep's progress if no line has for this long.
_REMINDER_SECONDS = 10


def _position(trial: Trial, step: int) -> str:
    return f"step {step} of {trial.total_steps}" if trial.total_steps else f"step {step}"


def outcome(trial: Trial, objectives: Sequence[Objective]) -> str:
    failure = trial.failure
    if failure:
        return f"failed: {failure.mode} in {failure.phase} at step {failure.step}: {failure.evidence}"
    if not trial.finished and trial.state != "paused":
        return trial.state
    names = dict.fromkeys([*(objective.name for objective in objectives), *RESOURCES])
    if objectives[0].name not in trial.metrics:  # the loss has judged it so far
        names = {"eval_loss": None} | names
    scores = ", ".join(f"{name} {format_score(name, trial.metrics[name])}" for name in names if name in trial.metrics)
    if trial.metrics.get("unended_answers"):
        scores += f"; {counted(int(trial.metrics['unended_answers']), 'answer')} reached generation.max_new_tokens"
    if trial.state == "complete":
        return f"complete: {scores}"
    step = trial.metrics.get("steps", max(trial.rungs, default=0))
    return f"{trial.state} at step {step:.0f}: {scores}"


class SweepProgress:
    """Follows a sweep, or some replays, and works out the status that is shown everywhere. Any thread may call it."""

    def __init__(
        self,
        reporter: Reporter,
        objectives: Sequence[Objective],
        on_status: Callable[[SweepStatus], None] | None = None,
    ) -> None:
        """`on_status` keeps the status for other processes, whenever it is asked for or a trial starts or ends."""
        self.trials: Sequence[Trial] = ()
        self._reporter = reporter
        self._objectives = objectives
        self._on_status = on_status
        self._lock = threading.RLock()
        self._outlook = Outlook()
        self._pace = Pace()
        self._replays: Sequence[Trial] = ()
        self._on_workers: dict[int, Trial] = {}
        """By the record's identity, since replays share their original's number."""
        self._workers = 1
        self._evaluations: dict[int, tuple[int, Mapping[str, float]]] = {}
        """By number, each trial's latest step with scores."""
        self._state: Literal["running", "interrupted", "ended"] = "running"
        self._activity = ""
        self._scoring_since: float | None = None
        self._drawn_at = -math.inf
        self._reminded_at = -math.inf

    def replan(self, trials: Sequence[Trial], outlook: Outlook) -> None:
        """`trials` grows as the sweep runs."""
        with self._lock:
            self.trials = trials
            self._outlook = outlook
        self._show_sweep()

    def rerun(self, replays: Sequence[Trial]) -> None:
        """Go on to these replays."""
        with self._lock:
            self._replays = replays
            self._outlook = replace(self._outlook, reruns=0)
            self._activity = "confirming the leaders under new seeds" if self.trials else ""
        self._show_sweep()

    def score_winner(self) -> None:
        with self._lock:
            self._outlook = replace(self._outlook, reruns=0)
            self._activity = "scoring the winner"
            self._scoring_since = time.monotonic()
        self._show_sweep()

    def close(self, state: Literal["interrupted", "ended"]) -> None:
        self._state = state
        self.status()
        self._reporter.hide_bar("sweep")

    def status(self) -> SweepStatus:
        with self._lock:
            status = self._status()
            if self._on_status:
                self._on_status(status)
            return status

    def _status(self) -> SweepStatus:
        trials = list(self.trials)
        share, seconds_left = estimate([*trials, *self._replays], self._outlook, self._pace, self._workers)
        if seconds_left and self._scoring_since:  # it has no steps to go by, and may outlast its estimate
            seconds_left -= time.monotonic() - self._scoring_since
        lacks_length = any(not trial.total_steps and trial.metrics.get("steps") for trial in self._on_workers.values())
        idle = [trial for trial in trials if not trial.finished and id(trial) not in self._on_workers]
        status = SweepStatus(
            time=time.time(),
            share=None if lacks_length and not share else share,
            seconds_left=seconds_left if seconds_left and seconds_left > 0 else None,
            activity=self._activity,
            leader=self._leader(trials),
            running={
                trial.number: self._where(trial)
                for trial in trials
                if id(trial) in self._on_workers and not trial.finished
            },
            waiting=[trial.number for trial in idle if not trial.at_rung],
            paused=sum(trial.at_rung for trial in idle),
            finished=sum(trial.finished for trial in trials),
        )
        if self._state == "running":
            return status
        return status.interrupted().model_copy(update={"state": self._state})

    def _where(self, trial: Trial) -> str:
        step = int(trial.metrics.get("steps", 0))
        return _position(trial, step) if step else "starting"

    def _leader(self, trials: Sequence[Trial]) -> Leader | None:
        """Return the best complete trial. Until there is one, return the one whose latest evaluation is best."""
        if not trials:  # replays have no leader
            return None
        objective = self._objectives[0]
        best = next(iter(ranked(trials, self._objectives)), None)
        if best:
            score = format_score(objective.name, best.metrics.get(objective.name))
            return Leader(number=best.number, score=f"{objective.name} {score}") if score else None
        latest = {
            trial.number: self._evaluations.get(trial.number) or (int(trial.metrics.get("steps", 0)), trial.metrics)
            for trial in trials
            if not trial.finished and (trial.at_rung or trial.number in self._evaluations)
        }
        for metric in (objective.metric, METRICS["eval_loss"]):
            values = {number: scores.get(metric.name, math.nan) for number, (_, scores) in latest.items()}
            costs = {number: metric.cost(value) for number, value in values.items() if math.isfinite(value)}
            if costs:
                number = min(costs, key=costs.__getitem__)
                score = format_score(metric.name, values[number])
                return Leader(number=number, score=f"{metric.name} {score} at step {latest[number][0]}")
        return None

    def _show_sweep(self, is_step: bool = False) -> SweepStatus:
        with self._lock:
            status = self._status() if is_step else self.status()
            self._drawn_at = time.monotonic()
            if status.is_running:
                detail = status.summary() or "its length is not known until a trial has ended"
                self._reporter.show_bar("sweep", "Sweep", detail, status.share or 0, 1)
            return status

    def _reminder(self, status: SweepStatus) -> str:
        self._reminded_at = time.monotonic()
        return f" [{status.summary()}]" if status.summary() else ""

    def say(self, trial: Trial, text: str, tone: Tone = "plain") -> None:
        self._reporter.say(f"Trial {trial.number}: {text}", tone)

    def taken(self, trial: Trial) -> None:
        with self._lock:
            self._on_workers[id(trial)] = trial
            self._workers = len(self._on_workers)
            self._pace.taken(trial)
        if trial.state == "paused":
            self._reporter.say(f"Trial {trial.number} is promoted")
        self.say(trial, describe_params(trial.params | (trial.replay or {})) or "the spec as it is")
        self._show_sweep()
        self._reporter.show_bar(str(id(trial)), f"Trial {trial.number}", "loading")

    def downloading(self, trial: Trial, size: int) -> None:
        detail = f"downloading the model, {format_bytes(size)} so far"
        self._reporter.show_bar(str(id(trial)), f"Trial {trial.number}", detail)

    def stepped(self, trial: Trial, step: int, loss: float) -> None:
        with self._lock:
            self._pace.stepped(trial)
        detail = f"{_position(trial, step)}, training loss {loss:.3f}"
        self._reporter.show_bar(str(id(trial)), f"Trial {trial.number}", detail, step, trial.total_steps or None)
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._show_sweep(is_step=True)

    def evaluated(self, trial: Trial, step: int, scores: Mapping[str, float]) -> None:
        names = dict.fromkeys(["eval_loss", "preference_accuracy", *(one.name for one in self._objectives)])
        line = ", ".join(f"{name} {format_score(name, scores[name])}" for name in names if name in scores)
        if not line:
            return
        if trial.replay is None:
            with self._lock:
                self._evaluations[trial.number] = (step, scores)
        status = self._show_sweep(is_step=True)
        if not self._reporter.is_live:
            if time.monotonic() - self._reminded_at > _REMINDER_SECONDS:
                line += self._reminder(status)
            self.say(trial, f"{_position(trial, step)}, {line}")

    def ended(self, trial: Trial) -> None:
        self._reporter.hide_bar(str(id(trial)))
        with self._lock:
            self._on_workers.pop(id(trial), None)
            self._pace.ended(trial)
        status = self._show_sweep()
        line = f"Trial {trial.number} {outcome(trial, self._objectives)}"
        is_last_replay = not self.trials and all(replay.finished for replay in self._replays)
        if not (self._reporter.is_live or is_last_replay or trial.state == "interrupted"):
            line += self._reminder(status)
        self._reporter.say(line, _TONES.get(trial.state, "warning"))
