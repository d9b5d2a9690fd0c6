"""Reading what a model generated, so that it compares with a reference whatever the chat template."""

import re
from collections.abc import Sequence
from functools import cached_property

from engine.data.conversation import Turn
from engine.data.templates.answers import AnswerWriter
from engine.data.templates.formalities import answer_text
from engine.data.templates.template import TOOLS, ChatTemplate, UnrenderableError, say
from engine.data.templates.tool_calls import DIALECTS, PLAIN, Call, Dialect

_CONTENT = "CONTENT7f3a9c"
_PROBE = {"name": "OFFERED", "arguments": {"a": 'b "c"\\n\nd', "e": 7, "f": {"g": [True, "h"]}}}


class ReplyReader:
    """Leaves out the reasoning and the template's own markup, and writes tool calls as `answer_text` does."""

    def __init__(self, template: ChatTemplate, writer: AnswerWriter, special_tokens: Sequence[str]) -> None:
        self._template = template
        self._writer = writer
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _written(self, turn: Turn, with_tools: bool) -> str:
        question = [say("user", "QUESTION")]
        tools = TOOLS if with_tools else None
        try:
            written, _ = self._writer.write(self._writer.prompt(question, tools), [*question, turn], tools)
        except UnrenderableError:
            return ""
        return self._past_reasoning(written)

    @cached_property
    def dialect(self) -> Dialect | None:
        """The dialect that reads back a call as this template writes it, if any does."""
        if not self._template.takes_tools:
            return PLAIN
        call = {"id": "123456780", "type": "function", "function": _PROBE}
        written = self._written(say("assistant", "") | {"tool_calls": [call]}, with_tools=True)
        return next((dialect for dialect in DIALECTS if dialect.split(written, [_PROBE])[1] == [_PROBE]), None)

    @cached_property
    def _lead(self) -> str:
        """The token after which the text starts, where the model first has to write a header of its own."""
        header = self._written(say("assistant", _CONTENT), with_tools=False).partition(_CONTENT)[0]
        found = re.search(r"<\|\w+\|>$", header)
        return found[0] if found else ""

    @property
    def drops_markup(self) -> bool:
        """Whether it can change an answer that calls no tool."""
        return bool(self._writer.brackets or self._lead)

    def _past_reasoning(self, text: str) -> str:
        brackets = self._writer.brackets
        if brackets and brackets.close in text:
            return text.partition(brackets.close)[2].lstrip()
        return text

    def reference(self, turn: Turn) -> str:
        """Return what a perfect answer reads as. Of calls that have to come one a turn, that is the first."""
        turn = turn | {"content": self._past_reasoning(turn["content"])}
        if self._template.takes_tools and not self._template.takes_parallel_calls and "tool_calls" in turn:
            turn["tool_calls"] = turn["tool_calls"][:1]
        return answer_text(turn)

    def read(self, generated: str, reference: Turn, has_tools: bool) -> str:
        """Return the answer as it is scored. `generated` still has its special tokens."""
        text = self._past_reasoning(generated)
        if not has_tools:
            return self._content(text)
        expected: list[Call] = [call["function"] for call in reference.get("tool_calls", ())]
        before, calls = (self.dialect or PLAIN).split(text, expected)
        if not calls and PLAIN.split(text)[1]:  # a chat that the template refuses is trained with its tools as text
            before, calls = PLAIN.split(text)
        if calls is None:
            malformed = self._special.sub("", text[len(before) :].removeprefix("<tool_call>"))
            return f"{self._content(before)}<tool_call>{malformed}"
        if not calls:
            return self._content(text)
        content = self._content(before).strip()
        return answer_text({"content": content, "tool_calls": [{"function": call} for call in calls]})

    def _content(self, text: str) -> str:
        if not self._lead:
            return self._special.sub("", text)
        _, lead, content = text.rpartition(self._lead)
        if lead:
            return self._special.split(content)[0]
        return self._special.sub("", text)
