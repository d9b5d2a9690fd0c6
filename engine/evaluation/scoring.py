"""Scoring held-out examples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.data import batches
from engine.data.cutting import Example
from engine.data.tokens import Examples
from engine.model.base import Base
from engine.model.forward import apply_plan, log_probabilities
from engine.planning.sizes import scoring_limit
from engine.protocol import Plan
from engine.runtime.cache import WorkerCache
from engine.scores import GOOD, ExampleScores

Scored = tuple[np.ndarray, np.ndarray]


_PLAIN = Plan(micro_batch_size=1, checkpointing="offload")  # tiles, in case the examples are long


def score_each(
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], heartbeat: Callable[[], None]
) -> Scored:
    """Return the summed log-probability of each example's `GOOD` and `BAD` answer, and their numbers of tokens."""
    with apply_plan(base, plan):
        found = log_probabilities(model, base, plan, examples, scoring_limit(plan, base.device.backend), heartbeat)
    return np.array(found.tolist()), batches.labelled_tokens(examples[at] for at in range(len(examples))).astype(int)


def score(
    model: Any, base: Base, plan: Plan, examples: Examples | Sequence[Example], heartbeat: Callable[[], None]
) -> tuple[float, int]:
    """Return the summed cross-entropy of the good answers' tokens, and their number."""
    found, tokens = score_each(model, base, plan, examples, heartbeat)
    return -float(found[:, GOOD].sum()), int(tokens[:, GOOD].sum())


def mean_loss(model: Any, base: Base, examples: Examples | Sequence[Example], worker: WorkerCache) -> float:
    worker.channel.enter("eval")
    nats, tokens = score(model, base, _PLAIN, examples, worker.channel.heartbeat)
    return nats / tokens


def example_scores(
    examples: Examples, tokenizer: Any, scored: Scored, reference: np.ndarray | None = None
) -> ExampleScores:
    """Return the record of what `score_each` gave. Rewards are gains over the `reference` log-probabilities."""
    found, tokens = scored
    rewards = []
    if reference is not None:
        rewards = np.where(tokens > 0, found - reference, np.array(None)).tolist()
    return ExampleScores(
        conversations=examples.conversations.tolist(),
        nats=(-found[:, GOOD]).tolist(),
        tokens=tokens[:, GOOD].tolist(),
        sizes=examples.answer_sizes(tokenizer),
        rewards=rewards,
    )
