"""How many tokens a trial puts through the model, worked out from the examples' lengths."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from engine.config import Takes, TrialConfig
from engine.data.batches import Order, split
from engine.data.cutting import lay_out
from engine.data.micro_batches import BatchLimit, alike_in_length, first_fit
from engine.data.sides import taken
from engine.facts import Lengths, ModelFacts
from engine.planning.sizes import generation_limit, scoring_limit, training_limit
from engine.protocol import Plan

_SIMULATED_EXAMPLES = 20_000
_GROUPED_EXAMPLES = 2_000
# A shared prefix shorter than this many tokens, or this share of an example, saves less than sharing it costs.
_FEWEST_SHARED = 16
_LEAST_SHARED = 0.04


@dataclass(frozen=True)
class Pass:
    tokens: int
    labelled: int
    longest: int
    repeated: int = 0
    """The tokens of shared prefixes that are not in `tokens`. Only attention takes them again, as keys and values."""


@dataclass(frozen=True)
class Passes:
    """The average number of micro-batches in a step, and of tokens in each."""

    a_step: float
    tokens: float


def _cut(sample: Lengths, cutoff: int, takes: Takes) -> np.ndarray:
    """Return each example's length, that of its rejected side, and how many tokens the two share."""
    lengths = np.array(sample.lengths, int)
    floors = np.array(sample.floors, int)
    plain = np.array(sample.plain, bool)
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


def _commons(rows: np.ndarray, sample: Lengths, cutoff: int) -> np.ndarray:
    """Return how much of the prefix that all examples share each is sure to keep. A cut one may keep none."""
    lengths = rows[..., 0]
    return np.minimum(lengths - 1, np.where(rows[..., :2].max(-1) < cutoff, sample.common, 0)).clip(0)


def _largest(batches: np.ndarray, size: int, plan: Plan) -> Pass:
    """Return the costliest micro-batch when each row of examples is taken `size` at a time.

    All of its tokens are counted as `labelled`.
    """
    groups = np.pad(batches, ((0, 0), (0, -batches.shape[1] % size), (0, 0))).reshape(-1, size, 4)
    sequences = groups[:, :, :2].reshape(len(groups), -1)
    commons = groups[:, :, 3]
    real = sequences.sum(1)
    tokens = real if plan.packed else sequences.max(1) * (sequences > 0).sum(1)
    repeated = (groups[:, :, 2].sum(1) + commons.sum(1) - commons.max(1)) * plan.shared
    most = np.argmax(tokens - repeated)
    return Pass(int(tokens[most] - repeated[most]), int(real.max()), int(sequences.max()), int(repeated[most]))


def _fullest(batches: np.ndarray, room: BatchLimit, plan: Plan, sample: Lengths) -> Pass:
    found = _largest(batches, room.examples, plan)
    if room.tokens and room.tokens < found.tokens:  # then it lies between that and the costliest example alone
        alone = _largest(batches, 1, plan)
        tokens = max(room.tokens, alone.tokens)
        ends = (alone.tokens, found.tokens)
        labelled = int(np.interp(tokens, ends, (alone.labelled, found.labelled)))
        found = Pass(tokens, labelled, found.longest, int(np.interp(tokens, ends, (alone.repeated, found.repeated))))
    return replace(found, labelled=max(1, int(found.labelled * sample.trained_share)))


def _rows(sample: Lengths, cutoff: int, takes: Takes) -> np.ndarray:
    """Return the columns of `_cut`, and then `_commons`."""
    rows = _cut(sample, cutoff, takes)
    return np.column_stack([rows, _commons(rows, sample, cutoff)])


@dataclass(frozen=True)
class Workload:
    config: TrialConfig
    facts: ModelFacts
    train: Lengths
    held_out: Lengths | None
    mixed_share: float = 0
    """The share of `train` that is from `data.mix`, which may be more than this trial's."""

    @cached_property
    def _lengths(self) -> np.ndarray:
        return _rows(self.train, self.config.data.cutoff_len, self.config.train.takes)

    @cached_property
    def _held_out_lengths(self) -> np.ndarray:
        cutoff = self.config.data.eval_cutoff
        if self.held_out:
            return _rows(self.held_out, cutoff, "all")
        return np.zeros((0, 4), int)

    @property
    def examples(self) -> int:
        records = self.train.total * (1 - self.mixed_share)
        if not any(self.train.plain):
            records = min(records, self.config.data.max_train_examples or records)
        records /= 1 - sum(self.config.data.shares.values())
        return round(len(self._lengths) * records / len(self.train.lengths))

    @property
    def steps(self) -> int:
        return self.config.train.total_steps(self.examples)

    @cached_property
    def _batches(self) -> np.ndarray:
        """The trial's own batches when all lengths are known, and ones like them otherwise."""
        size = self.config.train.batch_size
        if not len(self._lengths):
            return np.tile([1, 0, 0, 0], (1, size, 1))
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

    def sharing_pays(self, examples: int) -> bool:
        """Return whether sharing prefixes pays in passes of this many examples."""
        paired = self._lengths[:, 2].any()
        alike = self.train.alike
        return bool(
            paired or (examples > 1 and alike >= max(_FEWEST_SHARED, _LEAST_SHARED * self._batches[..., 0].mean()))
        )

    def training_pass(self, plan: Plan) -> Pass:
        return _fullest(self._batches, training_limit(plan), plan, self.train)

    def examples_that_fit(self, plan: Plan) -> int:
        """Return the largest fixed number of examples a pass that takes no more tokens than this plan does."""
        sizes = range(2, plan.micro_batch_size + 1)
        most = self.training_pass(plan).tokens
        return 1 + bisect_left(sizes, True, key=lambda size: _largest(self._batches, size, plan).tokens > most)

    def scoring_pass(self, plan: Plan, backend: str) -> Pass | None:
        if not self.held_out or not len(self._held_out_lengths):
            return None
        longest_first = self._held_out_lengths[np.argsort(-self._held_out_lengths[:, :2].sum(1))]
        return _fullest(longest_first[None], scoring_limit(plan, backend), plan, self.held_out)

    def answering_tokens(self, plan: Plan) -> int:
        """Return the tokens whose keys and values are kept during generation, if every answer runs to its limit."""
        generation = self.config.generation
        rows = self._held_out_lengths
        room = generation_limit(plan)
        if not generation.examples or not self.held_out or not len(rows):
            return 0
        common = int(rows[:, 3].min()) * plan.packed
        own = max(1, int(rows[:, 0].max() * (1 - self.held_out.trained_share)) - common) + generation.limit
        together = common + own * min(generation.examples, len(rows), room.examples)
        return max(common + own, min(together, room.tokens or together))

    def passes(self, plan: Plan) -> Passes:
        found = []
        room = training_limit(plan)
        steps = self._batches[: max(1, _GROUPED_EXAMPLES // self.config.train.batch_size)]
        for rows in steps:
            common = rows[:, 3].min() * plan.shared
            sizes = rows[:, :2].sum(1) - rows[:, 2] * plan.shared
            widths = rows[:, :2].max(1)
            sides = (rows[:, :2] > 0).sum(1)
            groups: list[list[int]]
            if not room.tokens:
                groups = list(map(list, split(range(len(rows)), room.examples)))
            elif plan.packed:
                order = np.arange(len(rows)) if plan.shared else np.argsort(-sizes)
                groups = [order[own].tolist() for own in first_fit(sizes[order].tolist(), [common] * len(rows), room)]
            else:
                groups = alike_in_length(widths.tolist(), room, sides.tolist())
            for own in groups:
                packed = sizes[own].sum() - common * (len(own) - 1)
                found.append(packed if plan.packed else widths[own].max() * sides[own].sum())
        return Passes(len(found) / len(steps), float(np.mean(found)))
