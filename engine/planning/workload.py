"""How many tokens a trial puts through the model, worked out from the examples' lengths."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.config import Takes, TrialConfig
from engine.data.batches import Order
from engine.data.cutting import lay_out
from engine.data.sides import taken
from engine.facts import Lengths, ModelFacts

_SIMULATED_EXAMPLES = 20_000


@dataclass(frozen=True)
class Pass:
    tokens: int
    labelled: int
    longest: int
    repeated: int = 0
    """Beside `tokens`: those of shared prompts, which only attention takes again."""


def _cut(sample: Lengths, cutoff: int, takes: Takes) -> np.ndarray:
    """For each example: its length, that of its rejected side, and how many tokens the two share."""
    lengths, floors, plain = np.array(sample.lengths, int), np.array(sample.floors, int), np.array(sample.plain, bool)
    if not sample.rejected:
        return np.pad(lay_out(lengths, floors, plain, cutoff).lengths[:, None], ((0, 0), (0, 2)))
    wanted = taken(takes, np.array(sample.bad), np.array(sample.rejected))
    rows = np.array([lengths, sample.rejected, sample.shared]).T[wanted]
    layout = lay_out(rows[:, :2].max(1), floors[wanted], plain[wanted], cutoff)
    rows = rows[layout.records]
    # A prompt that is too long gives way to the longer answer, down to about half of the cutoff.
    dropped = np.minimum(rows[:, :2].max(1) - cutoff, rows[:, 2] - cutoff // 2).clip(0)
    rows = (rows - dropped[:, None]).clip(0, layout.lengths[:, None])
    return rows * [1, 0, 0] if takes == "good" else rows


def _largest(batches: np.ndarray, size: int, packed: bool, shared: bool, sample: Lengths) -> Pass:
    """The costliest pass when each row of examples, as `_cut` gives them, is taken `size` at a time."""
    groups = np.pad(batches, ((0, 0), (0, -batches.shape[1] % size), (0, 0))).reshape(-1, size, 3)
    sequences = groups[:, :, :2].reshape(len(groups), -1)
    real = sequences.sum(1)
    tokens = real if packed else sequences.max(1) * (sequences > 0).sum(1)
    common = np.minimum(groups[:, 1:, 0], min(sample.common, sequences.max() // 2))
    repeated = (groups[:, :, 2].sum(1) + common.sum(1)) * shared
    most = np.argmax(tokens - repeated)
    labelled = max(1, int(real.max() * sample.trained_share))
    return Pass(int(tokens[most] - repeated[most]), labelled, int(sequences.max()), int(repeated[most]))


@dataclass(frozen=True)
class Workload:
    config: TrialConfig
    facts: ModelFacts
    train: Lengths
    held_out: Lengths | None

    @cached_property
    def _lengths(self) -> np.ndarray:
        return _cut(self.train, self.config.data.cutoff_len, self.config.train.takes)

    @cached_property
    def _held_out_lengths(self) -> np.ndarray:
        cutoff = self.config.data.eval_cutoff_len or self.config.data.cutoff_len
        return _cut(self.held_out, cutoff, "all") if self.held_out else np.zeros((0, 3), int)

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
            return np.tile([1, 0, 0], (1, size, 1))
        order = Order(len(self._lengths), size, self.config.seed)
        steps = min(self.steps, max(1, _SIMULATED_EXAMPLES // size))
        return self._lengths[[order.batch(step) for step in range(1, steps + 1)]]

    @property
    def step_tokens(self) -> float:
        return float(self._batches[:, :, :2].sum((1, 2)).mean())

    @property
    def train_tokens(self) -> int:
        return round(self.step_tokens * self.steps)

    @property
    def eval_tokens(self) -> int:
        if not self.held_out:
            return 0
        once = self._held_out_lengths[:, :2].sum() * self.held_out.total / len(self.held_out.lengths)
        return round(once * len(self.config.train.eval_steps(self.steps)))

    @property
    def longest(self) -> int:
        return int(max(self._lengths.max(initial=0), self._held_out_lengths.max(initial=0)))

    def training_pass(self, examples: int, packed: bool, shared: bool = False) -> Pass:
        return _largest(self._batches, examples, packed, shared, self.train)

    def scoring_pass(self, examples: int, packed: bool, shared: bool = False) -> Pass | None:
        if not self.held_out or not len(self._held_out_lengths):
            return None
        return _largest(self._held_out_lengths[None], examples, packed, shared, self.held_out)
