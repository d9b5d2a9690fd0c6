"""What a column's name says about its content."""

import re

_BOOKKEEPING = {"id", "ids", "idx", "index", "uid", "uuid", "guid", "qid", "url", "split", "unnamed", "date"}
_BOOKKEEPING |= {"timestamp", "version", "hash"}
_BOOKKEEPING_NAMES = {"created at", "updated at", "index level", "parallel tool calls", "row", "n", "no"}
_ANSWER = {"answer", "response", "output", "completion", "target", "tgt", "summary", "ref", "reference", "reply"}
_ANSWER |= {"label", "translation", "solution", "答案", "回答", "输出"}
_GOOD = {"best", "correct", "chosen", "preferred", "gold", "good", "right", "accepted", "better", "ideal", "expected"}
_GOOD |= {"truth", "winner", "positive", "corrected", "正确答案"}
_BAD = {"rejected", "reject", "wrong", "incorrect", "bad", "worse", "worst", "dispreferred", "unpreferred", "loser"}
_BAD |= {"negative", "distractor", "hallucinated", "false", "错误答案"}
_ABOUT_AN_ANSWER = {"is", "score", "rating", "model", "type", "start", "end", "length", "count", "time", "language"}
_REASONS = {"explanation", "rationale", "reasoning", "justification", "cot", "thinking"}


def words(name: str) -> list[str]:
    """In the singular, from any of snake_case, camelCase and plain text. Numbers are left out."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [word.removesuffix("s") if word.removesuffix("s") in _ANSWER | _BAD | _REASONS else word for word in found]


def is_bookkeeping(name: str) -> bool:
    found = words(name)
    return bool(found) and (found[-1] in _BOOKKEEPING or " ".join(found) in _BOOKKEEPING_NAMES)


def is_bad_answer(name: str) -> bool:
    found = set(words(name))
    return bool(found & _BAD or (found & {"non", "not", "less"} and found & _GOOD))


def is_good_answer(name: str) -> bool:
    return not _GOOD.isdisjoint(words(name)) and not is_bad_answer(name)


def is_answer(name: str) -> bool:
    """Whether it names an answer, good or bad."""
    return not (_ANSWER | _GOOD | _BAD).isdisjoint(words(name))


def gives_answer_away(name: str) -> bool:
    return is_answer(name) or not _REASONS.isdisjoint(words(name))


def guess(columns: list[str]) -> tuple[list[str], str | None]:
    """The columns of the prompt, and that of the answer; None if no column is safely the answer."""
    usable = [name for name in columns if name.strip() and not re.search("[{}]", name)]
    usable = [name for name in usable if not is_bookkeeping(name)] or usable
    inputs = [name for name in usable if not gives_answer_away(name)]
    answers = [name for name in usable if is_answer(name) and not is_bad_answer(name)]
    answers = [name for name in answers if _ABOUT_AN_ANSWER.isdisjoint(words(name))]
    if not answers:
        rest = [name for name in usable if not is_bad_answer(name)]
        answer = rest[-1] if len(rest) > 1 and rest == usable else None
        return [name for name in inputs if name != answer], answer
    # Of `response_a` and `response_b`, either may be the worse one.
    stems = [[word for word in words(name) if len(word) > 1] for name in answers]
    if any(stems.count(stem) > 1 for stem in stems):
        return inputs, None
    return inputs, min(answers, key=_doubt)


def _doubt(name: str) -> tuple[bool, ...]:
    """A best answer comes before other good ones, one before several, and an answer before a label about it."""
    found = words(name)
    return "best" not in found, not is_good_answer(name), name.lower().endswith("s"), found[-1] == "label"
