"""Whether a data set's answers are class labels."""

from collections import Counter

from engine.data.conversation import Conversation

_MOST_LABELS = 200
_LONGEST_CHARACTERS = 64
_MOST_WORDS = 5
_USES_OF_A_LABEL = 4


class Labels:
    """Counts the answers, for as long as they may all be labels."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.short = True
        """Every answer is a few words, and there are not many different ones."""

    def add(self, conversation: Conversation) -> None:
        if not self.short or conversation.bad:
            return
        answer = conversation.messages[-1]
        text = answer["content"].strip()
        self.short = (
            not (conversation.plain or "tool_calls" in answer or len(conversation.answers) > 1)
            and len(text) <= _LONGEST_CHARACTERS
            and len(text.split()) <= _MOST_WORDS
            and (text in self.counts or len(self.counts) < _MOST_LABELS)
        )
        self.counts[text[:_LONGEST_CHARACTERS]] += 1

    @property
    def found(self) -> bool:
        """Short answers that each come many times. Of a few, such as yes and no, a sentence will do."""
        sentences = len(self.counts) > _MOST_WORDS and any(" " in text and text[-1] in ".!?" for text in self.counts)
        return self.short and not sentences and 1 < len(self.counts) <= self.counts.total() / _USES_OF_A_LABEL
