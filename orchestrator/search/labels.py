"""Answers as the labels of classes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from engine.data.conversation import Conversation
from engine.data.labels import Labels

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
        """Each text's place in `names`. One that is no label gets the place after the last."""
        places = (self._exact.get(text.strip(), self._loose.get(_folded(text), len(self.names))) for text in texts)
        return np.fromiter(places, np.intp)


def commonest(references: Sequence[str]) -> str:
    return Counter(text.strip() for text in references).most_common(1)[0][0]


def classes(answers: Sequence[str], references: Sequence[str]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    labels = LabelSet(references)
    return labels.of(answers), labels.of(references)


def _f1_by_class(given: NDArray[np.intp], right: NDArray[np.intp], weights: NDArray[np.intp]) -> NDArray[np.float64]:
    """NaN for a class that no row of any weight has or was given."""
    size = int(max(given.max(), right.max())) + 1
    hits = np.bincount(right, weights * (given == right), size)
    with np.errstate(invalid="ignore"):
        return (2 * hits / (np.bincount(given, weights, size) + np.bincount(right, weights, size)))[np.unique(right)]


def macro_f1(given: NDArray[np.intp], right: NDArray[np.intp], weights: NDArray[np.intp] | None = None) -> float:
    """The mean F1 of the classes in `right`. An answer that is no label only misses its row's class.

    A class that `weights` leave out keeps its score: dropping it would make a constant answer look perfect.
    """
    whole = _f1_by_class(given, right, np.ones_like(right))
    drawn = whole if weights is None else _f1_by_class(given, right, weights)
    return float(np.where(np.isnan(drawn), whole, drawn).mean())


def accuracy(answers: list[str], references: list[str]) -> float:
    return float(np.mean(np.equal(*classes(answers, references))))


def f1(answers: list[str], references: list[str]) -> float:
    return macro_f1(*classes(answers, references))


def are_labels(references: Sequence[str], metrics: Mapping[str, object]) -> bool:
    """They look like labels, or are scored as such."""
    found = Labels()
    for text in references:
        found.add(Conversation([{"role": "assistant", "content": text}]))
    return found.found or any(metric in (accuracy, f1) for metric in metrics.values())
