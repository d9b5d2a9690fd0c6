"""Telling the user how far a sweep and its trials have come."""

import time
from collections.abc import Mapping, Sequence

from engine.units import counted, format_bytes, format_seconds
from orchestrator.base.reporter import Reporter, Tone
from orchestrator.metrics.table import RESOURCES, format_score
from orchestrator.spec.objectives import Objective
from orchestrator.spec.writing import describe_params
from orchestrator.store.records import Trial
from orchestrator.store.states import State

_TONES: dict[State, Tone] = {"complete": "good", "failed": "bad"}
# Before this much of a training has been timed, an estimate would be mostly the loading.
_LEAST_TIMED = 0.2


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
    """Follows one batch of work: a sweep's trials, or some replays."""

    def __init__(
        self,
        reporter: Reporter,
        objectives: Sequence[Objective],
        planned: int | None,
        trainings: float | None = None,
        earlier: Sequence[Trial] = (),
    ) -> None:
        """`trainings` is how many whole trainings the planned trials should take, which is fewer if they pause.

        `planned` is None for a search that stops by itself, and `trainings` is then an estimate.
        """
        self._reporter = reporter
        self._objectives = objectives
        self._planned = planned
        self._trainings = trainings or planned or 1
        self._ended = sum(trial.finished for trial in earlier)
        self._paused = {id(trial) for trial in earlier if trial.state == "paused"}
        self._shares = {id(trial): self._share(trial) for trial in earlier}
        """By the record's identity, since replays share their original's number."""
        self._done_before = self._done()
        self._began = time.monotonic()
        self._show_sweep()

    def replan(self, planned: int | None, trainings: float) -> None:
        self._planned = planned
        self._trainings = trainings
        self._show_sweep()

    def _share(self, trial: Trial) -> float:
        """Return how much of the expected work this trial has done."""
        if trial.finished and self._planned is not None and self._trainings >= self._planned:
            return 1
        return trial.share_done

    def _done(self) -> float:
        return sum(list(self._shares.values()))  # copied, since another worker's thread may add one

    def _time_left(self) -> str:
        done = self._done()
        timed = done - self._done_before
        if self._planned is None or timed < _LEAST_TIMED or done >= self._trainings or self._ended >= self._planned:
            return ""
        pace = (time.monotonic() - self._began) / timed
        return f", about {format_seconds(pace * (self._trainings - done))} left"

    def _count(self) -> str:
        paused = f", {len(self._paused)} paused" if self._paused else ""
        if self._planned is None:
            return f"{counted(self._ended, 'trial')} done{paused}"
        return f"{self._ended} of {max(self._planned, self._ended)} trials done{paused}{self._time_left()}"

    def _show_sweep(self) -> None:
        total = None if self._planned is None else self._trainings
        self._reporter.show_bar("sweep", "Sweep", self._count(), self._done(), total)

    def say(self, trial: Trial, text: str, tone: Tone = "plain") -> None:
        self._reporter.say(f"Trial {trial.number}: {text}", tone)

    def taken(self, trial: Trial) -> None:
        self._paused.discard(id(trial))
        if trial.state == "paused":
            self._reporter.say(f"Trial {trial.number} is promoted")
        self.say(trial, describe_params(trial.params | (trial.replay or {})) or "the spec as it is")
        self._reporter.show_bar(str(id(trial)), f"Trial {trial.number}", "loading")

    def downloading(self, trial: Trial, size: int) -> None:
        detail = f"downloading the model, {format_bytes(size)} so far"
        self._reporter.show_bar(str(id(trial)), f"Trial {trial.number}", detail)

    def stepped(self, trial: Trial, step: int, loss: float) -> None:
        self._shares[id(trial)] = step / trial.total_steps if trial.total_steps else 0
        detail = f"{_position(trial, step)}, training loss {loss:.3f}"
        self._reporter.show_bar(str(id(trial)), f"Trial {trial.number}", detail, step, trial.total_steps or None)
        self._show_sweep()

    def evaluated(self, trial: Trial, step: int, scores: Mapping[str, float]) -> None:
        if not self._reporter.is_live:
            names = dict.fromkeys(["eval_loss", "preference_accuracy", *(one.name for one in self._objectives)])
            shown = (f"{name} {format_score(name, scores[name])}" for name in names if name in scores)
            line = ", ".join(shown)
            if line:
                self.say(trial, f"{_position(trial, step)}, {line}")

    def ended(self, trial: Trial) -> None:
        self._reporter.hide_bar(str(id(trial)))
        self._shares[id(trial)] = self._share(trial)
        self._paused.discard(id(trial))
        if trial.finished:
            self._ended += 1
        elif trial.state == "paused":
            self._paused.add(id(trial))
        line = f"Trial {trial.number} {outcome(trial, self._objectives)}"
        if not self._reporter.is_live:
            line += f" [{self._count()}]"
        self._reporter.say(line, _TONES.get(trial.state, "warning"))
        self._show_sweep()
