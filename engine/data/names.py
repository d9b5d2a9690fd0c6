"""What a column's name says about its content."""

import re
from collections.abc import Sequence

_BOOKKEEPING = {"id", "ids", "idx", "index", "uid", "uuid", "guid", "qid", "url", "split", "unnamed", "date"}
_BOOKKEEPING |= {"timestamp", "version", "hash"}
_BOOKKEEPING_NAMES = {"created at", "updated at", "index level", "parallel tool calls", "schemaversion"}
_BOOKKEEPING_NAMES |= {"row", "n", "no"}
_PROMPT = {"question", "prompt", "instruction", "query", "input", "request", "ask", "task", "text", "问题", "输入"}
_PROMPT |= {"problem"}
_PASSAGES = {"body", "story", "article", "document", "paragraph", "passage", "context", "premise", "scenario", "table"}
_PASSAGES |= {"background", "narrative", "schema", "instruction", "instructions", "directions", "definition"}
_DESCRIPTORS = {"type", "level", "subject", "topic", "category", "difficulty", "domain", "subfield", "dataset"}
_ABOUT_ANSWERS = {"explanation", "rationale", "reasoning", "justification", "analysis", "steps", "equation", "cot"}
_ABOUT_ANSWERS |= {"score", "rating", "votes", "upvotes", "views", "feedback", "critique", "model", "generator"}
_ABOUT_ANSWERS |= {"author", "annotator", "note", "notes", "license", "licence", "meta", "metadata"}
_ANSWER = {"answer", "response", "output", "completion", "target", "tgt", "summary", "ref", "reference", "reply"}
_ANSWER |= {"label", "translation", "solution", "答案", "回答", "输出"}
_CLASSES = {"label", "category", "categories", "class", "classes", "sentiment", "intent", "topic", "emotion", "tag"}
_CLASSES |= {"genre", "polarity", "spam", "stars"}
_GOOD = {"best", "correct", "chosen", "preferred", "gold", "good", "right", "accepted", "better", "ideal", "expected"}
_GOOD |= {"truth", "winner", "positive", "corrected", "正确答案"}
_BAD = {"rejected", "reject", "wrong", "incorrect", "bad", "worse", "worst", "dispreferred", "unpreferred", "loser"}
_BAD |= {"negative", "distractor", "hallucinated", "false", "错误答案"}
_NEGATIONS = {"non", "not", "less"}
# These can stand beside a name without changing what it means, as in `answerText` or `user_query`.
_FILLERS = {"text", "body", "content", "user", "assistant", "name", "str", "string"}


def words(name: str) -> list[str]:
    """Return the words in the singular, from any of snake_case, camelCase and plain text. Numbers are left out."""
    found = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [word.removesuffix("s") if word.removesuffix("s") in _ANSWER | _BAD | _CLASSES else word for word in found]


def is_bookkeeping(name: str) -> bool:
    found = words(name)
    return bool(found) and (found[-1] in _BOOKKEEPING or " ".join(found) in _BOOKKEEPING_NAMES)


def is_bad_answer(name: str) -> bool:
    found = set(words(name))
    return bool(found & _BAD or (found & _NEGATIONS and found & _GOOD))


def is_answer(name: str) -> bool:
    """Return whether it may name an answer, good or bad."""
    found = set(words(name))
    return bool(found & (_ANSWER | _GOOD | _BAD)) and not found & {"language", "lang"}


def is_class(name: str) -> bool:
    return not _CLASSES.isdisjoint(words(name))


def _says_only(name: str, meanings: set[str], beside: set[str]) -> bool:
    found = set(words(name))
    return bool(found & meanings) and found <= meanings | beside and not re.search(r"\d", name)


def is_surely_prompt(name: str) -> bool:
    return _says_only(name, _PROMPT, _FILLERS)


def is_surely_answer(name: str) -> bool:
    """Return whether it clearly names the answer: `answer_text` and `gold_label` do, `answer_score` does not."""
    return _says_only(name, _ANSWER | _CLASSES, _FILLERS | _GOOD)


def is_part_of_prompt(name: str) -> bool:
    """Return whether it clearly names a part of the prompt: `story` and `task_definition` do, `article_title` not."""
    return _says_only(name, _PASSAGES | {"question"}, _FILLERS | {"task", "input", "source"})


def may_be_part_of_prompt(name: str) -> bool:
    """Return whether its last word may name a part of the prompt, as in `db_schema`, `starter_code` and `task`."""
    return not {*words(name)[-1:]}.isdisjoint(_PASSAGES | _PROMPT | {"code", "snippet", "constraints", "rules"})


def is_descriptor(name: str) -> bool:
    """Return whether it only sorts questions, as `level` and `problem_type` do."""
    return _says_only(name, _DESCRIPTORS, _PROMPT)


def describes_answer(name: str) -> bool:
    """Return whether it is another answer, or says how the answer came about or how good it is."""
    found = set(words(name))
    return found.isdisjoint(_PASSAGES) and (is_answer(name) or bool(found & _ABOUT_ANSWERS))


def suggested_templates(columns: Sequence[str]) -> tuple[str, str]:
    """Return a prompt template and a response template to offer. They are never used unasked."""
    columns = [name for name in columns if not is_bookkeeping(name)] or columns
    candidates = [name for name in columns if not is_bad_answer(name)] or ["COLUMN"]
    if len(candidates) > 1:
        candidates = [name for name in candidates if not is_surely_prompt(name)] or candidates
    answer = max(reversed(candidates), key=lambda name: (is_answer(name), is_surely_answer(name) and len(columns) < 3))
    inputs = [name for name in columns if name != answer and not is_answer(name)] or ["COLUMN"]
    if any(map(is_surely_prompt, inputs)):
        inputs = [name for name in inputs if not (is_descriptor(name) or describes_answer(name))]
    if len(inputs) == 1:
        return f"{{{inputs[0]}}}", f"{{{answer}}}"
    return " ".join(f"{{{name}}}" for name in inputs[:4]), f"{{{answer}}}"
