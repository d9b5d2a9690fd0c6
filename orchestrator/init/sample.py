"""What a sample of a data file shows about the sweep that it needs."""

import random
from collections import Counter
from dataclasses import dataclass, field
from json import dumps
from typing import Generic, TypeVar

from engine.config import DataConfig
from engine.data.conversation import Conversation, Turn
from engine.data.labels import Labels
from engine.data.readers.records import Tally, fold
from engine.data.sources import read_sources
from engine.data.templates.formalities import references_of

_MOST_EXAMPLES = 2000
_MOST_PROMPTS = 100_000
_SHOWN_CHARACTERS = 300
_SHOWN_TURNS = 6
_SHOWN_CLASSES = 50

T = TypeVar("T")


class Reservoir(Generic[T]):
    """A uniform sample of a stream of any length. The start of a file would not do, since it may be sorted."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self._size = size
        self._seen = 0
        self._random = random.Random(0)

    def add(self, item: T) -> None:
        self._seen += 1
        if len(self.items) < self._size:
            self.items.append(item)
        elif (at := self._random.randrange(self._seen)) < self._size:
            self.items[at] = item


@dataclass
class Sample:
    lengths: list[int] = field(default_factory=list)
    """Estimated tokens of each sampled example."""
    fixed: list[int | None] = field(default_factory=list)
    """The part of each that a cutoff should leave whole. None for plain text, of which a cutoff loses nothing."""
    trained: list[int] = field(default_factory=list)
    """The part of each that is trained."""
    shared: int = 0
    """The tokens of a system prompt and tools that all examples have. A batch computes those once."""
    rows_a_prompt: float = 1
    """How many examples have the same prompt, on average."""
    has_system_prompt: bool = False
    kinds: Counter[str] = field(default_factory=Counter)
    """Counted over all examples and not only the sample, as `labels` is."""
    labels: Labels = field(default_factory=Labels)
    spellings: dict[str, str] = field(default_factory=dict)
    """How each of the labels is written."""
    references: list[str] = field(default_factory=list)
    first: Conversation | None = None
    notices: list[str] = field(default_factory=list)

    def lengthen(self, tokens: int) -> None:
        """Count a system prompt of this many tokens in each example that has turns."""
        self.shared += tokens
        for at, fixed in enumerate(self.fixed):
            if fixed is not None:
                self.fixed[at] = fixed + tokens
                self.lengths[at] += tokens

    def classes(self) -> list[str]:
        """Return the classes and their counts as lines for the screen."""
        counts = self.labels.counts.most_common()
        lines = [f"  {count:>7,}  {shortened(self.spellings[label])}" for label, count in counts[:_SHOWN_CLASSES]]
        if len(counts) > _SHOWN_CLASSES:
            lines.append(f"  and {len(counts) - _SHOWN_CLASSES} rarer ones")
        return ["The classes:", *lines]

    def first_example(self) -> list[str]:
        """Return the first example as lines for the screen."""
        first = self.first
        if not first:
            return []
        trained = first.answers
        turns = [
            ("text" if first.plain else turn["role"]) + (" (trained)" if at in trained else "") + f": {_shown(turn)}"
            for at, turn in enumerate(first.messages)
        ]
        left_out = len(turns) - _SHOWN_TURNS
        if left_out > 0:
            turns[_SHOWN_TURNS // 2 : -_SHOWN_TURNS // 2] = [f"... {left_out} more"]
        tools = [f"tools: {len(first.tools)}"] if first.tools else []
        rejected = [f"rejected: {_shown(first.rejected)}"] if first.rejected else []
        return ["The first example:", *(f"  {line}" for line in (*tools, *turns, *rejected))]


def read_sample(config: DataConfig, keep_bad: bool) -> Sample:
    """Read as a sweep would, which also checks the templates."""
    sample = Sample()
    tally = Tally()
    sampled = Reservoir[Conversation](_MOST_EXAMPLES)
    prompts: Counter[int] = Counter()
    for conversation in read_sources(config, tally=tally, keep_bad=keep_bad):
        sample.kinds["pair" if conversation.rejected else "bad" if conversation.bad else "good"] += 1
        sample.labels.add(conversation)
        if sample.labels.short:
            answer = conversation.messages[-1]["content"]
            sample.spellings.setdefault(fold(answer), answer.strip())
        sample.first = sample.first or (None if conversation.bad else conversation)
        sample.has_system_prompt |= any(turn["role"] == "system" for turn in conversation.messages)
        if not conversation.plain and len(prompts) < _MOST_PROMPTS:
            prompts[hash(tuple(turn["content"] for turn in conversation.messages[:-1]))] += 1
        sampled.add(conversation)
    if prompts:
        sample.rows_a_prompt = prompts.total() / len(prompts)
    for conversation in sampled.items:
        fixed = 30 + 5 * len(conversation.messages) + _tool_tokens(conversation)
        sample.lengths.append(fixed + sum(estimated_tokens(_text(turn)) for turn in conversation.messages))
        sample.fixed.append(None if conversation.plain else fixed)
        sample.trained.append(sum(estimated_tokens(_text(conversation.messages[at])) for at in conversation.answers))
    if len({(one.system_prompt, dumps(one.tools)) for one in sampled.items}) == 1:
        sample.shared = estimated_tokens(sampled.items[0].system_prompt or "") + _tool_tokens(sampled.items[0])
    sample.references = references_of(conversation for conversation in sampled.items if not conversation.bad)
    sample.notices = tally.notices()
    return sample


def _tool_tokens(conversation: Conversation) -> int:
    """JSON takes more tokens than prose, and some templates indent it."""
    return len(dumps(conversation.tools)) * 2 // 5


def estimated_tokens(text: str) -> int:
    """Estimate tokens with no tokenizer. Small vocabularies spend about two on a character outside ASCII."""
    in_ascii = len(text.encode("ascii", "ignore"))
    return round(in_ascii / 3.5 + 2 * (len(text) - in_ascii))


def _text(turn: Turn) -> str:
    calls = [dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return " ".join(filter(None, [turn.get("reasoning_content"), turn["content"], *calls]))


def _shown(turn: Turn) -> str:
    if "reasoning_content" in turn:
        reasoning = f"[reasoning: {shortened(turn['reasoning_content'])}] "
    else:
        reasoning = ""
    return reasoning + shortened(_text(turn | {"reasoning_content": ""}))


def shortened(text: str, most: int = _SHOWN_CHARACTERS) -> str:
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:most])
    return f"{shown}..." if len(text) > most else shown
