"""Ordering a trial's evaluations, the same way for its best step, for pruning and for the sampler."""

import math
from collections.abc import Mapping
from typing import Literal

Followed = Literal["eval_loss", "eval_bits_per_byte", "preference_accuracy"]
# Far less than one comparison in the largest held-out set, and far more than a float's rounding.
_TIE = 1e-9


def tie_break(scores: Mapping[str, float]) -> float:
    """What to add to a cost made of `preference_accuracy`, so that among equals the wider mean margin costs less."""
    return -_TIE * math.asinh(scores.get("reward_margin", 0.0)) / 10


def rung_step(share: float, steps: int) -> int:
    """Never the first step, after which Adam has moved every weight by the rate, whatever its gradient."""
    return min(steps, max(2, math.ceil(round(share * steps, 9))))


def cost(scores: Mapping[str, float], by: Followed) -> float:
    """Lower is better."""
    return 1 - scores[by] + tie_break(scores) if by == "preference_accuracy" else scores[by]
