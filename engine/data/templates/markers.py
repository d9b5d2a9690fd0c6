"""Text that already holds the markers that the tokenizer or its chat template is about to add."""

import re
from functools import cached_property

from engine.data.conversation import Turn
from engine.data.templates.template import ChatTemplate, say

_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)


def written_once(marker: str) -> str:
    return f"the text already has {marker}, which is trained once and not twice"


class Markers:
    def __init__(self, template: ChatTemplate, bos: str | None, eos: str | None) -> None:
        self._template = template
        self._bos = bos
        self._ends = [
            end for end in dict.fromkeys([*template.closers, template.end_of_turn, eos]) if end and end.strip()
        ]

    @cached_property
    def _headers(self) -> dict[str, str]:
        """The role that each of the template's headers opens, such as `user` for `<|im_start|>user`."""
        text = self._template.tried([say("user", "FIRST"), say("assistant", "REPLY"), say("user", "SECOND")])
        found = re.search("FIRST(.*)REPLY(.*)SECOND", text, re.DOTALL)
        assistant, user = (self._without_ends(part, leading=True) for part in found.groups()) if found else ("", "")
        if not (assistant and user):
            return {}
        return {user.replace("user", "system"): "system", assistant: "assistant", user: "user"}

    def _without_ends(self, text: str, leading: bool) -> str:
        text = text.strip()
        while end := next((end for end in self._ends if (text.startswith if leading else text.endswith)(end)), None):
            text = text.removeprefix(end).lstrip() if leading else text.removesuffix(end).rstrip()
        return text

    def without_repeats(self, messages: list[Turn], remarks: set[str]) -> list[Turn]:
        """Return the messages as bare text. Each marker that is taken out is added to `remarks`."""
        return [turn for message in messages for turn in self._turns_in(self.bare(message, remarks), remarks)]

    def bare(self, message: Turn, remarks: set[str]) -> Turn:
        text = message["content"]
        if self._bos and text.lstrip().startswith(self._bos) and text.strip() != self._bos:
            remarks.add(written_once(self._bos))
            text = text.lstrip().removeprefix(self._bos)
        for end in self._ends:
            if text.rstrip().endswith(end):
                remarks.add(written_once(end))
                text = self._without_ends(text, leading=False)
        wraps_results = "<tool_response>" in self._template.source or not self._template.takes_tools
        result = _RESULT.fullmatch(text) if message["role"] == "tool" and wraps_results else None
        if result:
            remarks.add(written_once("<tool_response>"))
            text = result[1].strip()
        return message | {"content": text}

    def _turns_in(self, message: Turn, remarks: set[str]) -> list[Turn]:
        """Return the turns of a prompt that has already been through this chat template. They are only context."""
        text = message["content"].strip()
        if not text.startswith(tuple(self._headers)):
            return [message]
        pattern = "|".join(map(re.escape, sorted(self._headers, key=len, reverse=True)))
        _, *parts = re.split(f"({pattern})", text)
        said = [self._without_ends(part, leading=False) for part in parts[1::2]]
        turns = [say(self._headers[header], own) for header, own in zip(parts[::2], said, strict=True) if own]
        if not turns or turns[-1]["role"] != message["role"]:
            return [message]
        remarks.add(written_once("the chat template's own markers"))
        earlier = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns[:-1]]
        return [*earlier, message | turns[-1]]
