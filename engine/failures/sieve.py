"""One quick search that rules a line out for hundreds of patterns."""

import re
from collections.abc import Iterable
from itertools import groupby
from re import _parser  # type: ignore[attr-defined]  # The standard library has no public parser of patterns.
from typing import Any


def sieve(patterns: Iterable[re.Pattern[str]]) -> re.Pattern[str]:
    """Return a pattern that is found in a line's lower case wherever one of these is found in the line.

    Python tries a pattern's alternatives one by one at each position. This pattern holds only the plain text that each
    alternative needs, as a prefix tree, so most positions fail at their first or second character.
    """
    needed = {text.lower() for pattern in patterns for text in _needed(_parser.parse(pattern.pattern, pattern.flags))}
    return re.compile(_prefix_tree(sorted(needed)))


def _needed(sequence: Any) -> set[str]:
    """Return texts of which every match holds one. The empty text stands for a match that needs none."""
    choices = [{""}]
    for is_text, group in groupby(sequence, key=lambda item: item[0] is _parser.LITERAL):
        if is_text:
            choices.append({"".join(chr(code) for _, code in group)})
            continue
        for operator, arguments in group:
            if operator is _parser.BRANCH:
                choices.append({text for branch in arguments[1] for text in _needed(branch)})
            elif operator is _parser.IN and all(kind is _parser.LITERAL for kind, _ in arguments):
                choices.append({chr(code) for _, code in arguments})
            elif operator is _parser.SUBPATTERN:
                choices.append(_needed(arguments[-1]))
    # The longer a text is, the fewer lines hold it by chance.
    return max(choices, key=lambda texts: min(map(len, texts)))


def _prefix_tree(texts: list[str]) -> str:
    """Return a pattern for any of these sorted texts."""
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _prefix_tree([text[1:] for text in group])
        for first, group in groupby(texts, key=lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
