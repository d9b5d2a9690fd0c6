"""Answers as the labels of classes."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.data.conversation import Conversation
from engine.data.labels import Labels
from engine.protocol import Answer
from engine.scores import Statistic, Weights, ratio

MOST_LABELS = 200


def _folded(text: str) -> str:
    return text.strip().removesuffix(".").removesuffix("。").casefold()


class LabelSet:
    """An answer names a label by its exact text, or else apart from case and a full stop, if only one label fits."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.names = sorted({text.strip() for text in texts})
        self._exact = {name: at for at, name in enumerate(self.names)}
        spellings = Counter(map(_folded, self.names))
        self._loose = {_folded(name): at for name, at in self._exact.items() if spellings[_folded(name)] == 1}

    def of(self, texts: Iterable[str]) -> NDArray[np.intp]:
        """Return each text's place in `names`. One that is no label gets the place after the last."""
        places = (self._exact.get(text.strip(), self._loose.get(_folded(text), len(self.names))) for text in texts)
        return np.fromiter(places, np.intp)


def commonest(references: Sequence[str]) -> str:
    return Counter(text.strip() for text in references).most_common(1)[0][0]


def _f1_by_class(given: NDArray[np.intp], right: NDArray[np.intp], weights: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return each class's F1, or NaN for a class that no row of any weight has or was given."""
    size = int(max(given.max(), right.max())) + 1
    hits = np.bincount(right, weights * (given == right), size)
    with np.errstate(invalid="ignore"):
        return (2 * hits / (np.bincount(given, weights, size) + np.bincount(right, weights, size)))[np.unique(right)]


def class_values(answers: Sequence[Answer]) -> list[list[float]]:
    """Return the number of each answer's class, and of its reference's."""
    labels = LabelSet(answer.reference for answer in answers)
    given = labels.of(answer.answer for answer in answers)
    right = labels.of(answer.reference for answer in answers)
    return np.column_stack([given, right]).tolist()


def accuracy(values: NDArray[np.float64]) -> Statistic:
    return ratio(values[:, 0] == values[:, 1], np.ones(len(values)))


def macro_f1(values: NDArray[np.float64]) -> Statistic:
    """Return the mean F1 of the references' classes. An answer that is no label only misses its row's class.

    A class that a draw leaves out keeps its score: dropping it would make a constant answer look perfect.
    """
    given, right = values.astype(np.intp).T
    whole = _f1_by_class(given, right, np.ones_like(right))

    def statistic(weights: Weights) -> float:
        drawn = _f1_by_class(given, right, weights)
        return float(np.where(np.isnan(drawn), whole, drawn).mean())

    return statistic


def look_like_labels(references: Iterable[str]) -> bool:
    found = Labels()
    for text in references:
        found.add(Conversation([{"role": "assistant", "content": text}]))
    return found.found
