"""Answers that are class labels: telling that they are, and giving each class one spelling."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from engine.data import names
from engine.data.conversation import Conversation
from engine.data.readers.records import Tally, fold

_MOST_LABELS = 200
_LONGEST_CHARACTERS = 64
_MOST_WORDS = 5
_USES_OF_A_LABEL = 4


class Labels:
    """Counts the answers, for as long as they may all be labels."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        """How often each label occurs, whatever its case and spacing."""
        self.short = True
        """Every answer is a few words, and there are not many different ones."""

    def add(self, conversation: Conversation) -> None:
        if not self.short or conversation.bad:
            return
        answer = conversation.messages[-1]
        text = fold(answer["content"]) if len(answer["content"]) < 2 * _LONGEST_CHARACTERS else answer["content"]
        self.short = (
            not (conversation.plain or "tool_calls" in answer or len(conversation.answers) > 1)
            and len(text) <= _LONGEST_CHARACTERS
            and len(text.split()) <= _MOST_WORDS
            and (text in self.counts or len(self.counts) < _MOST_LABELS)
        )
        self.counts[text[:_LONGEST_CHARACTERS]] += 1

    @property
    def found(self) -> bool:
        """Whether the answers are labels: short, and each used many times. Sentences count only if there are few."""
        sentences = len(self.counts) > _MOST_WORDS and any(" " in text and text[-1] in ".!?" for text in self.counts)
        return self.short and not sentences and 1 < len(self.counts) <= self.counts.total() / _USES_OF_A_LABEL


class Spellings:
    """Labels that differ only in case or spacing are one class, which is written as most of its rows have it."""

    def __init__(self) -> None:
        self._labels = Labels()
        self._is_named = False
        self._are_classes = False
        self._usual: dict[str, str] = {}

    def learn(self, conversations: Iterable[Conversation]) -> None:
        """Read these for as long as they may be labels. A class that is already known keeps its spelling."""
        written: Counter[str] = Counter()
        for conversation in conversations:
            self._labels.add(conversation)
            if not self._labels.short or conversation.rejected:
                self._usual.clear()
                return
            if not written:  # a small file shows only by a column's name that it has classes
                self._is_named |= any(map(names.is_class, conversation.record))
            if not conversation.bad:
                written[conversation.messages[-1]["content"]] += 1
        for text in sorted(written, key=lambda text: (text != " ".join(text.split()), -written[text])):
            self._usual.setdefault(fold(text), text)
        self._are_classes = self._is_named or self._labels.found

    def unified(self, conversation: Conversation, tally: Tally) -> Conversation:
        if not (self._usual and self._are_classes):
            return conversation
        *prompt, answer = conversation.messages
        usual = self._usual.get(fold(answer["content"]), answer["content"])
        if usual == answer["content"]:
            return conversation
        tally.remark(f"The label {answer['content']!r} is read as {usual!r}: they differ only in case or spacing")
        return replace(conversation, messages=[*prompt, answer | {"content": usual}])
