"""Columns that a reading leaves out, although they may be part of the question: a story, a table, an instruction."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from engine.data import names
from engine.data.cells import structured
from engine.data.conversation import Conversation
from engine.data.readers.records import fold, is_filled

# Chinese and Japanese have no spaces, and about two characters a word.
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\W\u3040-\u9fff]+")
_LINK = re.compile(r"https?://\S+")
_BRACKET = re.compile(r"[()\[\]{}=+;]")
_WORDS_OF_A_PHRASE = 2
_WORDS_OF_A_COMMAND = 3
_WORDS_OF_A_SENTENCE = 6
_SHARE_OF_A_COPY = 0.9
# With fewer examples, a prompt that comes twice says nothing.
_ENOUGH_EXAMPLES = 10


def left_out_columns(examples: Sequence[Conversation]) -> list[str]:
    """Return the unread columns that are named like a question's part, hold sentences, or decide the answer."""
    examples = [example for example in examples if not example.plain]
    found = []
    for key in dict.fromkeys(key for example in examples for key in example.unread):
        if names.describes_answer(key):
            continue
        unread = [example for example in examples if key in example.unread]
        lost = [example.record[key] for example in unread if not _is_copy(example.record[key], example)]
        if 2 * len(lost) < len(unread):
            continue
        if statistics.median(map(_count_words, lost)) >= _fewest_words(key) or _decides_answers(key, examples):
            found.append(key)
    return found


def _fewest_words(key: str) -> int:
    """Return how many words make a column part of the question. The more its name suggests that, the fewer."""
    if names.is_part_of_prompt(key):
        return _WORDS_OF_A_PHRASE
    if names.may_be_part_of_prompt(key):
        return _WORDS_OF_A_COMMAND
    return _WORDS_OF_A_SENTENCE


def _texts(value: Any) -> list[str]:
    value = structured(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [fold(str(value))] if is_filled(value) and not isinstance(value, bytes) else []


def _count_words(value: Any) -> int:
    """Count the words of the cell's longest text. A path or an identifier is one, and brackets split code."""
    longest = 0
    for text in _texts(value):
        pieces = _BRACKET.sub(" ", _LINK.sub("", text)).split()
        longest = max(longest, sum(1 if piece.isascii() else len(_WORD.findall(piece)) for piece in pieces))
    return longest


def _is_copy(value: Any, example: Conversation) -> bool:
    """Return whether the cell says what the conversation does: a part of its prompt, or all of it in other markup."""
    text = " ".join(_texts(value))
    *prompt, answer = (fold(turn["content"]) for turn in example.messages)
    words = _WORD.findall(text)
    asked = set(_WORD.findall(" ".join(prompt)))
    if text == answer or sum(word in asked for word in words) >= _SHARE_OF_A_COPY * len(words):
        return True
    lines = (line for turn in example.messages if turn["role"] != "system" for line in turn["content"].splitlines())
    return all(fold(line) in text for line in lines)


def _decides_answers(key: str, examples: Sequence[Conversation]) -> bool:
    """Return whether the same prompt often has other answers, and hardly ever with the same cell in this column."""

    def contradictions(with_cell: bool) -> int:
        answers = defaultdict(set)
        for example in examples:
            *prompt, answer = (turn["content"] for turn in example.messages)
            answers[(*prompt, repr(example.record.get(key)) if with_cell else "")].add(answer)
        return sum(len(others) - 1 for others in answers.values())

    prompts = {repr(example.messages[:-1]) for example in examples}
    without = contradictions(with_cell=False)
    is_common = len(examples) >= _ENOUGH_EXAMPLES and 2 * without >= len(prompts)
    return is_common and 10 * contradictions(with_cell=True) < without
