"""Which examples a step takes, and how they are laid out for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from engine.data.cutting import Example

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
    positions: np.ndarray | None = None
    bounds: np.ndarray | None = None
    """When packed into one row: where each example starts, then the row's end."""


def _labels(examples: Sequence[Example], starts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    predicting = [example.predicting for example in examples]
    return (
        np.concatenate([at + start for at, start in zip(predicting, starts, strict=False)]),
        np.concatenate([e.ids[at + 1] for at, e in zip(predicting, examples, strict=True)]).astype(np.int64),
    )


def pad(examples: Sequence[Example]) -> Batch:
    """Pads on the right, where no real token of a causal model looks, so no attention mask is needed."""
    width = max(map(len, examples))
    ids = np.stack([np.pad(example.ids, (0, width - len(example)), mode="edge") for example in examples])
    return Batch(ids.astype(np.int64), *_labels(examples, range(0, ids.size, width)))


def pack(examples: Sequence[Example]) -> Batch:
    bounds = np.cumsum([0, *map(len, examples)], dtype=np.int32)
    return Batch(
        np.concatenate([example.ids for example in examples]).astype(np.int64)[None],
        *_labels(examples, bounds.tolist()),
        positions=np.concatenate([np.arange(len(example)) for example in examples])[None],
        bounds=bounds,
    )


def fixed_size(tokens: int) -> int:
    """The next of a few sizes: steps of 128 tokens, and from 1,024 on, four to each doubling."""
    step = max(128, 2 ** (tokens.bit_length() - 1) // 4)
    return -(-tokens // step) * step


def fill(batch: Batch, examples: int) -> Batch:
    """Grows a packed batch of at most this many examples to a fixed size, with one unlabelled filler example."""
    assert batch.positions is not None and batch.bounds is not None
    size = fixed_size(batch.ids.size)
    extra = ((0, 0), (0, size - batch.ids.size))
    unlabelled = (0, -len(batch.targets) % (size // 4))
    return Batch(
        np.pad(batch.ids, extra, mode="edge"),
        np.pad(batch.predicting, unlabelled),
        np.pad(batch.targets, unlabelled, constant_values=IGNORED),
        np.pad(batch.positions, extra),
        np.pad(batch.bounds, (0, examples + 2 - len(batch.bounds)), constant_values=size),
    )
