"""What the model has to write after its generation prompt, to give a turn of the data.

Mostly that is the rest of the conversation as the template writes it. But many templates write a finished turn
otherwise than they prompt for it. The turn is then written after a stand-in question, where nothing that a user or a
tool said can get into it, and fitted to the prompt.
"""

import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from engine.data.conversation import Turn
from engine.data.templates.template import ChatTemplate, UnrenderableError, say

_QUESTION, _REASONING, _CONTENT = (f"{name}7f3a9c" for name in ("QUESTION", "REASONING", "CONTENT"))
_SWITCHES = ("enable_thinking", "thinking")
_NO_SPACE = dict.fromkeys(map(ord, " \t\r\n"))
TEXT_LEFT_OUT = "the chat template leaves out the text of an answer, such as that beside a tool call; it is not trained"

State = Literal["open", "closed", "neither"]


@dataclass(frozen=True)
class Brackets:
    """How a family sets reasoning apart from the answer."""

    open: str
    close: str
    inside: str
    after: str


_BRACKETS = (
    Brackets("<think>", "</think>", "\n", "\n\n"),
    Brackets("<|channel>thought", "<channel|>", "\n", ""),
    Brackets("<seed:think>", "</seed:think>", "", ""),
    Brackets("[THINK]", "[/THINK]", "", ""),
)


class AnswerWriter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.brackets = next((b for b in _BRACKETS if b.open in template.source or b.close in template.source), None)
        self._reasoning_left_out = "their reasoning is not trained: " + (
            f"the generation prompt leaves no room for it{self._advice(True, 'closed')}"
            if self._state_with() == "closed"
            else "the chat template has no place for it. To train it, put it in the answer's text"
        )
        self._reasoning_missing = (
            "the generation prompt starts the model reasoning, and an answer has none, so it is trained to end its "
            f"reasoning at once{self._advice(False, 'open')}"
        )

    def _state(self, prompt: str) -> State:
        """Return whether the prompt has begun the model's reasoning, or has already ended it."""
        if self.brackets:
            end = prompt[-100:].rstrip()
            if end.endswith((self.brackets.open, self.brackets.close)):
                return "open" if end.endswith(self.brackets.open) else "closed"
        return "neither"

    def _state_with(self, **options: bool) -> State:
        return self._state(self._template.render([say("user", _QUESTION)], None, True, **options))

    def _advice(self, value: bool, unwanted: State) -> str:
        for name in _SWITCHES:
            try:
                if self._state_with(**{name: value}) != unwanted:
                    return f". Set model.template_options: {{{name}: {str(value).lower()}}} to change the prompt"
            except UnrenderableError:
                continue
        return ""

    def prompt(self, before: list[Turn], tools: Any) -> str:
        prompt = self._unless_greeting(before, tools, prompt=True)
        if prompt is not None:
            return prompt
        exchange = [*before, say("assistant", _CONTENT), say("user", _QUESTION)]
        prompt, found, _ = self._template.render(exchange, tools).partition(_CONTENT)
        if not found:
            raise UnrenderableError("the chat template leaves out an assistant who speaks first")
        return prompt

    def _unless_greeting(self, messages: list[Turn], tools: Any, prompt: bool = False) -> str | None:
        """Return the text, or None where the template writes nothing until a user has spoken."""
        try:
            return self._template.render(messages, tools, prompt)
        except UnrenderableError:
            if any(message["role"] == "user" for message in messages):
                raise
            return None

    def write(self, prompt: str, messages: list[Turn], tools: Any) -> tuple[str, set[str]]:
        """Return the last message as it follows the prompt, and notices of what cannot be trained as it stands."""
        turn = messages[-1]
        state = self._state(prompt)
        reasoning, content = self._parts(turn, state)
        whole = self._unless_greeting(messages, tools)
        options = [whole[len(prompt) :]] if whole and whole.startswith(prompt) else []
        options = [written for written in options if self._is_sound(written, state, reasoning, content)]
        if not options or not all(_shown(options[0], reasoning, content)):
            options.append(self._composed(prompt, turn, reasoning, content, tools))
        written = max(options, key=lambda option: _shown(option, reasoning, content))
        if any(call["function"]["name"] not in written for call in turn.get("tool_calls", ())):
            raise UnrenderableError("the chat template leaves out a tool call")
        has_content, has_reasoning = _shown(written, reasoning, content)
        remarks = {
            TEXT_LEFT_OUT: not has_content,
            self._reasoning_left_out: not has_reasoning,
            self._reasoning_missing: state == "open" and not reasoning,
        }
        return written, {remark for remark, applies in remarks.items() if applies}

    def _parts(self, turn: Turn, state: State) -> tuple[str, str]:
        """Return the reasoning and the answer. Data often has both in the text, in the template's own brackets."""
        reasoning = turn.get("reasoning_content", "").strip()
        content = turn["content"].strip()
        brackets = self.brackets
        if brackets and not reasoning and (content.startswith(brackets.open) or state == "open"):
            thought, close, answer = content.removeprefix(brackets.open).partition(brackets.close)
            if close:
                return thought.strip(), answer.strip()
        return reasoning, content

    def _is_sound(self, written: str, state: State, reasoning: str, content: str) -> bool:
        """Return whether the reasoning brackets fit: one that the prompt opened closes once, and none reopens."""
        brackets = self.brackets
        if not brackets:
            return True
        opens, closes = (
            written.count(b) - reasoning.count(b) - content.count(b) for b in (brackets.open, brackets.close)
        )
        return (opens, closes) == {"open": (0, 1), "closed": (0, 0)}.get(state, (opens, min(closes, 1)))

    def _composed(self, prompt: str, turn: Turn, reasoning: str, content: str, tools: Any) -> str:
        state = self._state(prompt)
        thought = _REASONING if reasoning and state != "closed" else ""
        stand_in = {key: value for key, value in turn.items() if key != "reasoning_content"}
        stand_in |= {"content": content and _CONTENT} | ({"reasoning_content": thought} if thought else {})
        written = self._after_header(stand_in, tools)
        if self.brackets:
            written = _fitted(written, self.brackets, state, thought, prompt[len(prompt.rstrip()) :])
        parts = {_REASONING: reasoning, _CONTENT: content}
        return re.sub("|".join(parts), lambda found: parts[found[0]], written)

    def _after_header(self, turn: Turn, tools: Any) -> str:
        """Return the turn from where the speaker has been named."""
        question = say("user", _QUESTION)
        header = self._template.render([question], tools, prompt=True).rpartition(_QUESTION)[2]
        whole = self._template.render([question, turn], tools).rpartition(_QUESTION)[2]
        brackets = self.brackets
        if brackets:
            for bracket in (brackets.close, brackets.open):
                if header.rstrip().endswith(bracket):
                    header = header.rstrip().removesuffix(bracket)
        if not whole.startswith(header):  # they part ways, perhaps inside a token's name
            header = re.sub(r"[<\[][^<>\[\]]*$", "", os.path.commonprefix([header, whole]))  # noqa: RUF071
        return whole[len(header) :]


def _fitted(written: str, brackets: Brackets, state: State, thought: str, prompt_space: str) -> str:
    """Return the turn with its reasoning in brackets, less whatever part of them the prompt has already written."""
    block, close, answer = written.partition(brackets.close)
    if not close or _CONTENT in block:
        block = ""
        answer = written
    if state == "closed":
        return answer.removeprefix(prompt_space)
    if state == "neither" and thought in written:
        return written
    if thought not in block or brackets.open not in block:
        answer = answer if close else brackets.after + answer
        block = brackets.open + (f"{brackets.inside}{thought}{brackets.inside}" if thought or not close else "")
    if state == "open":
        block = block.partition(brackets.open)[2]
        block = block.removeprefix(prompt_space)
    return block + brackets.close + answer


def _shown(written: str, reasoning: str, content: str) -> tuple[bool, bool]:
    """Return whether the content is there, and the reasoning before it. Templates are free with white space."""
    if not reasoning and content in written:
        return True, True
    written, reasoning, content = (text.translate(_NO_SPACE) for text in (written, reasoning, content))
    at = written.rfind(content)
    return at >= 0, reasoning in (written[:at] if at >= 0 else written)
