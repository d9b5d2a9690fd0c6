"""From losses and answers to scores, each with the base model's, the majority's and their intervals."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from engine.protocol import ExampleLoss
from orchestrator.judge.intervals import (
    RESAMPLES,
    Statistic,
    interval,
    preference,
    ratio,
    resample,
    statistic_of,
)
from orchestrator.search import labels
from orchestrator.search.objectives import Metric, MetricError, score_of
from orchestrator.spec.schema import DIRECTIONS, Objective
from orchestrator.store.judgements import WORST_SHOWN, Classification, Exchange, Score

Direction = Literal["minimize", "maximize"]


@dataclass(frozen=True)
class Wanted:
    """What to score besides `eval_loss`."""

    on_answers: Mapping[str, Metric] = field(default_factory=dict)
    lower_is_better: Sequence[str] = ()
    bits_per_byte: bool = False
    preferences: bool = False

    @classmethod
    def of(cls, objectives: Sequence[Objective], on_answers: Mapping[str, Metric]) -> Self:
        names = [objective.name for objective in objectives]
        lower = [objective.name for objective in objectives if objective.direction == "minimize"]
        return cls(on_answers, lower, "eval_bits_per_byte" in names, "preference_accuracy" in names)

    def suited_to(self, references: Sequence[str]) -> Self:
        """Labels are scored as such where only the loss was asked for, since a low loss hides a constant answer."""
        if self.on_answers or self.preferences or not labels.are_labels(references, {}):
            return self
        return replace(self, on_answers={"accuracy": labels.accuracy, "f1": labels.f1})

    def direction(self, name: str) -> Direction:
        return "minimize" if name in self.lower_is_better else "maximize"


def _score(values: Mapping[str, float], draws: Mapping[str, np.ndarray], direction: Direction) -> Score:
    own = draws.get("adapter", np.zeros(0))
    return Score(
        adapter=values["adapter"],
        base=values.get("base"),
        majority=values.get("majority"),
        interval=interval(own),
        difference_interval=interval(own - draws["base"]) if "base" in draws else None,
        majority_difference_interval=interval(own - draws["majority"]) if "majority" in draws else None,
        direction=direction,
    )


def _measured(statistics: Mapping[str, Statistic], groups: Sequence[Hashable], direction: Direction) -> Score:
    values = {who: statistic(np.ones(len(groups), np.intp)) for who, statistic in statistics.items()}
    return _score(values, dict(zip(statistics, resample([*statistics.values()], groups), strict=True)), direction)


def loss_score(name: str, losses: Sequence[ExampleLoss], groups: Sequence[Hashable]) -> Score:
    """Summed over the examples and then divided, as a trial's is."""
    sizes = [loss.size * math.log(2) if name == "eval_bits_per_byte" else loss.tokens for loss in losses]
    sums = {"adapter": [loss.adapter for loss in losses], "base": [loss.base for loss in losses]}
    return _measured({who: ratio(nats, sizes) for who, nats in sums.items()}, groups, "minimize")


def preference_score(losses: Sequence[ExampleLoss], groups: Sequence[Hashable]) -> Score:
    """It is a gain over the reference, so the base has no score of its own."""
    statistic = preference([(loss.good_reward, loss.bad_reward) for loss in losses])
    return _measured({"adapter": statistic}, groups, "maximize")


def answer_scores(
    wanted: Wanted, exchanges: Sequence[Exchange], groups: Sequence[Hashable], notices: list[str]
) -> dict[str, Score]:
    references = [exchange.reference for exchange in exchanges]
    answers = {"adapter": [exchange.answer for exchange in exchanges]}
    if all(exchange.base is not None for exchange in exchanges):
        answers["base"] = [exchange.base or "" for exchange in exchanges]
    if labels.are_labels(references, wanted.on_answers):
        answers["majority"] = [labels.commonest(references)] * len(references)
    scores = {}
    # The notices reach a tracking server, so they leave out an error's text, which may quote an answer.
    for name, metric in wanted.on_answers.items():
        values = {"adapter": score_of(name, metric, answers["adapter"], references)}
        for who in list(answers)[1:]:
            try:
                values[who] = score_of(name, metric, answers[who], references)
            except MetricError as error:
                notices.append(f"{name} has no {who} score: it raised {type(error.__cause__).__name__}")
        draws = {}
        try:
            statistics = [statistic_of(metric, answers[who], references) for who in values]
            draws = dict(zip(values, resample(statistics, groups, timed=name not in DIRECTIONS), strict=True))
        except Exception as error:  # a user's function may need what a resample lacks, such as both classes
            notices.append(f"{name} has no interval: on a resample it raised {type(error).__name__}")
        scores[name] = _score(values, draws, wanted.direction(name))
        if 0 < (count := len(draws.get("adapter", ()))) < RESAMPLES:
            outcome = f"its intervals rest on {count} resamples" if scores[name].interval else "it has no interval"
            notices.append(f"{name} is slow, so {outcome}")
    return scores


def classify(exchanges: Sequence[Exchange], known: Iterable[str]) -> Classification | None:
    """`known` are labels that the references may lack. None where there are too many for a table."""
    references = [exchange.reference for exchange in exchanges]
    found = labels.LabelSet([*references, *known])
    if (size := len(found.names)) > labels.MOST_LABELS:
        return None
    confusion = np.zeros((size, size + 1), int)
    np.add.at(confusion, (found.of(references), found.of(exchange.answer for exchange in exchanges)), 1)
    base = [exchange.base for exchange in exchanges if exchange.base is not None]
    return Classification(
        labels=found.names,
        confusion=confusion.tolist(),
        no_label=int(confusion[:, size].sum()),
        base_no_label=int((found.of(base) == size).sum()) if base else None,
        majority_label=labels.commonest(references),
    )


def worst(wanted: Wanted, exchanges: Sequence[Exchange], losses: Sequence[float]) -> list[Exchange]:
    """The wrong answers, by the first metric on that row alone, and then by the right answer's loss."""
    badness = [0.0] * len(exchanges)
    right = [exchange.answer.strip() == exchange.reference.strip() for exchange in exchanges]
    for name, metric in list(wanted.on_answers.items())[:1]:
        if metric in (labels.accuracy, labels.f1):
            right = np.equal(*labels.classes([e.answer for e in exchanges], [e.reference for e in exchanges])).tolist()
            continue
        sign = 1 if wanted.direction(name) == "minimize" else -1
        with suppress(MetricError):  # not every function can score a single row
            badness = [sign * score_of(name, metric, [e.answer], [e.reference]) for e in exchanges]
            right = [was or (name == "exact_match" and bad == -1) for was, bad in zip(right, badness, strict=True)]
    wrong = sorted((at for at, was in enumerate(right) if not was), key=lambda at: (-badness[at], -losses[at]))
    return [exchanges[at] for at in wrong[:WORST_SHOWN]]
