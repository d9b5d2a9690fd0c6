"""Follows the step and epoch of a log's losses, to see where they start again."""

import re
from dataclasses import dataclass

from engine.diagnose.loss_lines import LossLine

_STEP = re.compile(r"\W{0,9}(?:global[_ ])?(?:step|iter(?:ation)?)\W{1,4}(\d{1,12})\b", re.IGNORECASE)
_EPOCH = re.compile(r"(?<![\w/-])epoch\W{1,4}(\d{1,9}(?:\.\d{1,20})?)", re.IGNORECASE)
_EVALUATION = re.compile(r"\b(?:eval|val|test)(?:id|idation|idating|uation|uating|ing)?\b(?!.loss)", re.IGNORECASE)


@dataclass(frozen=True)
class Position:
    epoch: float | None = None
    step: float | None = None
    bar: float | None = None

    def since(self, earlier: "Position", by_bar: bool = False) -> float | None:
        """How far it is ahead. The epoch leads, because many scripts count steps anew in each."""
        pairs = [(self.epoch, earlier.epoch), (self.step, earlier.step), *([(self.bar, earlier.bar)] * by_bar)]
        gaps = [now - then for now, then in pairs if now is not None and then is not None]
        return next(filter(None, gaps), 0.0) if gaps else None


class PositionReader:
    """Scripts often print the step or the epoch on a line before the loss."""

    def __init__(self) -> None:
        self._epoch: float | None = None
        self._step: float | None = None

    def add_text(self, line: str) -> None:
        if epoch := _EPOCH.search(line):
            self._epoch = float(epoch[1])
        if step := _STEP.match(line):
            self._step = float(step[1])

    def of(self, entry: LossLine, line: str) -> Position:
        self.add_text(line)
        step, self._step = self._step, None
        if _EVALUATION.search(line):  # An evaluation counts its own batches.
            return Position()
        return Position(
            self._epoch if entry.epoch is None else entry.epoch,
            step if entry.step is None else entry.step,
            float(entry.bar.partition("/")[0]) if entry.bar else None,
        )


class Progress:
    """One run's first and latest positions."""

    def __init__(self) -> None:
        self._first = self._latest = Position()

    def add(self, position: Position) -> None:
        if position != Position():
            self._first = position if self._first == Position() else self._first
            self._latest = position

    def starts_again(self, position: Position, after_error: bool) -> bool:
        """Ranks log out of order and bars restart each epoch, so without an error only a return to the start counts."""
        ahead, from_start = position.since(self._latest, after_error), position.since(self._first, after_error)
        if ahead is None or from_start is None:
            return False
        return (ahead < 0 or from_start <= 0) if after_error else (ahead < 0 and from_start <= 0)
