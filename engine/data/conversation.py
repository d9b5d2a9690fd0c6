"""The one shape that all data takes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Turn = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Messages as chat templates take them.

    Each has a `role` (system, user, assistant or tool) and a string `content`. An assistant's may have `tool_calls`:
    `{"type": "function", "function": {"name": ..., "arguments": {...}}}`. The last message is an assistant's.

    Plain text is one assistant message that gets no chat template. A `passage` runs on into the next record, and a
    `document` ends there.
    """

    messages: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    plain: Literal["document", "passage"] | None = None

    def to_json(self) -> str:
        record = {"messages": self.messages, "tools": self.tools, "plain": self.plain}
        return json.dumps({key: value for key, value in record.items() if value}, ensure_ascii=False)


def read_conversations(path: Path) -> Iterator[Conversation]:
    """Reads back a file of `to_json` lines."""
    with path.open(encoding="utf-8", newline="\n") as lines:
        for line in lines:
            yield Conversation(**json.loads(line))
