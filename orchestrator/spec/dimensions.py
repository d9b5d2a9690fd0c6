"""Reads the entries of `space` and `search.start_with`, each on its own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from engine.config import EXCLUSIVE
from orchestrator.spec.document import Node
from orchestrator.spec.problems import Place, Problems, suggestion
from orchestrator.spec.settings import (
    FIELDS,
    SECTIONS,
    Schema,
    alternatives,
    is_argument,
    is_setting,
    schema_of,
    unknown_key,
    why_unsweepable,
)
from orchestrator.spec.space import Dimension, distinct
from orchestrator.spec.values import INVALID, read_setting, read_value

MAX_CHOICES = 200
MAX_CASES = 50
_CASE_KEYS = ("low", "high", "log", "step", "choices", "when")
_OTHER_NAMES = {"min": "low", "max": "high", "values": "choices", "if": "when"}
_GROUPS = {*SECTIONS, "args", "space", "space.args", *(f"space.{section}" for section in SECTIONS)}

Case = tuple[Dimension, Place]


def dotted(node: Node, problems: Problems, prefix: str = "") -> dict[str, Node]:
    """Return the entries of a mapping under their dotted keys, whether it writes them dotted or in sections."""
    found: dict[str, Node] = {}
    for key, item in _entries(node, problems, prefix):
        if key in found:
            problems.add(item.place, key, f"given twice; the first is at {found[key].place}")
        found[key] = item
    return found


def _entries(node: Node, problems: Problems, prefix: str) -> Iterator[tuple[str, Node]]:
    if isinstance(node.value, dict):
        for name, item in node.value.items():
            key = f"{prefix}.{name}" if prefix else name
            yield from _entries(item, problems, key) if key in _GROUPS else [(key, item)]
    elif not node.is_null:
        example = next((key.partition(".")[2] for key in FIELDS if key.startswith(f"{prefix}.")), "model.name")
        problems.add(node.place, prefix, f"must be a mapping of settings, such as {{{example}: ...}}, not {node}")


def sweepable(key: str, node: Node, problems: Problems, label: str) -> bool:
    if not is_setting(key):
        problems.add(node.place, label, unknown_key(key))
    elif reason := why_unsweepable(key):
        problems.add(node.place, label, f"cannot differ between trials, since {reason}; run a sweep for each value")
    else:
        return True
    return False


def read_cases(key: str, node: Node, problems: Problems) -> list[Case]:
    """Return the dimensions of one key; none if anything about them is wrong."""
    label = f"space.{key}"
    before = len(problems)
    if not sweepable(key, node, problems, label):
        return []
    cases = [node]
    if isinstance(node.value, list) and any(isinstance(item.value, dict) for item in node.value):
        cases = node.value
    if len(cases) > MAX_CASES:
        problems.add(node.place, label, f"more than the limit of {MAX_CASES} cases")
        return []
    read = [(_case(key, case, problems, label), case.place) for case in cases]
    return read if len(problems) == before else []


def _case(key: str, node: Node, problems: Problems, label: str) -> Dimension:
    if not isinstance(node.value, dict):
        return Dimension(key, _choices(key, node, problems, label))
    items = node.value
    unknown = [name for name in items if name not in _CASE_KEYS]
    for name in unknown:
        advice = suggestion(_OTHER_NAMES.get(name, name), _CASE_KEYS)
        problems.add(items[name].place, f"{label}.{name}", f"not a key of a range; {advice}")
    when = _conditions(items["when"], problems, f"{label}.when") if "when" in items else {}
    if "choices" in items:
        extra = [name for name in _CASE_KEYS[:4] if name in items]
        if extra:
            problems.add(node.place, label, f"has both choices and {extra[0]}; give choices or a range")
        return Dimension(key, _choices(key, items["choices"], problems, label), when=when)
    if "low" in items and "high" in items:
        return replace(_range(key, items, node.place, problems, label), when=when)
    if not unknown:
        problems.add(node.place, label, "needs low and high, or choices")
    return Dimension(key)


def _choices(key: str, node: Node, problems: Problems, label: str) -> tuple[Any, ...]:
    if not isinstance(node.value, list):
        problems.add(node.place, label, f"must be a list of choices, or a range with low and high, not {node}")
        return ()
    if not 0 < len(node.value) <= MAX_CHOICES:
        if node.value:
            reason = f"more than the limit of {MAX_CHOICES} choices"
        else:
            reason = "the list of choices is empty"
        problems.add(node.place, label, reason)
        return ()
    if _is_one_value(key, node):
        problems.add(node.place, label, "each choice is all, attention, mlp or a list of its own: [[a, b], [a], all]")
        return ()
    return tuple(distinct(read_setting(key, item, problems, label) for item in node.value))


def _is_one_value(key: str, node: Node) -> bool:
    """Return whether this list is one value of a setting that takes lists, and not a list of its values."""
    if is_argument(key) or not isinstance(node.value, list) or read_setting(key, node, Problems()) is INVALID:
        return False
    return all(read_setting(key, item, Problems()) is INVALID for item in node.value)


def _range(key: str, items: dict[str, Node], place: Place, problems: Problems, label: str) -> Dimension:
    form: Schema | None
    if is_argument(key):
        bounds = (read_setting(key, items[name], problems) for name in ("low", "high", "step") if name in items)
        form = {"type": "integer" if all(isinstance(bound, int) for bound in bounds) else "number"}
    else:
        form = next((form for form in alternatives(schema_of(key)) if form["type"] in ("integer", "number")), None)
    if form is None:
        problems.add(place, label, "is not a number, so it has no range; list its choices")
        return Dimension(key)
    schemas = {"low": form, "high": form, "log": {"type": "boolean"}}
    schemas["step"] = {"type": form["type"], "exclusiveMinimum": 0}
    read = {n: read_value(schema, items[n], problems, f"{label}.{n}") for n, schema in schemas.items() if n in items}
    if INVALID in read.values():
        return Dimension(key)
    case = Dimension(key, integer=form["type"] == "integer", **read)
    faults = (
        (case.low > case.high, f"the range is empty: low ({case.low}) is above high ({case.high})"),
        (case.log and case.low <= 0, "a log range needs low above 0"),
        (case.log and case.step is not None, "a range takes log or step, not both; list the choices instead"),
        (case.low < case.high and case.size == 1, f"the step ({case.step}) is larger than the range"),
    )
    for found, reason in faults:
        if found:
            problems.add(place, label, reason)
    if case.step and case.size:
        return replace(case, high=case.value_at(case.size - 1))
    return case


def _conditions(node: Node, problems: Problems, label: str) -> dict[str, list[Any]]:
    when = {}
    for key, item in dotted(node, problems).items():
        if not is_setting(key):
            problems.add(item.place, f"{label}.{key}", unknown_key(key))
        elif key.startswith(("name", "search.", "baseline.", "judge.", "tracking.")):
            problems.add(item.place, f"{label}.{key}", "a condition can depend only on a setting of the trial")
        else:
            several = item if isinstance(item.value, list) and not _is_one_value(key, item) else None
            when[key] = list(_choices(key, several or Node([item], item.place), problems, f"{label}.{key}"))
    return when


def written(cases: Iterable[Dimension]) -> Any:
    """Return the JSON value that `read_cases` reads as these."""
    forms = []
    for case in cases:
        values = {name: getattr(case, name) for name in _CASE_KEYS} | {"choices": list(case.choices or ())}
        forms.append({name: value for name, value in values.items() if value or type(value) in (int, float)})
    if len(forms) > 1:
        return forms
    if forms[0].keys() == {"choices"}:
        return forms[0]["choices"]
    return forms[0]


def read_start_with(node: Node, problems: Problems) -> list[dict[str, Any]]:
    entries = []
    for item in node.value if isinstance(node.value, list) else [] if node.is_null else [node]:
        if not isinstance(item.value, dict) or not item.value:
            problems.add(item.place, "search.start_with", f"an entry looks like {{adapter.rank: 16}}, not {item}")
            continue
        entry = {
            key: read_setting(key, value, problems, f"search.start_with.{key}")
            for key, value in dotted(item, problems).items()
            if sweepable(key, value, problems, f"search.start_with.{key}")
        }
        entry = {key: value for key, value in entry.items() if value is not INVALID}
        refuse_both(entry, dict.fromkeys(entry, item.place), problems)
        entries.append(entry)
    return entries


def refuse_both(values: dict[str, Any], places: dict[str, Place], problems: Problems) -> None:
    for key, other in EXCLUSIVE.items():
        if key < other and values.get(key) is not None and values.get(other) is not None:
            problems.add(max(places[key], places[other]), key, f"set {other} or {key}, not both")
