"""A system prompt that tells the model its task, where the answers in a data file show what that is.

It makes a short run learn sooner, and it gives the base model a fair chance as a baseline.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from orchestrator.init.sample import estimated_tokens
from orchestrator.metrics import numbers, structured
from orchestrator.metrics.json_values import parse_json
from orchestrator.metrics.labels import look_like_labels

# Every step and every served request pays for the list. A part of it would mislead, so a longer one is left out whole.
_MOST_LISTED_TOKENS = 256
# Keys that come fewer times than this on average are data, as in a mapping from people's names to their ages.
_USES_OF_A_FIELD = 4


def _listed(lead: str, names: Iterable[str]) -> str | None:
    """Return the sentence that lists the names after `lead`, or None if there are none or it would be too long."""
    names = list(names)
    if any("," in name or len(name.split()) > 3 or name.endswith(".") for name in names):
        listed = "".join(f"\n{name}" for name in names)
    else:
        listed = f" {', '.join(names)}."
    if not names or estimated_tokens(listed) > _MOST_LISTED_TOKENS:
        return None
    return f"{lead}:{listed}"


def _in_order(labels: Iterable[str]) -> list[str]:
    """Sort labels, with 2 before 10."""
    return sorted(set(labels), key=lambda label: (len(label) if label.isdigit() else 0, label.casefold(), label))


def class_instruction(labels: Iterable[str]) -> str:
    return _listed("Answer with one of these labels", _in_order(labels)) or "Answer with only the label."


def task_instruction(metric: str, references: Sequence[str]) -> str | None:
    """Return the instruction for answers that `task_metric` has recognised. Tool calls have their tools' own."""
    if metric == "json_f1":
        return _json_instruction(references)
    if metric == "multilabel_f1":
        return _multilabel_instruction(references)
    if metric == "numeric_match" and all(map(numbers.is_number, references)):
        return "Answer with only a number."
    return None


def _multilabel_instruction(references: Sequence[str]) -> str:
    spellings = {label.casefold(): label for text in references for label in structured.written_labels(text)}
    listed = _listed("Answer with all of these labels that apply", _in_order(spellings.values()))
    return listed or "Answer with only the labels that apply."


def _json_instruction(references: Sequence[str]) -> str:
    values = list(map(parse_json, references))
    listed = None
    if all(isinstance(value, dict) for value in values):
        listed = _listed("Answer with a JSON object. Its possible fields are", _fields(values))
    elif all(isinstance(value, list) for value in values):
        items = [item for value in values for item in value]
        if all(isinstance(item, dict) for item in items):
            listed = _listed("Answer with a JSON list of objects. Their possible fields are", _fields(items))
        elif all(isinstance(item, str) for item in items) and look_like_labels(items):
            listed = _listed("Answer with a JSON list of all of these labels that apply", _in_order(items))
    return listed or "Answer with only JSON."


def _fields(objects: Sequence[dict[str, object]]) -> list[str]:
    """Return the objects' keys in the order in which they first come, or none if the keys are data."""
    uses = Counter(key for one in objects for key in one)
    if uses.total() < min(_USES_OF_A_FIELD, len(objects)) * len(uses):
        return []
    return list(uses)
