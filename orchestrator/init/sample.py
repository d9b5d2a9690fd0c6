"""What the first records of a data file show about the sweep that it needs."""

from collections import Counter
from dataclasses import dataclass, field
from json import dumps

from engine.config import DataConfig
from engine.data.conversation import Conversation, Labels, Turn
from engine.data.readers.records import Tally
from engine.data.sources import read_sources
from engine.data.templates.formalities import references_of

# Far enough to pass the first class of a file that is sorted by its labels.
_MOST_EXAMPLES = 20_000
_MOST_TOKENS = 10**7
_SHOWN_CHARACTERS = 300
_SHOWN_TURNS = 6


@dataclass
class Sample:
    lengths: list[int] = field(default_factory=list)
    """Estimated tokens of each example."""
    fixed: list[int | None] = field(default_factory=list)
    """The part of each that a cutoff should leave whole. None for plain text, of which a cutoff loses nothing."""
    kinds: Counter[str] = field(default_factory=Counter)
    labels: Labels = field(default_factory=Labels)
    references: list[str] = field(default_factory=list)
    first: Conversation | None = None
    notices: list[str] = field(default_factory=list)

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
    tokens = 0
    for conversation in read_sources(config, tally=tally, keep_bad=keep_bad):
        # JSON takes more tokens than prose, and some templates indent it.
        fixed = 30 + 5 * len(conversation.messages) + (len(dumps(conversation.tools)) * 2 // 5)
        sample.lengths.append(fixed + sum(estimated_tokens(_text(turn)) for turn in conversation.messages))
        sample.fixed.append(None if conversation.plain else fixed)
        sample.kinds["pair" if conversation.rejected else "bad" if conversation.bad else "good"] += 1
        sample.labels.add(conversation)
        if not conversation.bad:
            sample.references += references_of([conversation])
        sample.first = sample.first or (None if conversation.bad else conversation)
        tokens += sample.lengths[-1]
        if len(sample.lengths) >= _MOST_EXAMPLES or (tokens > _MOST_TOKENS and len(sample.lengths) > 1):
            sample.notices = [f"In the first {len(sample.lengths):,} examples:"] if tally.notices() else []
            break
    sample.notices += tally.notices()
    return sample


def estimated_tokens(text: str) -> int:
    """Return a rough count, with no tokenizer: small vocabularies spend about two tokens
    on a character outside ASCII.
    """
    in_ascii = len(text.encode("ascii", "ignore"))
    return round(in_ascii / 3.5 + 2 * (len(text) - in_ascii))


def _text(turn: Turn) -> str:
    calls = [dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return " ".join(filter(None, [turn.get("reasoning_content"), turn["content"], *calls]))


def _shown(turn: Turn) -> str:
    if "reasoning_content" in turn:
        reasoning = f"[reasoning: {_short(turn['reasoning_content'])}] "
    else:
        reasoning = ""
    return reasoning + _short(_text(turn | {"reasoning_content": ""}))


def _short(text: str) -> str:
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:_SHOWN_CHARACTERS])
    return f"{shown}..." if len(text) > _SHOWN_CHARACTERS else shown
