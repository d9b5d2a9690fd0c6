"""What a stored sweep knows about each of its leading settings: their runs, and those runs' rows."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from engine.errors import FinesweepError
from engine.scores import Statistic
from orchestrator.metrics.table import Metric
from orchestrator.results.ranking import ranked_seed_groups, seed_groups
from orchestrator.results.rescoring import is_same_score
from orchestrator.results.significance import Contender, Run
from orchestrator.results.stored import StoredSweep
from orchestrator.store.identity import may_change
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import RowScores

MOST_RIVALS = 20


class Evidence:
    def __init__(self, stored: StoredSweep) -> None:
        self._stored = stored
        self.objective = stored.objectives[0]
        self.notices: list[str] = []
        """What could not be read."""
        self.configurations = ranked_seed_groups(stored.trials, stored.objectives)
        self.tried = sum(any(not trial.failure for trial in group) for group in seed_groups(stored.trials))

    def _notify(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    @cached_property
    def replays(self) -> list[Trial]:
        """The finished ones that change nothing but the seed, oldest first."""
        try:
            runs = [trial for sweep, trial in self._stored.runs if sweep == self._stored.id and trial.finished]
        except FinesweepError as error:
            self._notify(f"Any replays are left out, since MLflow could not be read. {error}")
            return []
        harmless = (lambda _: False) if self.objective.metric.is_resource else may_change
        return [run for run in runs if [key for key in run.replay or () if not harmless(key)] == ["seed"]]

    def replays_of(self, group: Sequence[Trial]) -> list[Trial]:
        """Return the newest replay under each seed. Memory and speed compare only on the hardware that ranked it."""
        digests = {trial.config_digest for trial in group}
        anywhere = not self.objective.metric.is_resource
        own = (r for r in self.replays if r.replay_of in digests and (anywhere or r.hardware == group[0].hardware))
        return list({replay.config.seed: replay for replay in own}.values())

    def contenders(self) -> list[Contender]:
        """Return the contenders, with the winner first.

        A setting that was stopped early is a rival once it has been replayed to its end.
        """
        leading = self.configurations[: MOST_RIVALS + 1]
        rest = (s for s in seed_groups(self._stored.trials) if not any(t in one for one in leading for t in s))
        found = [self._contender(group) for group in (*leading, *(s for s in rest if self.replays_of(s)))]
        return found[:1] + [one for one in found[1:] if one.runs]

    def winner(self) -> Contender:
        return self._contender(self.configurations[0])

    def _contender(self, group: Sequence[Trial]) -> Contender:
        def runs(trials: Sequence[Trial]) -> dict[int, Run]:
            scored = (t for t in trials if t.state == "complete" and self.objective.name in t.metrics)
            return {trial.config.seed: self._run(trial) for trial in scored}

        return Contender(group[0].number, runs(group), runs(self.replays_of(group)))

    @cached_property
    def _metric(self) -> Metric | None:
        """The first objective's metric, unless it is a function that may not be imported here."""
        if self.objective.is_built_in:
            return self.objective.metric
        trusted = self._stored.trusted_metrics(lambda text: self._notify(f"{text}."))
        return next((metric for metric in trusted if metric.name == self.objective.name), None)

    def _run(self, trial: Trial) -> Run:
        score = trial.metrics[self.objective.name]
        if self.objective.metric.is_resource:
            return Run(score)
        try:
            kept = self._stored.row_scores(trial)
            if self.objective.metric.is_generated:
                return Run(score, self._statistic_of_answers(trial, kept), kept.answer_groups)
        except FinesweepError as error:
            self._notify(
                f"The scores of single examples could not be read. {error}".replace(trial.run_id or "\0", "RUN")
            )
            return Run(score)
        metric = self.objective.metric
        rows = kept.retain if metric.source == "retain" else kept.held_out
        if not rows or not metric.of_examples:
            return Run(score)
        return Run(score, metric.of_examples(rows.with_sizes(trial.metrics.get("eval_bits_per_byte"))), rows.groups)

    def _statistic_of_answers(self, trial: Trial, kept: RowScores) -> Statistic | None:
        if not kept.answer_groups or not self._metric:
            return None
        if self._metric.name in kept.answer_values:
            return self._metric.summarize(np.array(kept.answer_values[self._metric.name], float))
        answers = self._stored.answers(trial)
        if not answers or self._metric.needs == "judge" or (self._metric.takes_rows and answers[0].row is None):
            return None
        statistic = _forgiving(self._metric.statistic(answers))
        if not is_same_score(statistic(np.ones(len(answers), np.intp)), trial.metrics[self._metric.name]):
            self._notify(
                f"{self._metric.name} no longer gives the scores that rank these trials, so no lead is tested."
            )
            return None
        return statistic


def _forgiving(statistic: Statistic) -> Statistic:
    def value(weights: np.ndarray) -> float:
        try:
            return statistic(weights)
        except Exception:  # a user's function may need what a resample lacks, such as both classes
            return math.nan

    return value
