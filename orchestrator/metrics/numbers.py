"""An answer's final number."""

import re
from collections.abc import Sequence
from fractions import Fraction

from engine.protocol import Answer

_DIGITS = (
    r"(?:\d{1,3}(?:[,'\u202f\xa0]\d{3})+(?!\d)|\d{1,300})(?:\.\d{1,300})?(?:[eE][-+]?\d{1,3})?|(?<![\w.])\.\d{1,300}"
)
# A hyphen after a word or a number, as in 3-5, is no sign.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![0-9A-Za-z)])[-−][$€£¥₹]?|[$€£¥₹][-−])?(?P<whole>\d{{1,300}} (?=\d+/\d))?"
    rf"(?P<top>{_DIGITS})(?:/(?P<bottom>{_DIGITS}))?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}")
_MARK = re.compile(r"####|\\boxed\{")
_UNIT = re.compile(r"\\(?:text\w*|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?\d\}?)?|\^\{?\\circ\}?")
_SYMBOLIC = re.compile(r"\\[A-Za-z]|[\^_]|\d[A-Za-z]\b")


def _value(found: re.Match[str]) -> Fraction | None:
    top, bottom, whole = (re.sub(r"[,'\s]", "", found[part] or "") for part in ("top", "bottom", "whole"))
    try:
        size = Fraction(whole or 0) + Fraction(top) / Fraction(bottom or 1)
    except (ZeroDivisionError, ValueError):
        return None
    return -size if found["sign"] else size


def _without_latex(text: str) -> str:
    text = text.replace("{,}", ",").replace("\\,", "\u202f").replace("\\!", "").replace("\\$", "$")
    return _FRACTION.sub(r"\1/\2", re.sub(r"(\d)(?=\\[dt]?frac)", r"\1 ", text))


def _in_box(rest: str) -> Fraction | None:
    """Return the number in the box that has just opened. One such as 2\\sqrt{3} is not its 2 or its 3."""
    depth = 1
    for at, character in enumerate(rest):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            content = _UNIT.sub("", rest[:at])
            numbers = list(_NUMBER.finditer(content))
            if len(numbers) == 1 and not _SYMBOLIC.search(re.sub(r"\\text\w*", "", content)):
                return _value(numbers[0])
            break
    return None


def final_number(text: str) -> Fraction | None:
    """Return the number after the last `####` or in the last `\\boxed{}`, or else the last number."""
    text = _without_latex(text)
    marks = list(_MARK.finditer(text))
    if not marks:
        numbers = list(_NUMBER.finditer(text))
        return _value(numbers[-1]) if numbers else None
    rest = text[marks[-1].end() :]
    if marks[-1][0] != "####":
        return _in_box(rest)
    found = _NUMBER.search(rest)
    return _value(found) if found else None


def is_marked(text: str) -> bool:
    """Return whether the text ends on a number that it marks as its result."""
    last_line = text.strip().rpartition("\n")[2]
    return (bool(_MARK.search(last_line)) or "\\boxed{" in text) and final_number(text) is not None


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text.strip().lstrip("$€£¥₹").rstrip(".%")))


def numeric_match_values(answers: Sequence[Answer]) -> list[list[float]]:
    pairs = ((final_number(answer.answer), final_number(answer.reference)) for answer in answers)
    return [[float(given is not None and given == wanted)] for given, wanted in pairs]


def no_number_values(answers: Sequence[Answer]) -> list[list[float]]:
    return [[float(final_number(answer.answer) is None)] for answer in answers]
