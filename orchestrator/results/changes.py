"""The rows that one candidate answers better or worse than another."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from engine.protocol import Answer
from orchestrator.metrics.labels import class_values
from orchestrator.metrics.scoring import MetricError, are_labels, score_of
from orchestrator.metrics.structured import field_scores
from orchestrator.metrics.table import Metric


@dataclass(frozen=True)
class ChangedRow:
    prompt: str
    reference: str
    before: str
    """The rival's answer."""
    after: str


@dataclass(frozen=True)
class Part:
    """One class or JSON field: how many references have it, and in how many rows it became right or wrong."""

    name: str
    rows: int
    fixed: int
    broke: int


@dataclass(frozen=True)
class Changes:
    name: str
    rival: str
    fixed: Sequence[ChangedRow]
    broke: Sequence[ChangedRow]
    """This list and `fixed` both begin with the largest change."""
    by: Literal["class", "field"] | None = None
    parts: Sequence[Part] = ()
    """The classes or fields, beginning with the one that lost the most."""

    def public(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "rival": self.rival,
            "fixed": len(self.fixed),
            "broke": len(self.broke),
            "by": self.by,
            "parts": [asdict(part) for part in self.parts],
            "fixed_rows": [asdict(row) for row in self.fixed],
            "broke_rows": [asdict(row) for row in self.broke],
        }


def find_changes(metric: Metric, name: str, own: Sequence[Answer], rival: str, theirs: Sequence[Answer]) -> Changes:
    """A row is fixed if its own score is better than the rival's, and broken if it is worse."""
    gains = [before - after for before, after in zip(_costs(metric, theirs), _costs(metric, own), strict=True)]
    by_size = sorted((at for at, gain in enumerate(gains) if abs(gain) > 0), key=lambda at: -abs(gains[at]))
    rows = {at: ChangedRow(own[at].prompt, own[at].reference, theirs[at].answer, own[at].answer) for at in by_size}
    by: Literal["class", "field"] | None = None
    outcomes: list[tuple[str, bool, float]] = []
    if metric.name in ("json_f1", "json_exact"):
        by = "field"
        outcomes = [outcome for pair in zip(own, theirs, strict=True) for outcome in _field_outcomes(*pair)]
    elif are_labels([answer.reference for answer in own], [metric]):
        by = "class"
        outcomes = [(answer.reference.strip(), True, gain) for answer, gain in zip(own, gains, strict=True)]
    return Changes(
        name=name,
        rival=rival,
        fixed=[row for at, row in rows.items() if gains[at] > 0],
        broke=[row for at, row in rows.items() if gains[at] < 0],
        by=by,
        parts=_parts(outcomes),
    )


def _costs(metric: Metric, answers: Sequence[Answer]) -> list[float]:
    """Return each answer's own score, signed so that lower is better. NaN where it has none."""
    if metric.takes_labels:
        return [float(given != right) for given, right in class_values(answers)]
    costs = []
    for answer in answers:
        try:
            costs.append(metric.cost(score_of(metric, [answer])))
        except MetricError:  # not every function can score a single answer
            costs.append(math.nan)
    return costs


def _field_outcomes(own: Answer, theirs: Answer) -> list[tuple[str, bool, float]]:
    """Return each field's name, whether the reference has it, and the gain in its F1."""
    after, before = ({score.field: score for score in field_scores([one])} for one in (own, theirs))
    outcomes = []
    for name, score in (before | after).items():
        # A field that is in neither the reference nor the answer was rightly left out.
        gain = (after[name].f1 if name in after else 1) - (before[name].f1 if name in before else 1)
        outcomes.append((name, score.references > 0, gain))
    return outcomes


def _parts(outcomes: Sequence[tuple[str, bool, float]]) -> list[Part]:
    rows = Counter(name for name, is_in_reference, _ in outcomes if is_in_reference)
    fixed = Counter(name for name, _, gain in outcomes if gain > 0)
    broke = Counter(name for name, _, gain in outcomes if gain < 0)
    parts = [Part(name, rows[name], fixed[name], broke[name]) for name in rows | fixed | broke]
    return sorted(parts, key=lambda part: (not part.rows, part.fixed - part.broke, part.name))
