"""How many tokens a trial puts through the model, worked out from the examples' lengths."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.config import TrialConfig
from engine.data.batches import Order
from engine.data.cutting import lay_out
from engine.facts import Lengths, ModelFacts

_SIMULATED_EXAMPLES = 20_000


@dataclass(frozen=True)
class Pass:
    tokens: int
    labelled: int
    longest: int


def _cut(sample: Lengths, cutoff: int) -> np.ndarray:
    return lay_out(
        np.array(sample.lengths, int), np.array(sample.floors, int), np.array(sample.plain, bool), cutoff
    ).lengths


def _largest(batches: np.ndarray, size: int, packed: bool, share: float) -> Pass:
    """The costliest pass when each row of lengths is taken `size` at a time."""
    groups = np.pad(batches, ((0, 0), (0, -batches.shape[1] % size))).reshape(-1, size)
    real = groups.sum(1)
    tokens = real if packed else groups.max(1) * (groups > 0).sum(1)
    return Pass(int(tokens.max()), max(1, int(real.max() * share)), int(groups.max()))


@dataclass(frozen=True)
class Workload:
    config: TrialConfig
    facts: ModelFacts
    train: Lengths
    held_out: Lengths | None

    @cached_property
    def _lengths(self) -> np.ndarray:
        return _cut(self.train, self.config.data.cutoff_len)

    @cached_property
    def _held_out_lengths(self) -> np.ndarray:
        data = self.config.data
        return _cut(self.held_out, data.eval_cutoff_len or data.cutoff_len) if self.held_out else np.zeros(0, int)

    @property
    def examples(self) -> int:
        records = self.train.total
        if not any(self.train.plain):
            records = min(records, self.config.data.max_train_examples or records)
        return round(len(self._lengths) * records / len(self.train.lengths))

    @property
    def steps(self) -> int:
        return self.config.train.total_steps(self.examples)

    @cached_property
    def _batches(self) -> np.ndarray:
        """The trial's own batches when all lengths are known, and ones like them otherwise."""
        size = self.config.train.batch_size
        if not len(self._lengths):
            return np.ones((1, size), int)
        order = Order(len(self._lengths), size, self.config.seed)
        steps = min(self.steps, max(1, _SIMULATED_EXAMPLES // size))
        return self._lengths[[order.batch(step) for step in range(1, steps + 1)]]

    @property
    def step_tokens(self) -> float:
        return float(self._batches.sum(1).mean())

    @property
    def train_tokens(self) -> int:
        return round(self.step_tokens * self.steps)

    @property
    def eval_tokens(self) -> int:
        if not self.held_out:
            return 0
        once = self._held_out_lengths.sum() * self.held_out.total / len(self.held_out.lengths)
        return round(once * len(self.config.train.eval_steps(self.steps)))

    @property
    def longest(self) -> int:
        return int(max(self._lengths.max(initial=0), self._held_out_lengths.max(initial=0)))

    def training_pass(self, examples: int, packed: bool) -> Pass:
        return _largest(self._batches, examples, packed, self.train.trained_share)

    def scoring_pass(self, examples: int, packed: bool) -> Pass | None:
        if not self.held_out or not len(self._held_out_lengths):
            return None
        return _largest(self._held_out_lengths[None], examples, packed, self.held_out.trained_share)
