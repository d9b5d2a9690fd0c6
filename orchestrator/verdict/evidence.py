"""What a stored sweep knows about each of its leading settings: their runs, and those runs' rows."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from engine.errors import FinesweepError
from orchestrator.judge.intervals import Statistic, preference, ratio, statistic_of, statistic_of_values
from orchestrator.judge.leads import Contender, Run
from orchestrator.search.objectives import Metric
from orchestrator.store.identity import may_change
from orchestrator.store.records import Trial, ranked_settings, settings_of
from orchestrator.store.row_scores import GroupedRows
from orchestrator.sweep.stored import StoredSweep

MOST_RIVALS = 20


class Evidence:
    def __init__(self, stored: StoredSweep) -> None:
        self._stored, self.objective = stored, stored.objectives[0]
        self.notes: list[str] = []
        """What could not be read."""
        self.settings = ranked_settings(stored.trials, stored.objectives)
        self.tried = sum(any(not trial.failure for trial in setting) for setting in settings_of(stored.trials))

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @cached_property
    def replays(self) -> list[Trial]:
        """The finished ones that change nothing but the seed, oldest first."""
        try:
            runs = [trial for sweep, trial in self._stored.runs if sweep == self._stored.id and trial.finished]
        except FinesweepError as error:
            self._note(f"Any replays are left out, since MLflow could not be read. {error}")
            return []
        harmless = (lambda _: False) if self.objective.measures_the_plan else may_change
        return [run for run in runs if [key for key in run.replay or () if not harmless(key)] == ["seed"]]

    def replays_of(self, setting: Sequence[Trial]) -> list[Trial]:
        """The newest under each seed. Memory and speed compare only on the hardware that ranked it."""
        digests, anywhere = {trial.config_digest for trial in setting}, not self.objective.measures_the_plan
        own = (r for r in self.replays if r.replay_of in digests and (anywhere or r.hardware == setting[0].hardware))
        return list({replay.config.seed: replay for replay in own}.values())

    def contenders(self) -> list[Contender]:
        """The winner first. A setting that was stopped early is a rival once it has been replayed to its end."""
        leading = self.settings[: MOST_RIVALS + 1]
        rest = (s for s in settings_of(self._stored.trials) if not any(t in one for one in leading for t in s))
        found = [self._contender(setting) for setting in (*leading, *(s for s in rest if self.replays_of(s)))]
        return found[:1] + [one for one in found[1:] if one.runs]

    def _contender(self, setting: Sequence[Trial]) -> Contender:
        def runs(trials: Sequence[Trial]) -> dict[int, Run]:
            scored = (t for t in trials if t.state == "complete" and self.objective.name in t.metrics)
            return {trial.config.seed: self._run(trial) for trial in scored}

        return Contender(setting[0].number, runs(setting), runs(self.replays_of(setting)))

    @cached_property
    def _metric(self) -> Metric | None:
        return self._stored.trusted_metrics(lambda text: self._note(f"{text}.")).get(self.objective.name)

    def _run(self, trial: Trial) -> Run:
        name = self.objective.name
        score = trial.metrics[name]
        if self.objective.measures_the_plan:
            return Run(score)
        try:
            kept = self._stored.row_scores(trial)
            if self.objective.generated and kept.answer_groups and self._metric:
                if name in kept.answer_values:
                    return Run(score, statistic_of_values(self._metric, kept.answer_values[name]), kept.answer_groups)
                if answers := self._stored.answers(trial):
                    texts = [one.answer for one in answers], [one.reference for one in answers]
                    return Run(score, _forgiving(statistic_of(self._metric, *texts)), kept.answer_groups)
        except FinesweepError as error:
            self._note(f"The scores of single examples could not be read. {error}".replace(trial.run_id or "\0", "RUN"))
            return Run(score)
        rows = kept.retain if name == "retain_loss" else kept.held_out
        if self.objective.generated or not rows:
            return Run(score)
        return Run(score, _of_rows(name, score, rows), rows.groups)


def _of_rows(name: str, score: float, rows: GroupedRows) -> Statistic:
    if name == "preference_accuracy":
        return preference(rows.rewards)
    if name == "eval_bits_per_byte":  # tokenizers differ in their rows, and agree only on the bytes of the whole
        _, group_of, sizes = np.unique(rows.groups, return_inverse=True, return_counts=True)
        return ratio(np.array(rows.nats) * score * len(sizes) / (sum(rows.nats) or 1), 1 / sizes[group_of])
    return ratio(rows.nats, rows.tokens)


def _forgiving(statistic: Statistic) -> Statistic:
    def value(weights: np.ndarray) -> float:
        try:
            return statistic(weights)
        except Exception:  # a user's function may need what a resample lacks, such as both classes
            return math.nan

    return value
