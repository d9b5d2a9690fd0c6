"""Which metric fits a set of references. A `why_not_` function gives the reason why one does not, or None."""

from collections import Counter
from collections.abc import Callable, Sequence

from orchestrator.metrics import calls, numbers, structured
from orchestrator.metrics.json_facts import facts_in
from orchestrator.metrics.json_values import NOT_JSON, parse_json
from orchestrator.metrics.labels import look_like_labels
from orchestrator.metrics.text import extract

_FEW_CLASSES = 5
_MOST_SENTENCES = 20
_LONGEST_LABEL_WORDS = 8
# With fewer references, it says nothing that most of them occur only once.
_ENOUGH_TO_REPEAT = 20
_SHOWN_CHARACTERS = 80


def _is_json(text: str) -> bool:
    return isinstance(parse_json(text), dict | list)


def _have_several_labels(references: Sequence[str]) -> bool:
    """Return whether they are lists such as `billing, urgent`, whose labels come in varying company."""
    sets = [frozenset(structured.labels_in(text)) for text in references]
    if 10 * sum(len(labels) > 1 for labels in sets) < len(sets):
        return False
    labels = [label for found in sets for label in found]
    companies = Counter(label for found in set(sets) for label in found)
    return look_like_labels(labels) and 2 * sum(count > 1 for count in companies.values()) > len(companies)


def task_metric(references: Sequence[str]) -> str | None:
    """Return the metric for tool calls, JSON, numbers or several labels, if that is what they are."""
    if not references:
        return None
    if any(map(calls.has_calls, references)):
        return "tool_call_match"
    if all(map(_is_json, references)):
        return "json_f1"
    if all(map(numbers.is_marked, references)):
        return "numeric_match"
    if all(map(numbers.is_number, references)) and len(set(references)) > _FEW_CLASSES:
        return "numeric_match"
    if _have_several_labels(references):
        return "multilabel_f1"
    return None


def _quoted(text: str) -> str:
    """Quote the end of the text, which is where a result stands."""
    text = text.strip()
    return repr(text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}")


def _misses(references: Sequence[str], fits: Callable[[str], bool]) -> str | None:
    missed = [text for text in references if not fits(text)]
    if not missed:
        return None
    return f"{len(missed):,} of the {len(references):,} references, such as {_quoted(missed[0])}"


def why_not_pattern(pattern: str, references: Sequence[str], trained: Sequence[str]) -> str | None:
    missed = _misses(references, lambda text: bool(extract(text, pattern)))
    if not missed:
        return None
    remedy = "Correct the pattern"
    if task_metric(references) == "numeric_match":
        remedy = "numeric_match compares final numbers, and needs no pattern"
    return f"its pattern finds nothing in {missed}. {remedy}"


def why_not_json(references: Sequence[str], trained: Sequence[str]) -> str | None:
    missed = _misses(references, lambda text: parse_json(text) is not NOT_JSON)
    return missed and f"there is no valid JSON in {missed}. Correct those rows, or choose another metric"


def why_not_numbers(references: Sequence[str], trained: Sequence[str]) -> str | None:
    missed = _misses(references, lambda text: numbers.final_number(text) is not None)
    return missed and f"there is no final number in {missed}. Correct those rows, or use exact_match with a pattern"


def why_not_calls(references: Sequence[str], trained: Sequence[str]) -> str | None:
    if any(map(calls.has_calls, references)):
        return None
    return f"none of the {len(references):,} references calls a tool"


def why_not_labels(references: Sequence[str], trained: Sequence[str]) -> str | None:
    """Return why these are not labels. Training answers count too, since a few held-out ones may not repeat."""
    texts = [text.strip() for text in (*references, *trained)]
    counts = Counter(texts)
    fitting = task_metric(texts)
    are_structures = fitting in ("tool_call_match", "multilabel_f1")
    if fitting == "json_f1":
        are_structures = any(len(list(facts_in(parse_json(text)))) > 1 for text in counts)
    rarely_repeat = len(texts) >= _ENOUGH_TO_REPEAT and 2 * sum(count == 1 for count in counts.values()) > len(texts)
    are_long = sum(len(text.split()) > _LONGEST_LABEL_WORDS for text in counts) > _MOST_SENTENCES
    if not (are_structures or rarely_repeat or are_long):
        return None
    return (
        f"it scores class labels, and these answers are not labels: one is {_quoted(references[0])}. "
        f"Use {fitting or 'exact_match, rouge_l or judge_score'}"
    )
