"""The words with which a search that stops by itself says why, and what it did not try."""

from collections.abc import Sequence
from typing import Any

from engine.units import counted
from orchestrator.search.bracketing import DOWN, UP, Bracket
from orchestrator.search.points import Points
from orchestrator.search.standing import Configuration
from orchestrator.spec.space import among, distinct
from orchestrator.spec.writing import short
from orchestrator.tracking.withholding import shared_params

_LONGEST_LIST = 60


def _listed(key: str, values: list[Any]) -> str:
    """List the values, or only count them if they are long or secret. A tracking server gets the conclusion."""
    named = ", ".join(map(short, values))
    if len(named) > _LONGEST_LIST or any(shared_params({key: value}) != {key: value} for value in values):
        return f"{counted(len(values), 'value')} of {key}"
    return f"{key} {named}"


def _about_learning_rate(bracket: Bracket, key: str) -> str:
    best = f"{key} {short(bracket.learning_rate)}"
    lower = bracket.neighbour(DOWN)
    higher = bracket.neighbour(UP)
    if lower and higher:
        return f"{best} was not beaten by {short(lower)} or {short(higher)}"
    if lower:
        return f"{best} did best, at the top of its range"
    if higher:
        return f"{best} did best, at the bottom of its range"
    return f"{best} has no neighbour in its range"


def _not_tried(runs: Sequence[Configuration], points: Points) -> tuple[list[str], list[str]]:
    """Return the values that had only short runs, and those that had none."""
    only_short = []
    never = []
    for key in points.space.keys:
        if key == "seed":
            continue
        tried = distinct(run.params[key] for run in runs if key in run.params)
        in_whole_runs = [run.params[key] for run in runs if key in run.params and run.is_whole]
        screened = [value for value in tried if not among(value, in_whole_runs)]
        if screened and key != points.key:
            only_short.append(_listed(key, screened))
        cases = points.space.cases(key)
        choices = distinct(choice for case in cases for choice in case.choices or () if not among(choice, tried))
        if choices:
            never.append(_listed(key, choices))
        elif any(not case.choices and (case.size is None or case.size > len(tried)) for case in cases):
            never.append(f"other values of {key}")
    return only_short, never


def conclusion(
    best: Configuration | None, bracket: Bracket | None, runs: Sequence[Configuration], points: Points
) -> str:
    if not best:
        return f"The search stopped, since none of its {len(runs)} configurations completed."
    others = set(points.space.keys) - {"seed"}
    reasons = []
    if bracket:
        reasons.append(_about_learning_rate(bracket, points.key))
        others.remove(points.key)
    if others:
        reasons.append(f"no {'other ' if bracket else 'change of one '}setting promises more than the noise")
    sentences = [f"The search is done: {', and '.join(reasons)}."]
    only_short, never = _not_tried(runs, points)
    if len(others) + bool(bracket) > 1 and len(runs) != points.space.size:
        never.append("most combinations of settings")
    if only_short:
        sentences.append(f"Tried only in short runs: {'; '.join(only_short)}.")
    if never:
        sentences.append(f"Not tried: {'; '.join(never)}. Set search.trials to search on.")
    return " ".join(sentences)
