"""Valid YAML that probably does not say what its writer meant. It is read as YAML says, with a notice."""

import re

from orchestrator.spec.problems import shortened

_NUMBERS = re.compile(r"\[\s*([-+\d.eE,\s]+)\]")
_GLUED = re.compile(r"(?<![\d.eE])(?<![eE][-+])(\d+),(\d+)")
_TEXT_KEYS = ("prompt", "response", "system", "pattern")


def comma_in_number(written: str) -> str | None:
    """For a list's own text. `[8,16,32]` is only tight; `[0,05]`, `[1,500]` and `[1,5, 2,5]` are something else."""
    if not (inside := _NUMBERS.fullmatch(written.strip())):
        return None
    items = re.split(r",\s+", inside[1].strip())
    for item in items:
        glued = _GLUED.findall(item)
        grouped = re.fullmatch(r"\d(,\d{3})+|0,\d+|\d+,\d+[eE][-+]?\d+", item)
        if glued and (len(items) > 1 or grouped or re.search(r",0\d", item)):
            values = [value.strip() for value in inside[1].split(",") if value.strip()]
            return (
                f"a comma separates values, so this is read as {len(values)} of them: {shortened(', '.join(values))}. "
                "Write a decimal point as a dot, and thousands with no comma"
            )
    return None


def text_cut_by_comment(key: str, value: str, rest_of_line: str) -> str | None:
    """For an unquoted value. A comment that is set apart by several spaces is taken to be meant."""
    if not (comment := re.match(r"( *)#(.*)", rest_of_line)):
        return None
    gap, words = comment.groups()
    is_text = key.rpartition(".")[2] in _TEXT_KEYS
    runs_on = len(gap) == 1 and (is_text or words[:1].isdigit())
    if not (runs_on or (is_text and "{" in words and not words.startswith(" "))):
        return None
    return f"a # starts a comment, so this is read as {shortened(value)!r}. If the rest belongs to it, put it in quotes"
