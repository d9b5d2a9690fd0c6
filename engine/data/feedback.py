"""Binary feedback: a column that marks each row's answer as good or bad."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from engine.data.conversation import Conversation
from engine.data.readers.records import BadRecord, ErrorValue, fold, is_filled
from engine.data.rows import Row

MARK_NAMES = ["label", "kto_tag", "thumbs", "thumb", "thumbs_up", "feedback", "rating", "vote", "liked", "helpful"]
MARK_NAMES += ["good", "is_good", "correct", "is_correct", "desirable", "accepted", "is_helpful"]
_OPPOSITES = """
    true/false 1/0 1.0/0.0 +1/-1 +1.0/-1.0 yes/no y/n good/bad up/down thumbs_up/thumbs_down 👍/👎 like/dislike
    liked/disliked desirable/undesirable chosen/rejected accepted/rejected correct/incorrect right/wrong
    helpful/unhelpful positive/negative"""
_IS_GOOD = {word: not at for pair in _OPPOSITES.split() for at, word in enumerate(pair.split("/"))}


def is_good(value: Any) -> bool | None:
    """Return whether this feedback means good, or None for a value that is not binary feedback."""
    if isinstance(value, str | int | float):
        return _IS_GOOD.get(fold(str(value)).replace(" ", "_"))
    return None


def marked(
    conversation: Conversation, row: Row, names: list[str], holds_marks: Callable[[str], bool], keep_bad: bool
) -> Conversation:
    """Return the conversation with the binary feedback in the columns of these `names` applied."""
    judged = False
    for name in names:
        value = row.peek(name)
        named = name in row.columns.renamed
        if not (named or _is_plain(value) or holds_marks(name)):
            continue
        if not _is_given(row.take(name)):
            continue
        good = is_good(value)
        if good is None:
            raise BadRecord(f"{name} must say whether the answer is good (true or false), but is {value!r:.60}")
        if not good:
            row.notes.append("marked as a bad answer, which kto learns from and supervised trials skip")
            return replace(conversation, bad=True)
        judged = True
    if judged and keep_bad and len(conversation.answers) > 1:  # as for a bad answer, so that the two compare
        row.notes.append("with earlier answers, which are only context: the mark is of the last one")
        earlier = [m | {"weight": 0} if m["role"] == "assistant" else m for m in conversation.messages[:-1]]
        return replace(conversation, messages=[*earlier, conversation.messages[-1]])
    return conversation


def _is_plain(value: Any) -> bool:
    """Return whether the value is true or false, which is feedback whatever else its column holds."""
    return isinstance(value, bool | str) and str(value).strip().lower() in ("true", "false")


def _is_given(value: Any) -> bool:
    if isinstance(value, ErrorValue):
        return False
    return is_filled(value) and fold(str(value)) not in ("none", "null", "n/a", "na", "-")


def unheeded(key: str, value: Any, considered: list[str]) -> str | None:
    """Return a note for a cell that was not read, if it looks like negative feedback.

    A `label` column that is among those `considered` has already been found to hold classes, so it gets none.
    """
    if fold(key) not in set(MARK_NAMES) - ({"label"} & set(considered)) or is_good(value) is not False:
        return None
    return (
        f"as good answers, though their {key[:60]!r} may mark them as bad. If it does, give the source "
        f"`columns: {{label: {key[:60]}}}`"
    )


def are_marks(name: str, rows: Iterable[tuple[Any, Any]]) -> bool:
    """Return whether a column holds only binary feedback. `rows` pairs each of its cells with that row's answer."""
    answers: set[tuple[bool | None, str]] = set()
    numbered = True
    count = 0
    for cell, answer in rows:
        if not _is_given(cell):
            continue
        # A label that is a sentiment describes the text, and does not judge the answer.
        if is_good(cell) is None or (name == "label" and fold(str(cell)) in ("positive", "negative")):
            return False
        count += 1
        numbered &= str(cell).strip().isdigit()
        if len(answers) <= 2:
            answers.add((is_good(cell), str(answer)))
    # Class numbers 0 and 1, beside an answer that only spells the class out.
    return not (name == "label" and numbered and len(answers) == 2 < count and _spell_out(answers))


def _spell_out(answers: set[tuple[bool | None, str]]) -> bool:
    return len({good for good, _ in answers}) == 2 and all(text.isalpha() for _, text in answers)
