"""What a column's name says about its content."""

import re

_BOOKKEEPING = {"id", "ids", "idx", "index", "uid", "uuid", "guid", "qid", "url", "split", "unnamed", "date"}
_BOOKKEEPING |= {"timestamp", "version", "hash"}
_BOOKKEEPING_NAMES = {
    "created at",
    "updated at",
    "index level",
    "parallel tool calls",
    "schemaversion",
    "row",
    "n",
    "no",
}
_ANSWER = {"answer", "response", "output", "completion", "target", "tgt", "summary", "ref", "reference", "reply"}
_ANSWER |= {"label", "translation", "solution", "答案", "回答", "输出"}
_GOOD = {"best", "correct", "chosen", "preferred", "gold", "good", "right", "accepted", "better", "ideal", "expected"}
_GOOD |= {"truth", "winner", "positive", "corrected", "正确答案"}
_BAD = {"rejected", "reject", "wrong", "incorrect", "bad", "worse", "worst", "dispreferred", "unpreferred", "loser"}
_BAD |= {"negative", "distractor", "hallucinated", "false", "错误答案"}
_ABOUT_AN_ANSWER = {"is", "score", "rating", "model", "type", "start", "end", "length", "count", "time"}
_NEGATIONS = {"non", "not", "less"}
_VERDICTS = {"winner", "preference", "preferred", "better", "safer", "choice", "chosen", "label", "score", "rank"}
_VERDICTS |= {"rating", "vote", "correct", "best"}
_CLASSES = {"category", "class", "sentiment", "intent", "topic", "emotion", "tag", "genre", "polarity", "spam", "stars"}
_PASSAGES = {"context", "passage", "article", "document", "paragraph", "story"}
_REASONS = {"explanation", "rationale", "reasoning", "justification", "cot", "thinking"}


def words(name: str) -> list[str]:
    """Return the words in the singular, from any of snake_case, camelCase and plain text. Numbers are left out."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [word.removesuffix("s") if word.removesuffix("s") in _ANSWER | _BAD | _REASONS else word for word in found]


def is_bookkeeping(name: str) -> bool:
    found = words(name)
    return bool(found) and (found[-1] in _BOOKKEEPING or " ".join(found) in _BOOKKEEPING_NAMES)


def is_bad_answer(name: str) -> bool:
    found = set(words(name))
    return bool(found & _BAD or (found & _NEGATIONS and found & _GOOD))


def is_good_answer(name: str) -> bool:
    return not _GOOD.isdisjoint(words(name)) and not is_bad_answer(name)


def is_answer(name: str) -> bool:
    """Return whether it names an answer, good or bad."""
    found = set(words(name))
    return bool(found & (_ANSWER | _GOOD | _BAD)) and not found & {"language", "lang"}


def gives_answer_away(name: str) -> bool:
    return is_answer(name) or not _REASONS.isdisjoint(words(name))


def is_class(name: str) -> bool:
    return not _CLASSES.isdisjoint(words(name))


def is_passage(name: str) -> bool:
    return not _PASSAGES.isdisjoint(words(name))


def usable(columns: list[str]) -> list[str]:
    """Return those that a template can name, less bookkeeping if anything else is left."""
    named = [name for name in columns if name.strip() and not re.search("[{}]", name)]
    return [name for name in named if not is_bookkeeping(name)] or named


def guess(columns: list[str]) -> tuple[list[str], str | None]:
    """Return the columns of the prompt, and that of the answer; None if no column is safely the answer."""
    judged = any(not _VERDICTS.isdisjoint(words(name)) for name in columns)
    columns = usable(columns)
    inputs = [name for name in columns if not gives_answer_away(name)]
    answers = [name for name in columns if is_answer(name) and not is_bad_answer(name)]
    answers = [name for name in answers if _ABOUT_AN_ANSWER.isdisjoint(words(name))]
    if not answers:
        answer = next(filter(is_class, reversed(inputs)), inputs[-1]) if len(inputs) > 1 else None
        if any(map(is_bad_answer, columns)):
            return inputs, None
        return [name for name in inputs if name != answer], answer
    # Of `response_a` and `response_b`, beside a column that judges them, either may be the worse one.
    stems = [[word for word in words(name) if len(word) > 1] for name in answers]
    if judged and any(stems.count(stem) > 1 for stem in stems):
        return [name for name in inputs if _VERDICTS.isdisjoint(words(name))], None
    answer = min(answers, key=_doubt)
    # With nothing else to ask, as in `wrong, correct` or `response, label`, the other answer is what is asked about.
    return inputs or [name for name in columns if name != answer and len(columns) == 2], answer


def rival(answer: str, columns: list[str]) -> str | None:
    """Return the column that is to `answer` as `bad_reply` is to `good_reply`."""

    def stem(name: str) -> list[str]:
        return [word for word in words(name) if word not in _GOOD | _BAD | _NEGATIONS]

    rivals = [name for name in columns if is_bad_answer(name) and stem(name) == stem(answer)]
    if len(rivals) == 1 and not rivals[0].lower().endswith("s"):
        return rivals[0]
    return None


def _doubt(name: str) -> tuple[bool, ...]:
    """An answer comes before a verdict on it, the best before other good ones, and one before several."""
    found = words(name)
    return found[-1] == "label", "best" not in found, not is_good_answer(name), name.lower().endswith("s")
