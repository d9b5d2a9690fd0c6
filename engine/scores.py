"""A model's scores on examples, and the figures that follow from them. Trials, `evaluate` and `best` share these."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

GOOD, BAD = range(2)
"""The columns of an array that has a row for each example."""

MonitorMetric = Literal["eval_loss", "eval_bits_per_byte", "preference_accuracy"]
"""What every evaluation measures, and so what can pick a trial's best step."""

Weights = NDArray[np.intp]
Statistic = Callable[[Weights], float]
"""A score as a function of how many times each example counts. The bootstrap draws those counts."""

# Far less than one comparison in the largest held-out set, and far more than a float's rounding.
_TIE = 1e-9


class ExampleScores(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """One model's scores. Each list has an entry for each example."""

    conversations: list[int]
    """See `Examples.conversations`."""
    nats: list[float]
    """The summed loss of the good answer's tokens."""
    tokens: list[int]
    sizes: list[float] = []
    """The good answer's size in bytes. Stores of format 2 lack it."""
    rewards: list[tuple[float | None, float | None]] = []
    """The rewards of the good and the bad answer, where preferences are scored."""

    def summary(self) -> dict[str, float]:
        """Return the figures of all of the examples together."""
        once = np.ones(len(self.nats), np.intp)
        figures = {"eval_loss": loss_per_token(self)(once), "eval_bits_per_byte": bits_per_byte(self)(once)}
        if self.rewards:
            figures |= summarize_rewards(*_reward_table(self))
        return figures


def ratio(above: ArrayLike, below: ArrayLike) -> Statistic:
    """Return the statistic that divides the weighted sum of `above` by the weighted sum of `below`."""
    tops = np.asarray(above, float)
    bottoms = np.asarray(below, float)
    return lambda weights: float(weights @ tops) / (float(weights @ bottoms) or math.nan)


def loss_per_token(scores: ExampleScores) -> Statistic:
    return ratio(scores.nats, scores.tokens)


def bits_per_byte(scores: ExampleScores) -> Statistic:
    bits = np.array(scores.nats) / math.log(2)
    if not any(scores.sizes):  # every answer is empty, but for its end-of-turn token
        return lambda weights: float(weights @ bits)
    return ratio(bits, scores.sizes)


def preference_accuracy(scores: ExampleScores) -> Statistic:
    rewards, present = _reward_table(scores)

    def statistic(weights: Weights) -> float:
        drawn = summarize_rewards(np.repeat(rewards, weights, axis=0), np.repeat(present, weights, axis=0))
        return drawn.get("preference_accuracy", math.nan)

    return statistic


def _reward_table(scores: ExampleScores) -> tuple[np.ndarray, np.ndarray]:
    present = [[reward is not None for reward in pair] for pair in scores.rewards]
    return np.array(scores.rewards, float), np.array(present)


def comparisons(rewards: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each bad answer, the share of its rivals that beat it and their mean lead. A tie is not a win.

    A pair's rejected answer has one rival, the chosen one. An answer that is only marked bad has every good answer.
    """
    good = np.sort(rewards[present[:, GOOD], GOOD])
    if not len(good):
        return np.zeros(0), np.zeros(0)
    own = rewards[present[:, BAD]]
    is_paired = present[present[:, BAD], GOOD]
    beaten_by = 1 - np.searchsorted(good, own[:, BAD], side="right") / len(good)
    wins = np.where(is_paired, own[:, GOOD] > own[:, BAD], beaten_by)
    return wins, np.where(is_paired, own[:, GOOD], good.mean()) - own[:, BAD]


def summarize_rewards(rewards: np.ndarray, present: np.ndarray) -> dict[str, float]:
    """Return the preference figures, less those that these answers cannot show, as when all of them are good."""
    wins, margins = comparisons(rewards, present)
    values = {
        "reward_chosen": rewards[present[:, GOOD], GOOD],
        "reward_rejected": rewards[present[:, BAD], BAD],
        "reward_margin": margins,
        "preference_accuracy": wins,
    }
    return {name: float(found.mean()) for name, found in values.items() if len(found)}


def tie_break(scores: Mapping[str, float]) -> float:
    """Return what to add to a cost in `preference_accuracy`, so that among equals the wider mean margin costs less."""
    return -_TIE * math.asinh(scores.get("reward_margin", 0.0)) / 10


def cost(scores: Mapping[str, float], by: MonitorMetric) -> float:
    """Return an evaluation's result as a number for which lower is better."""
    if by == "preference_accuracy":
        return 1 - scores[by] + tie_break(scores)
    return scores[by]


def rung_step(share: float, steps: int) -> int:
    """Return the step of a rung. It is never the first, after which Adam has moved every weight equally far."""
    return min(steps, max(2, math.ceil(round(share * steps, 9))))
