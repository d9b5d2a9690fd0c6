"""What an export tells the programs that serve it, and the questions that they are checked with."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

TRIMMED = " \t\r\n"


class SystemPrompt(BaseModel, frozen=True):
    """The system prompt of the chats in `data.train`, before any of them is held out."""

    text: str | None = None
    """The system prompt that all of them have."""
    varies: bool = False


class Slot(BaseModel, frozen=True):
    """A message's place in a prompt."""

    before: str
    trims_start: bool
    trims_end: bool

    def filled(self, content: str) -> str:
        return self.before + content.lstrip(TRIMMED * self.trims_start).rstrip(TRIMMED * self.trims_end)


class TurnFormat(BaseModel, frozen=True):
    """A chat template as the fixed text between its messages, which any template language can write."""

    slots: dict[str, dict[str, Slot]]
    """By a message's role, and then the previous message's, which is empty for the first."""
    last: str
    """From the end of the user's last message to where the answer starts."""

    def render(self, messages: Sequence[dict[str, Any]]) -> str | None:
        """Return the text, or None for an order of speakers that it does not know."""
        text = ""
        previous = ""
        for message in messages:
            slot = self.slots.get(message["role"], {}).get(previous)
            if not slot:
                return None
            text = text + slot.filled(message["content"])
            previous = message["role"]
        return text + self.last if previous == "user" else None


class Probe(BaseModel, frozen=True):
    """A question, and what the adapter made of it."""

    messages: list[dict[str, Any]] | None
    """None where only its tokens are known, or where they do not say it all: it was cut, or offers tools."""
    prompt: list[int]
    reference: str
    continuation: list[int]
    """The first tokens of the right answer."""
    scored: list[bool]
    """Which of those are whole characters, since llama.cpp reports the probability of no others."""
    answer: str = ""


class Serving(BaseModel, frozen=True):
    format: TurnFormat | None
    """None if a `TurnFormat` cannot express even a single question in this chat template."""
    misrendered: list[str]
    """The kinds of conversation for which `format` and the chat template differ."""
    takes_system: bool
    bos: str
    """The BOS token, if the tokenizer adds it and prompts begin with it. Servers are then told to add it too."""
    stops: dict[int, str]
    probes: list[Probe] = []
    probes_loss: float | None = None
    """The merged model's loss on the scored tokens of the probes."""
