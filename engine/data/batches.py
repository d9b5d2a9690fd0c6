"""Which examples a step takes, and how they are laid out for one forward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from engine.data.cutting import Example
from engine.data.sides import common_start

IGNORED = -1
T = TypeVar("T")


class Order:
    """Each epoch is a fresh shuffle, and a batch runs on into the next epoch. A step's batch needs no earlier step."""

    def __init__(self, examples: int, batch_size: int, seed: int) -> None:
        self._examples, self._batch_size, self._seed = examples, batch_size, seed
        self._epoch, self._shuffle = -1, np.zeros(0, int)

    def batch(self, step: int) -> list[int]:
        """Steps count from 1."""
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
    """Those next tokens; `IGNORED` for filler."""
    answers: np.ndarray
    """Which answer each target belongs to, as an index into the flattened `tokens`."""
    tokens: np.ndarray
    """As `labelled_tokens` gives them."""
    positions: np.ndarray | None = None
    bounds: np.ndarray | None = None
    """When packed into one row: where each sequence starts, then the row's end."""
    spread: np.ndarray | None = None
    """When common starts are left out of the row: where in it each token of the packed sequences is found."""
    firsts: np.ndarray | None = None
    """The other way: where each of the row's tokens first comes in the packed sequences, which `bounds` describes."""


def _sequences(examples: Sequence[Example]) -> list[Example]:
    """A pair has two."""
    return [side for example in examples for side in example.sides if side]


def labelled_tokens(examples: Iterable[Example]) -> np.ndarray:
    """How many each example's `GOOD` and `BAD` answer have: 0 if it has no such answer."""
    return np.array([[len(side.predicting) if side else 0 for side in e.sides] for e in examples], np.float32)


def _labels(
    examples: Sequence[Example], starts: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    sequences, tokens = _sequences(examples), labelled_tokens(examples)
    predicting = [sequence.predicting for sequence in sequences]
    return (
        np.concatenate([at + start for at, start in zip(predicting, starts, strict=False)]),
        np.concatenate([s.ids[at + 1] for at, s in zip(predicting, sequences, strict=True)]).astype(np.int64),
        np.repeat(np.arange(tokens.size), tokens.ravel().astype(int)),
        tokens,
    )


def pad(examples: Sequence[Example]) -> Batch:
    """Pads on the right, where no real token of a causal model looks, so no attention mask is needed."""
    sequences = _sequences(examples)
    width = max(map(len, sequences))
    ids = np.stack([np.pad(sequence.ids, (0, width - len(sequence)), mode="edge") for sequence in sequences])
    return Batch(ids.astype(np.int64), *_labels(examples, range(0, ids.size, width)))


def pack(examples: Sequence[Example]) -> Batch:
    sequences = _sequences(examples)
    bounds = np.cumsum([0, *map(len, sequences)], dtype=np.int32)
    predicting, targets, answers, tokens = _labels(examples, bounds.tolist())
    ids = np.concatenate([sequence.ids for sequence in sequences]).astype(np.int64)
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
    return Batch(ids[None], predicting, targets, answers, tokens, positions[None], bounds)


def share(examples: Sequence[Example]) -> Batch:
    """Packs, less the start that each sequence has in common with the one before: a pair's prompt, a system prompt.

    A causal model computes the same for those tokens in both. Only attention needs to see them in every sequence.
    """
    batch, sequences = pack(examples), _sequences(examples)
    assert batch.positions is not None and batch.bounds is not None
    source = np.arange(batch.ids.size)
    for (before, sequence), (earlier, start) in zip(pairwise(sequences), pairwise(batch.bounds), strict=False):
        common = common_start(before.ids, sequence.ids)
        source[start : start + common] = source[earlier : earlier + common]
    firsts, spread = np.unique(source, return_inverse=True)
    kept = {"ids": batch.ids[:, firsts], "positions": batch.positions[:, firsts]}
    return replace(batch, **kept, predicting=spread[batch.predicting], spread=spread, firsts=firsts)


def fixed_size(tokens: int) -> int:
    """The next of a few sizes: steps of 128 tokens, and from 1,024 on, four to each doubling."""
    step = max(128, 2 ** (tokens.bit_length() - 1) // 4)
    return -(-tokens // step) * step


def fill(batch: Batch, examples: int) -> Batch:
    """Grows a packed batch of at most this many examples to a fixed size, with one unlabelled filler example."""
    assert batch.positions is not None and batch.bounds is not None and batch.spread is None
    size = fixed_size(batch.ids.size)
    extra = ((0, 0), (0, size - batch.ids.size))
    unlabelled = (0, -len(batch.targets) % (size // 4))
    sequences = examples * (2 if batch.tokens.all(1).any() else 1)
    return Batch(
        np.pad(batch.ids, extra, mode="edge"),
        np.pad(batch.predicting, unlabelled),
        np.pad(batch.targets, unlabelled, constant_values=IGNORED),
        np.pad(batch.answers, unlabelled),
        np.pad(batch.tokens, ((0, examples - len(batch.tokens)), (0, 0))),
        np.pad(batch.positions, extra),
        np.pad(batch.bounds, (0, sequences + 2 - len(batch.bounds)), constant_values=size),
    )
