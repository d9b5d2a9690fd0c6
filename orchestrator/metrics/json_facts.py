"""The facts that a JSON answer has in common with its reference. A fact is a value in a field."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np

from engine.protocol import Answer
from orchestrator.metrics.json_values import NOT_JSON, comparable, parse_json

FieldPath = tuple[str | None, ...]
"""Keys from the top down. None stands for any place in a list."""

# IOB tags and their variants, and the parts of speech of Universal Dependencies and of the Penn Treebank.
_TAG = re.compile(
    r"O|[BIESLU][-_].+|[BI]|ADJ|ADP|ADV|AUX|CCONJ|DET|INTJ|NOUN|NUM|PART|PRON|PROPN|PUNCT|SCONJ|SYM|VERB|X"
    r"|NNP?S?|VB[DGNPZ]?|(JJ|RB)[RS]?|(PRP|WP)\$?|[PW]?DT|CC|CD|EX|FW|IN|LS|MD|POS|RP|TO|UH|WRB|[.,:]"
)
# With fewer lists, it may be chance that all of them ascend.
_ENOUGH_TO_SHOW_SORTING = 5


def facts_in(value: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """Yield the field of each fact. A null and an empty text, list or object all say that there is none."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from facts_in(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from facts_in(item, (*path, None))
    elif value not in (None, "", NOT_JSON):
        yield path


def _is_plain(items: list[Any]) -> bool:
    return not any(isinstance(item, dict | list) for item in items)


def _plain_lists(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, list[Any]]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _plain_lists(item, (*path, key))
    elif isinstance(value, list) and _is_plain(value):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from _plain_lists(item, (*path, None))


def _are_sets_of_ids(lists: Sequence[list[Any]]) -> bool:
    """Return whether lists of whole numbers are sorted sets. A box or a span may ascend too, but has one length."""
    several = [one for one in lists if len(one) > 1]
    lengths = {len(one) for one in lists if one}
    if len(several) < _ENOUGH_TO_SHOW_SORTING or len(lengths) == 1:
        return False
    return all(None not in one and one == sorted(set(one)) for one in several)


def _are_sequences(path: FieldPath, lists: Sequence[list[Any]]) -> bool:
    """Return whether order counts in a field's lists, as it does in all but a set of labels or names."""
    items = [item for one in lists for item in one if item is not None]
    if all(type(item) is int for item in items) and _are_sets_of_ids(lists):
        return False
    if not all(isinstance(item, str) for item in items):  # a box, a span or a series
        return True
    if all(map(_TAG.fullmatch, items)):
        return True
    if path[-1:] == (None,):  # a row of a table, such as a relation's subject, verb and object
        return True
    repeats = [len(set(one)) < len(one) for one in lists if len(one) > 1]
    return any(repeats) and 2 * sum(repeats) >= len(repeats)


def _sequence_fields(references: Sequence[Any]) -> set[FieldPath]:
    """Return the fields whose lists are compared by position. Only references decide, so all trials fare alike."""
    lists = defaultdict(list)
    for reference in references:
        for path, items in _plain_lists(reference, ()):
            lists[path].append(items)
    return {path for path, found in lists.items() if _are_sequences(path, found)}


def shared_facts(given: Any, wanted: Any, path: FieldPath, sequences: Set[FieldPath]) -> list[FieldPath]:
    """Return the field of each fact that both have."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        keys = [key for key in wanted if key in given]
        return [fact for key in keys for fact in shared_facts(given[key], wanted[key], (*path, key), sequences)]
    if not (isinstance(given, list) and isinstance(wanted, list)):
        return list(facts_in(wanted, path)) if comparable(given) == comparable(wanted) else []

    inside = (*path, None)
    if _is_plain(wanted) and path in sequences:
        return [fact for pair in zip(given, wanted, strict=False) for fact in shared_facts(*pair, inside, sequences)]
    if _is_plain(wanted):
        stated = Counter(comparable(item) for item in wanted if item not in (None, ""))
        return [inside] * (stated & Counter(map(comparable, given))).total()

    from scipy.optimize import linear_sum_assignment  # lazily, since every command imports this module

    pairs = [[shared_facts(ours, theirs, inside, sequences) for theirs in wanted] for ours in given]
    sizes = np.array([[len(facts) for facts in row] for row in pairs]).reshape(len(given), len(wanted))
    rows, columns = linear_sum_assignment(sizes, maximize=True)
    return [fact for row, column in zip(rows, columns, strict=True) for fact in pairs[row][column]]


def parsed_pairs(answers: Sequence[Answer]) -> Iterator[tuple[Any, Any, set[FieldPath]]]:
    """Yield each answer and its reference as values, with the fields whose lists are compared by position."""
    references = [parse_json(answer.reference) for answer in answers]
    sequences = _sequence_fields(references)
    for answer, reference in zip(answers, references, strict=True):
        yield parse_json(answer.answer), reference, sequences


def is_same(given: Any, wanted: Any, path: FieldPath, sequences: Set[FieldPath]) -> bool:
    if isinstance(given, dict) and isinstance(wanted, dict):
        if given.keys() != wanted.keys():
            return False
        return all(is_same(given[key], wanted[key], (*path, key), sequences) for key in wanted)
    if not (isinstance(given, list) and isinstance(wanted, list) and len(given) == len(wanted)):
        return given is not NOT_JSON and comparable(given) == comparable(wanted)
    if _is_plain(wanted) and path not in sequences:
        return Counter(map(comparable, given)) == Counter(map(comparable, wanted))
    return all(is_same(*pair, (*path, None), sequences) for pair in zip(given, wanted, strict=True))
