"""Which configurations at a rung deserve to go on. The public functions are the whole policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

# A free place does not go to a configuration that has gained less than this share of what the leader has.
_LEAST_GAIN = 0.25
# One that has gained this share is close.
_CLOSE_GAIN = 0.7
# The boldest is behind by no more than this share, both of the leader's gain and of its cost.
_BOLD_LAG = 0.1


@dataclass(frozen=True)
class Entrant:
    """A configuration that has come to the rung."""

    index: int
    cost: float
    learning_rate: float | None
    score: float | None = None
    """Its cost in the objective, where that is not `cost`. A trial that passed the rung unscored has none."""


@dataclass(frozen=True)
class Contest:
    entrants: Sequence[Entrant]
    """From the lowest cost up."""
    untrained: float
    """The cost that the leader started from."""
    luck: float
    """How far luck alone may set an entrant back."""

    @property
    def leader(self) -> Entrant:
        return self.entrants[0]

    def cost_at(self, gain: float) -> float:
        """Return the cost of an entrant that has gained this share of what the leader has."""
        leaders_gain = self.untrained - self.leader.cost
        if leaders_gain <= 0:
            return math.inf
        return self.leader.cost + max(self.luck, (1 - gain) * leaders_gain)


def promotion_order(contest: Contest, apart: float) -> list[Entrant]:
    """Return the entrants in the order in which they get the rung's places."""
    order = [contest.leader, _boldest(contest), *_close_at_other_learning_rates(contest, apart), *contest.entrants]
    return list(dict.fromkeys(order))


def promotion_order_by_score(contest: Contest, trusts_loss: bool) -> list[Entrant]:
    """Return the scored entrants from the best down. Where the score is flat, that is the order of the loss.

    A few generated answers are a noisy guide, so with `trusts_loss` the second place goes to the lowest loss.
    """
    scored = [entrant for entrant in contest.entrants if entrant.score is not None]
    by_score = sorted(scored, key=lambda entrant: entrant.score or 0)
    if not trusts_loss:
        return by_score
    return list(dict.fromkeys([*by_score[:1], *scored[:1], *by_score]))


def is_worth_a_place(entrant: Entrant, contest: Contest) -> bool:
    return entrant.cost <= contest.cost_at(_LEAST_GAIN)


def _boldest(contest: Contest) -> Entrant:
    """Return the highest learning rate that is barely behind. It is noisy until it decays, and then often ends best."""
    lowest = contest.leader.cost
    highest = min(contest.cost_at(1 - _BOLD_LAG), lowest + _BOLD_LAG * abs(lowest))
    near = (entrant for entrant in contest.entrants if entrant.cost <= highest)
    return max(near, key=lambda entrant: entrant.learning_rate or 0)


def _are_alike(one: float | None, other: float | None, apart: float) -> bool:
    """Learning rates that are not known are taken to be equal."""
    ratio = one / other if one and other else 1
    return 1 / apart < ratio < apart


def _close_at_other_learning_rates(contest: Contest, apart: float) -> list[Entrant]:
    """Return the best close entrant at each learning rate. The one that leads early often does not end best."""
    kept: list[Entrant] = []
    for entrant in contest.entrants:
        is_alike = any(_are_alike(entrant.learning_rate, other.learning_rate, apart) for other in kept)
        if entrant.cost <= contest.cost_at(_CLOSE_GAIN) and not is_alike:
            kept.append(entrant)
    return kept
