"""`--require`: scores that a result has to reach, for a CI job to pass."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine.errors import InputError, RequirementError

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(r"\s*([^<>=]+?)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*")


@dataclass(frozen=True)
class Requirement:
    metric: str
    sign: str
    bound: float

    def __str__(self) -> str:
        return f"{self.metric}{self.sign}{self.bound:g}"

    def is_met(self, scores: Mapping[str, float]) -> bool:
        return self.metric in scores and _COMPARISONS[self.sign](scores[self.metric], self.bound)


def read_requirements(texts: str | Sequence[str]) -> list[Requirement]:
    requirements = []
    for text in [texts] if isinstance(texts, str) else texts:
        found = _FORM.fullmatch(text)
        if not found:
            raise InputError(
                f"--require: {text!r} is not a metric, a comparison and a number. Write it in quotes, as in 'f1>=0.8'"
            )
        requirements.append(Requirement(found[1], found[2], float(found[3])))
    return requirements


def enforce(requirements: Sequence[Requirement], who: str, scores: Mapping[str, float], result: object) -> None:
    """Raise unless the scores meet every requirement. The error carries the `result`. NaN meets none."""
    for wanted in requirements:
        if wanted.metric not in scores:
            raise InputError(f"--require {wanted}: {who} has no such score. It has {', '.join(scores)}")
    missed = [f"{wanted} (it has {scores[wanted.metric]:.6g})" for wanted in requirements if not wanted.is_met(scores)]
    if missed:
        raise RequirementError(f"{who} misses {' and '.join(missed)}").with_result(result)
