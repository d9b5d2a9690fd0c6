"""A trial beside the cheap alternatives to tuning, and its gain over the best of them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from engine.errors import FinesweepError
from engine.scores import Statistic
from engine.units import counted
from orchestrator.metrics.bootstrap import Interval
from orchestrator.metrics.scoring import constant_answers
from orchestrator.metrics.table import METRICS, Metric, format_score
from orchestrator.results.evidence import Evidence, forgiving
from orchestrator.results.ranking import ranked
from orchestrator.results.significance import Contender, Run, leads
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.objectives import Objective, loss_metric
from orchestrator.store.baselines import BaselineName, BaselineScores, Scores, read_baseline_answers
from orchestrator.store.records import Trial

# Among equals, the first is the simplest to ship.
_NAMES: tuple[BaselineName, ...] = ("constant", "base", "start", "few_shot")
_DECIDING_KEYS = ("model.", "generation.", "data.prompt", "data.system", "adapter.init_from", "adapter.train_tokens")
_MOST_DOWNLOADS = 4


@dataclass(frozen=True)
class Difference:
    """One score against another on the same rows."""

    metric: Metric
    score: float
    other: float
    margin: float | None
    """How far luck with the held-out examples could set them apart. None if that could not be tested."""

    @property
    def size(self) -> float:
        """Positive where `score` is the better one."""
        return self.metric.cost(self.other) - self.metric.cost(self.score)

    @property
    def interval(self) -> Interval | None:
        if self.margin is None:
            return None
        return self.size - self.margin, self.size + self.margin

    @property
    def is_ahead(self) -> bool:
        return self.metric.beats(self.score, self.other)

    @property
    def is_beyond_luck(self) -> bool:
        return self.margin is not None and abs(self.size) > self.margin

    @property
    def interval_text(self) -> str:
        if not self.interval:
            return "not tested against luck"
        return f"interval {self.interval[0]:+.4f} to {self.interval[1]:+.4f}"


def difference(own: Run, other: Run, objective: Objective, tried: int) -> Difference:
    """Compare two runs. `own` was the best of `tried` configurations on these rows, which widens the margin."""
    margin = None
    if len(own.groups) == len(other.groups):
        margin = leads(Contender(0, {0: own}), [Contender(1, {0: other})], objective, tried)[0].sample_margin
    return Difference(objective.metric, own.score, other.score, margin)


@dataclass(frozen=True)
class Baselines:
    scores: Mapping[BaselineName, Mapping[str, float]] = field(default_factory=dict)
    tuned: Mapping[str, float] = field(default_factory=dict)
    """The trial's own scores."""
    shots: int = 0
    parameters: int | None = None
    """The size of the base model."""
    gain: Difference | None = None
    """The trial's gain over the `best` baseline."""

    def best_in(self, metric: Metric) -> BaselineName | None:
        rivals = [name for name in _NAMES if metric.name in self.scores.get(name, ()) and metric.name in self.tuned]
        return min(rivals, key=lambda name: metric.cost(self.scores[name][metric.name]), default=None)

    @property
    def best(self) -> BaselineName | None:
        return self.best_in(self.gain.metric) if self.gain else None

    def title(self, name: BaselineName) -> str:
        titles = {
            "base": "the base model",
            "few_shot": f"the base model with {counted(self.shots, 'example')} in its prompt",
            "constant": "a constant answer",
            "start": "the adapter that training started from",
        }
        return titles[name]

    @property
    def rival(self) -> str:
        assert self.best
        return self.title(self.best)

    @property
    def falls_short(self) -> bool:
        return self.gain is not None and not self.gain.is_ahead

    @property
    def may_be_luck(self) -> bool:
        gain = self.gain
        return gain is not None and gain.is_ahead and gain.margin is not None and not gain.is_beyond_luck

    def sentence(self) -> str | None:
        gain = self.gain
        if not gain:
            return None
        name = gain.metric.name
        rival = self.rival
        if sum(name in scores for scores in self.scores.values()) > 1:
            rival = f"the best baseline, {rival}"
        figures = (
            f"{name} {format_score(name, gain.score)} against {format_score(name, gain.other)}, "
            f"a gain of {gain.size:+.4f} ({gain.interval_text})"
        )
        if self.falls_short:
            return f"It does not beat {rival}: {figures}."
        if gain.is_beyond_luck:
            return f"It beats {rival}: {figures}."
        doubt = " That may be luck." if self.may_be_luck else ""
        return f"It is ahead of {rival}: {figures}.{doubt}"

    def public(self) -> dict[str, Any]:
        """Return its fields of `best --json`."""
        gain = None
        if self.gain:
            verdict = "clear" if self.gain.is_beyond_luck else "unconfirmed"
            if self.falls_short:
                verdict = "none"
            elif self.may_be_luck:
                verdict = "tied"
            gain = {
                "baseline": self.best,
                "metric": self.gain.metric.name,
                "size": self.gain.size,
                "interval": list(self.gain.interval) if self.gain.interval else None,
                "verdict": verdict,
                "text": self.sentence(),
            }
        return {"baselines": {name: dict(scores) for name, scores in self.scores.items()}, "gain": gain}


def baselines_of(stored: StoredSweep, trial: Trial, evidence: Evidence | None = None) -> Baselines:
    """Return what is known of the trial's baselines. The gain is tested only with `evidence`."""
    holder, kept = _find_scores(stored, trial)
    # Another trial's answers to these prompts say nothing about this one's.
    classifier = kept.classifier if holder is trial else None
    found = Baselines(
        scores=_with_own_figures(kept, trial),
        tuned=(classifier.metrics if classifier else {}) | trial.metrics,
        shots=kept.shots,
        parameters=kept.parameters,
    )
    objective = Objective(name="accuracy") if classifier else _quality_objective(stored.objectives)
    best = found.best_in(objective.metric)
    if not best:
        return found
    own = Run(found.tuned[objective.name])
    other = found.scores[best][objective.name]
    if evidence and classifier:
        groups = list(map(str, kept.answer_groups))
        own = Run(own.score, _statistic(objective.metric, classifier, len(groups)), groups)
    elif evidence and objective == evidence.objective and best in kept.baselines:
        own = evidence.run(trial)
    if not (evidence and own.statistic):
        return replace(found, gain=Difference(objective.metric, own.score, other, margin=None))
    if evidence.metric and evidence.metric.function:
        statistic = _function_statistic(evidence.metric, best, stored, holder, len(own.groups))
    else:
        statistic = _statistic(objective.scored_as, kept.baselines[best], len(own.groups))
    return replace(found, gain=difference(own, Run(other, statistic, own.groups), objective, evidence.tried))


def _quality_objective(objectives: Sequence[Objective]) -> Objective:
    """Return the first objective that says how well the task was learned. Memory, speed and forgetting do not."""
    for objective in objectives:
        if objective.metric.source not in ("resource", "retain"):
            return objective
    return Objective(name=loss_metric(objectives))


def _find_scores(stored: StoredSweep, trial: Trial) -> tuple[Trial, BaselineScores]:
    """Return the trial that keeps this one's baselines, and those. It may be an earlier winner."""

    def deciding(one: Trial) -> list[object]:
        settings = [value for key, value in one.config.flat().items() if key.startswith(_DECIDING_KEYS)]
        # Any argument of a program may choose its model, and the score before training tells.
        before = {name: value for name, value in one.metrics.items() if name.startswith("base_")}
        return settings if one.config.has_effect("adapter.init_from") else [before]

    wanted = deciding(trial)
    others = [one for one in ranked(stored.trials, stored.objectives) if one is not trial and deciding(one) == wanted]
    candidates = others if trial.replay is not None else [trial, *others]
    with suppress(FinesweepError):  # a server's files may be out of reach when its runs are not
        for candidate in candidates if stored.source.is_local else candidates[:_MOST_DOWNLOADS]:
            found = stored.baseline_scores(candidate)
            if found:
                return candidate, found
    return trial, BaselineScores(baselines={})


def _with_own_figures(kept: BaselineScores, trial: Trial) -> dict[BaselineName, dict[str, float]]:
    """Add the baselines that every trial measures by itself, which are known before the sweep has ended."""
    scores = {name: dict(one.metrics) for name, one in kept.baselines.items()}
    # Earlier releases have only `majority_`.
    prefixes: dict[str, BaselineName] = {"base": "base", "majority": "constant", "constant": "constant"}
    for key, value in trial.metrics.items():
        prefix, _, metric = key.partition("_")
        if prefix in prefixes and metric in trial.metrics and math.isfinite(value):
            scores.setdefault(prefixes[prefix], {})[metric] = value
    return {name: scores[name] for name in get_args(BaselineName) if name in scores}


def _statistic(metric: Metric, scores: Scores, row_count: int) -> Statistic | None:
    values = scores.answer_values.get(metric.name, ())
    if values and len(values) == row_count:
        return METRICS[metric.name].summarize(np.array(values, float))
    if metric.of_examples and scores.held_out and len(scores.held_out.nats) == row_count:
        return metric.of_examples(scores.held_out)
    return None


def _function_statistic(
    metric: Metric, name: BaselineName, stored: StoredSweep, holder: Trial, row_count: int
) -> Statistic | None:
    """Return a baseline's statistic under a user's function. That needs the answers, which only the store has."""
    files = stored.files(holder)
    if not files:
        return None
    if name == "constant":
        answers = constant_answers([metric], stored.answers(holder)).get(metric.name, [])
    else:
        answers = read_baseline_answers(files, name)
    return forgiving(metric.statistic(answers)) if len(answers) == row_count else None
