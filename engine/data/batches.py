"""Which examples a step takes, and how they are laid out for one forward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from engine.data.cutting import Example
from engine.data.sides import by_start

IGNORED = -1
ROUNDED_LENGTH = 64
T = TypeVar("T")


class Order:
    """The order of the training examples, in which any step's batch can be found without the earlier ones.

    Each epoch is a fresh shuffle, and a batch runs on into the next epoch.
    """

    def __init__(self, examples: int, batch_size: int, seed: int) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seed = seed
        self._epoch = -1
        self._shuffle = np.zeros(0, int)

    def batch(self, step: int) -> list[int]:
        """Return the indices of this step's examples. Steps count from 1."""
        indices = []
        for position in range((step - 1) * self._batch_size, step * self._batch_size):
            epoch, at = divmod(position, self._examples)
            if epoch != self._epoch:
                self._epoch = epoch
                self._shuffle = np.random.default_rng([self._seed, epoch]).permutation(self._examples)
            indices.append(int(self._shuffle[at]))
        return indices


def split(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(frozen=True)
class Batch:
    ids: np.ndarray
    """Rows of tokens."""
    predicting: np.ndarray
    """Where, in the flattened rows, the next token is trained."""
    targets: np.ndarray
    """The token to predict at each place in `predicting`, or `IGNORED` for padding."""
    answers: np.ndarray
    """Which answer each target belongs to, as an index into the flattened `tokens`."""
    tokens: np.ndarray
    """The number of trained tokens in each answer, as `labelled_tokens` gives them."""
    positions: np.ndarray | None = None
    bounds: np.ndarray | None = None
    """When packed into one row: where each sequence starts, then the row's end."""
    spread: np.ndarray | None = None
    """When the row holds shared prefixes only once: the index in it of every token of every whole sequence."""
    spread_bounds: np.ndarray | None = None
    """Where each sequence starts in `spread`, then its end."""


def _sequences(examples: Sequence[Example]) -> list[Example]:
    """Return the examples' token sequences. A pair has two."""
    return [side for example in examples for side in example.sides if side]


def labelled_tokens(examples: Iterable[Example]) -> np.ndarray:
    """Count the trained tokens in each example's `GOOD` and `BAD` answer: 0 if it has no such answer."""
    return np.array([[len(side.predicting) if side else 0 for side in e.sides] for e in examples], np.float32)


def _labels(
    examples: Sequence[Example], starts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    sequences = _sequences(examples)
    tokens = labelled_tokens(examples)
    predicting = [sequence.predicting for sequence in sequences]
    return (
        np.concatenate([at + start for at, start in zip(predicting, starts, strict=False)]),
        np.concatenate([s.ids[at + 1] for at, s in zip(predicting, sequences, strict=True)]).astype(np.int64),
        np.repeat(np.arange(tokens.size), tokens.ravel().astype(int)),
        tokens,
    )


def fixed_size(tokens: int, least: int = 128) -> int:
    """Round up to one of a few sizes: multiples of `least`, or four sizes to each doubling where that is coarser."""
    step = max(least, 2 ** (tokens.bit_length() - 1) // 4)
    return -(-tokens // step) * step


def _fill_labels(batch: Batch) -> Batch:
    unlabelled = (0, -len(batch.targets) % max(1, batch.ids.size // 4))
    return replace(
        batch,
        predicting=np.pad(batch.predicting, unlabelled),
        targets=np.pad(batch.targets, unlabelled, constant_values=IGNORED),
        answers=np.pad(batch.answers, unlabelled),
    )


def pad(examples: Sequence[Example], round_up_to: float = 0) -> Batch:
    """Pad on the right, where no real token of a causal model looks, so no attention mask is needed.

    The width is one of a few sizes, as long as that is no more than `round_up_to`.
    """
    sequences = _sequences(examples)
    longest = max(map(len, sequences))
    width = int(max(longest, min(fixed_size(longest, ROUNDED_LENGTH), round_up_to)))
    ids = np.stack([np.pad(sequence.ids, (0, width - len(sequence)), mode="edge") for sequence in sequences])
    batch = Batch(ids.astype(np.int64), *_labels(examples, range(0, ids.size, width)))
    return _fill_labels(batch) if round_up_to else batch


def _bounds(lengths: Iterable[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def pack(examples: Sequence[Example]) -> Batch:
    sequences = _sequences(examples)
    bounds = _bounds(map(len, sequences))
    predicting, targets, answers, tokens = _labels(examples, bounds.tolist())
    ids = np.concatenate([sequence.ids for sequence in sequences]).astype(np.int64)
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
    return Batch(ids[None], predicting, targets, answers, tokens, positions[None], bounds)


def share(examples: Sequence[Example]) -> Batch:
    """Pack the sequences in the order of `by_start`, each without the prefix that it shares with the one before.

    A causal model computes the same for a system prompt, or a pair's prompt, in every sequence that begins with it.
    Only attention needs the prefix again for each sequence, as keys and values.
    """
    batch = pack(examples)
    sequences = _sequences(examples)
    order, commons = by_start(sequences)
    bounds = _bounds(len(sequences[at]) - common for at, common in zip(order, commons, strict=True))
    places = {}
    last = np.zeros(0, int)
    for at, common, start, end in zip(order, commons, bounds, bounds[1:], strict=False):
        places[at] = last = np.concatenate([last[:common], np.arange(start, end)])
    place = np.concatenate([places[at] for at in range(len(sequences))])
    ids, positions = np.zeros((2, 1, bounds[-1]), np.int64)
    ids[:, place] = batch.ids
    positions[:, place] = batch.positions
    return replace(
        batch,
        ids=ids,
        predicting=place[batch.predicting],
        positions=positions,
        bounds=bounds,
        spread=np.concatenate(list(places.values())),
        spread_bounds=_bounds(map(len, places.values())),
    )


def fill(batch: Batch, examples: int) -> Batch:
    """Grow a packed batch of at most this many examples to a fixed size, with one unlabelled filler example."""
    assert batch.positions is not None and batch.bounds is not None
    real = batch.ids.size
    # The spare keys belong to the filler, so it needs at least one token of its own.
    size = fixed_size(real + (batch.spread is not None))
    extra = ((0, 0), (0, size - real))
    unused = (0, examples * (2 if batch.tokens.all(1).any() else 1) + 2 - len(batch.bounds))
    batch = replace(
        batch,
        ids=np.pad(batch.ids, extra, mode="edge"),
        positions=np.pad(batch.positions, extra),
        tokens=np.pad(batch.tokens, ((0, examples - len(batch.tokens)), (0, 0))),
        bounds=np.pad(batch.bounds, unused, constant_values=size),
    )
    if batch.spread is not None and batch.spread_bounds is not None:
        keys = size * -(-(len(batch.spread) + size - real) // size)
        batch = replace(
            batch,
            spread=np.pad(batch.spread, (0, keys - len(batch.spread)), constant_values=size - 1),
            spread_bounds=np.pad(batch.spread_bounds, unused, constant_values=keys),
        )
    return _fill_labels(batch)
