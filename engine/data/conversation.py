"""The one shape that all data takes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

Turn = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Messages as chat templates take them.

    Each has a `role` (system, user, assistant or tool) and a string `content`. An assistant's may have `tool_calls`:
    `{"type": "function", "function": {"name": ..., "arguments": {...}}}`, `reasoning_content`, and `"weight": 0` if it
    is only context. The last message is an assistant's, and is never only context.

    Plain text is one assistant message that gets no chat template. A `passage` runs on into the next record, and a
    `document` ends there.
    """

    messages: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    plain: Literal["document", "passage"] | None = None
    rejected: Turn | None = None
    """Makes this a pair: a worse answer in the place of the last message, which is the chosen one."""
    bad: bool = False
    """The last message is an answer to avoid, and has no better one beside it."""
    group: str = field(default="", compare=False)
    """Its cell in the column `data.group_by`. Only the split needs it, so it is not stored."""
    record: dict[str, Any] = field(default_factory=dict, compare=False)
    """The row of the user's file that it was read from. That is not stored either."""
    unread: list[str] = field(default_factory=list, compare=False)
    """The filled columns of `record` that it leaves out."""

    @property
    def answers(self) -> list[int]:
        """The indices of the messages to learn from. Of a pair or a bad answer, that is only the last."""
        if self.rejected or self.bad:
            return [len(self.messages) - 1]
        return [at for at, turn in enumerate(self.messages) if turn["role"] == "assistant" and turn.get("weight") != 0]

    @property
    def questions(self) -> list["Conversation"]:
        """The conversation up to and including each answer that has a prompt."""
        return [Conversation(self.messages[: at + 1], self.tools) for at in self.answers if at]

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in self.messages)

    @property
    def system_prompt(self) -> str | None:
        first = self.messages[0]
        return first["content"] if first["role"] == "system" else None

    @property
    def sides(self) -> list["Conversation"]:
        """This conversation and, if it is a pair, the same with the rejected answer, marked bad."""
        if not self.rejected:
            return [self]
        return [self, replace(self, messages=[*self.messages[:-1], self.rejected], rejected=None, bad=True)]

    def to_json(self) -> str:
        record = {key: value for key, value in vars(self).items() if value and key not in ("group", "record", "unread")}
        return json.dumps(record, ensure_ascii=False)


def read_conversations(path: Path, keep_bad: bool = False) -> Iterator[Conversation]:
    """Read back a file of `to_json` lines. Answers that are marked bad are skipped, unless `keep_bad`."""
    with path.open(encoding="utf-8", newline="\n") as lines:
        for line in lines:
            conversation = Conversation(**json.loads(line))
            if keep_bad or not conversation.bad:
                yield conversation
