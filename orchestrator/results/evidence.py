"""What a stored sweep knows about each of its leading configurations: their runs, and those runs' rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from engine.errors import FinesweepError
from engine.scores import Statistic
from orchestrator.metrics.table import Metric
from orchestrator.results.ranking import SeedGroup
from orchestrator.results.rescoring import is_same_score
from orchestrator.results.significance import Contender, Run
from orchestrator.results.stored import StoredSweep
from orchestrator.results.winner import configurations, run_of, scored_by_seed
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import RowScores

MOST_RIVALS = 20


class Evidence:
    def __init__(self, stored: StoredSweep) -> None:
        self._stored = stored
        self.objective = stored.objectives[0]
        self.notices: list[str] = []
        """What could not be read."""
        self.configurations = configurations(stored.trials, stored.objectives, stored.winner())
        self.tried = sum(any(not trial.failure for trial in group) for group in self.configurations)

    def _notify(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def replays_of(self, group: SeedGroup) -> list[Trial]:
        return self._stored.seed_replays.of(group, self.objective)

    def contenders(self) -> list[Contender]:
        """Return the contenders, with the winner first.

        A setting that was stopped early is a rival once it has been replayed to its end.
        """
        first, *others = self.configurations
        rivals = [*others[:MOST_RIVALS], *filter(self.replays_of, others[MOST_RIVALS:])]
        return [self._contender(first), *(one for one in map(self._contender, rivals) if one.runs)]

    def winner(self) -> Contender:
        return self._contender(self.configurations[0])

    def alone(self, trial: Trial) -> Contender:
        return self._contender([trial])

    def _contender(self, group: SeedGroup) -> Contender:
        def runs(trials: Sequence[Trial]) -> dict[int, Run]:
            return {seed: self.run(trial) for seed, trial in scored_by_seed(trials, self.objective).items()}

        return Contender(group[0].number, runs(group), runs(self.replays_of(group)))

    @cached_property
    def metric(self) -> Metric | None:
        """The first objective's metric, unless it is a function that may not be imported here."""
        if self.objective.is_built_in:
            return self.objective.scored_as
        trusted = self._stored.trusted_metrics(lambda text: self._notify(f"{text}."))
        return next((metric for metric in trusted if metric.name == self.objective.name), None)

    def run(self, trial: Trial) -> Run:
        """Return a trial or a replay with its rows, as far as they are kept."""
        run = run_of(trial, self.objective)
        is_out_of_reach = trial.replay is not None and self._stored.seed_replays.notice
        metric = self.objective.scored_as
        if metric.source in ("resource", "reported") or is_out_of_reach:
            return run
        try:
            kept = self._stored.row_scores(trial)
            if metric.is_generated:
                return replace(run, statistic=self._statistic_of_answers(trial, kept), groups=kept.answer_groups)
        except FinesweepError as error:
            self._notify(
                f"The scores of single examples could not be read. {error}".replace(trial.run_id or "\0", "RUN")
            )
            return run
        rows = kept.retain if metric.source == "retain" else kept.held_out
        if not rows or not metric.of_examples:
            return run
        statistic = metric.of_examples(rows.with_sizes(trial.metrics.get("eval_bits_per_byte")))
        return replace(run, statistic=statistic, groups=rows.groups)

    def _statistic_of_answers(self, trial: Trial, kept: RowScores) -> Statistic | None:
        if not kept.answer_groups or not self.metric:
            return None
        if self.metric.name in kept.answer_values:
            return self.metric.summarize(np.array(kept.answer_values[self.metric.name], float))
        answers = self._stored.answers(trial)
        if not answers or self.metric.needs == "judge" or (self.metric.takes_rows and answers[0].row is None):
            return None
        statistic = forgiving(self.metric.statistic(answers))
        if not is_same_score(statistic(np.ones(len(answers), np.intp)), trial.metrics[self.metric.name]):
            self._notify(f"{self.metric.name} no longer gives the scores that rank these trials, so no lead is tested.")
            return None
        return statistic


def forgiving(statistic: Statistic) -> Statistic:
    def value(weights: np.ndarray) -> float:
        try:
            return statistic(weights)
        except Exception:  # a user's function may need what a resample lacks, such as both classes
            return math.nan

    return value
