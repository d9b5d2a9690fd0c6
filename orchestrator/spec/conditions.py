"""Puts the dimensions together as a space: orders them by their conditions, and checks those."""

import graphlib
import itertools
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from engine.config import EXCLUSIVE
from orchestrator.spec.dimensions import Case
from orchestrator.spec.problems import Place, Problems
from orchestrator.spec.space import Dimension, Space, among, distinct

MAX_COMBINATIONS = 5000
_SLOWEST_FIRST = ("model.name", "model.", "adapter.", "")


def build_space(
    cases: Mapping[str, list[Case]],
    settings: dict[str, Any],
    start_with: tuple[dict[str, Any], ...],
    excused: Collection[str],
    problems: Problems,
) -> Space:
    """Order the dimensions by their conditions, and check those.

    Conditions on `excused` keys may name values that never occur: `--set` changed those keys, or they are wrong.
    """
    every = [case for key_cases in cases.values() for case in key_cases]
    order = _ordered(cases, problems)
    if not order or _too_tangled(every, cases, problems):
        return Space((), settings, start_with)
    _refuse_overlaps(every, problems)
    space = Space((), settings, start_with)
    excused = set(excused)
    for key in order:
        kept = [case for case, place in cases[key] if _can_apply(case, place, space, excused, problems)]
        if len(kept) < len(cases[key]):
            excused.add(key)
        space = Space((*space.dimensions, *kept), settings, start_with)
    return space


def _ordered(cases: Mapping[str, list[Case]], problems: Problems) -> list[str]:
    needs = {key: [other for case, _ in cases[key] for other in case.when if other in cases] for key in cases}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        problems.add(cases[cycle[0]][0][1], f"space.{cycle[0]}", f"the conditions form a cycle: {' -> '.join(cycle)}")
        return []
    # In a grid, a key varies as slowly as the slowest key that depends on it.
    own = {key: next(rank for rank, start in enumerate(_SLOWEST_FIRST) if key.startswith(start)) for key in cases}
    ranks = dict(own)
    for key in reversed(order):
        for other in needs[key]:
            ranks[other] = min(ranks[other], ranks[key])
    order = []
    while ready := [key for key in cases if key not in order and set(needs[key]) <= set(order)]:
        order.append(min(ready, key=lambda key: (ranks[key], own[key])))
    return order


def _too_tangled(every: list[Case], swept: Collection[str], problems: Problems) -> bool:
    named = [{repr(value) for case, _ in every for value in case.when.get(key, ())} for key in swept]
    if math.prod(len(values) + 1 for values in named) <= MAX_COMBINATIONS:
        return False
    problems.add(every[0][1], "space", f"its conditions tell apart more than the limit of {MAX_COMBINATIONS:,} cases")
    return True


def _refuse_overlaps(every: list[Case], problems: Problems) -> None:
    for (first, first_place), (second, place) in itertools.combinations(every, 2):
        if first.key not in (second.key, EXCLUSIVE.get(second.key)):
            continue
        shared = first.when.keys() & second.when.keys()
        if not all(any(among(value, second.when[key]) for value in first.when[key]) for key in shared):
            continue
        if first.key == second.key:
            reason = f"this case overlaps the one at {first_place}; give each a `when` that rules out the other"
        else:
            reason = f"cannot be swept together with {first.key}, since setting one clears the other"
        problems.add(place, f"space.{second.key}", reason)


def _can_apply(case: Dimension, place: Place, space: Space, excused: Collection[str], problems: Problems) -> bool:
    possible = True
    for key, named in case.when.items():
        cases = space.cases(key)
        label = f"space.{case.key}.when"
        known = space.extremes(key)
        absent = [value for value in named if not (among(value, known) or any(c.contains(value) for c in cases))]
        possible &= len(absent) < len(named)
        if key in excused:
            continue
        if any(other.size is None for other in cases):
            problems.add(place, label, f"{key} is a continuous range, which never gives one exact value")
        elif absent and cases:
            problems.add(place, label, f"{key} is never {_listed(absent)} in this space")
        elif len(absent) == len(named):
            problems.add(place, label, f"{key} is never {_listed(absent)}: it is not swept, and is {_listed(known)}")
    return possible


def _listed(values: list[Any]) -> str:
    return " or ".join(value if isinstance(value, str) else json.dumps(value) for value in distinct(values)[:10])
