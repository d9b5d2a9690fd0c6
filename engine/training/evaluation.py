"""Scoring held-out examples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.data import batches
from engine.data.cutting import GOOD, Example
from engine.data.tokens import Examples
from engine.model.base import Base
from engine.planning.sizes import scoring_room
from engine.protocol import Plan, Rows
from engine.training.passes import arranged, log_probabilities


def score_each(
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], beat: Callable[[], None]
) -> tuple[np.ndarray, np.ndarray]:
    """The summed log-probability of each example's `GOOD` and `BAD` answer, and their numbers of tokens."""
    with arranged(base, plan):
        found = log_probabilities(model, base, plan, examples, scoring_room(plan, base.device.backend), beat)
    return np.array(found.tolist()), batches.labelled_tokens(examples[at] for at in range(len(examples))).astype(int)


def score(
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], beat: Callable[[], None]
) -> tuple[float, int]:
    """The summed cross-entropy of the good answers' tokens, and their number."""
    found, tokens = score_each(model, base, plan, examples, beat)
    return -float(found[:, GOOD].sum()), int(tokens[:, GOOD].sum())


def rows_of(examples: Examples, found: np.ndarray, tokens: np.ndarray, reference: np.ndarray | None = None) -> Rows:
    """From what `score_each` gave."""
    rewards = [] if reference is None else np.where(tokens > 0, found - reference, np.array(None)).tolist()
    nats, counts = (-found[:, GOOD]).tolist(), tokens[:, GOOD].tolist()
    return Rows(conversations=examples.conversations.tolist(), nats=nats, tokens=counts, rewards=rewards)
