"""Conversations to tokens, each marked as template, context or answer.

Chat templates rarely mark their assistant spans, so a span is found by rendering the conversation up to the turn and
through it. That is also what the model sees when it generates the turn.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jinja2 import TemplateError

from engine.data.conversation import Conversation, Turn
from engine.data.cutting import ANSWER, CLOSING, CONTEXT, TEMPLATE

# Shorter text could be mistaken for the template's own words, and is not worth cutting.
_SHORTEST_CUTTABLE = 12
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}{% endfor %}"
)


class UnrenderableError(Exception):
    """The chat template cannot take this record."""


@dataclass
class Rendered:
    text: str
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """Start, end and kind of the characters that are not template."""
    answer_bytes: int = 0


def _say(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def answer_text(message: Turn) -> str:
    """An assistant's turn as text, tool calls included."""
    calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


class Chat:
    """A tokenizer, and what probing its chat template showed. One with no template is given a plain one."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        adds_bos = tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self._bos = tokenizer.bos_token if adds_bos else ""
        if not tokenizer.chat_template:
            tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + _PLAIN_TEMPLATE
        question, answer = _say("user", "QUESTION"), _say("assistant", "REPLY")
        self._takes_system = self._shows(["RULES"], [_say("system", "RULES"), question, answer])
        function = {"name": "OFFERED", "description": "d", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "123456789", "type": "function", "function": {"name": "CALLED", "arguments": {"a": 1}}}
        result = _say("tool", "RETURNED") | {"tool_call_id": "123456789"}
        self._takes_tools = self._shows(
            ["OFFERED", "CALLED", "RETURNED"],
            [question, _say("assistant", "") | {"tool_calls": [call]}, result, answer],
            [{"type": "function", "function": function}],
        )
        closing = self._first_special(self._render([question, answer]).rpartition("REPLY")[2])
        self._closes_turns = closing is not None
        # GLM's turns end only with the next speaker's token.
        following = self._render([question, answer, question]).rpartition("REPLY")[2].partition("QUESTION")[0]
        self.end_of_turn: str = closing or self._first_special(following, at_start=True) or tokenizer.eos_token or ""

    def _render(self, messages: Sequence[Turn], tools: Any = None, prompt: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages), tools=tools or None, tokenize=False, add_generation_prompt=prompt
        )

    def _shows(self, words: list[str], messages: list[Turn], tools: Any = None) -> bool:
        try:
            text = self._render(messages, tools)
        except (TemplateError, TypeError):
            return False
        return all(word in text for word in words)

    def _first_special(self, text: str, at_start: bool = False) -> str | None:
        specials = {*self.tokenizer.get_added_vocab(), *self.tokenizer.all_special_tokens}
        found = [(text.find(token), -len(token), token) for token in specials if token.strip() and token in text]
        return min(found)[2] if found and not (at_start and min(found)[0]) else None

    def _adapt(self, conversation: Conversation) -> tuple[list[Turn], list[dict[str, Any]]]:
        """Writes what the template would drop or refuse, tools and system prompts, into turns that it takes."""
        messages, tools = conversation.messages, conversation.tools
        if not self._takes_tools and (tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)):
            offer = [_say("system", "Tools:\n" + "\n".join(_json(t.get("function", t)) for t in tools))] * bool(tools)
            spoken = [
                _say("user", f"<tool_response>{m['content']}</tool_response>")
                if m["role"] == "tool"
                else _say(m["role"], answer_text(m))
                for m in messages
            ]
            at = int(messages[0]["role"] == "system")
            messages, tools = _join_neighbours([*spoken[:at], *offer, *spoken[at:]]), []
        if not self._takes_system:
            messages = _join_neighbours([m | {"role": "user"} if m["role"] == "system" else m for m in messages])
        return messages, tools

    def render(self, conversation: Conversation, last_turn_only: bool = False) -> list[Rendered]:
        """One text that trains every assistant turn, or several where the template rewrites earlier turns."""
        if conversation.plain:
            return [self._render_plain(conversation)]
        messages, tools = self._adapt(conversation)
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        texts: list[Rendered] = []
        for turn in turns[-1:] if last_turn_only else turns:
            try:
                text, start, answer_end = self._through(messages[: turn + 1], tools)
            except (TemplateError, TypeError) as error:
                raise UnrenderableError(f"the chat template refuses it: {str(error)[:120]}") from error
            if not texts or not text[:start].startswith(texts[-1].text):
                texts.append(Rendered("", _context_spans(text[:start], messages[:turn])))
            texts[-1].text = text
            texts[-1].spans += [(start, answer_end, ANSWER), (answer_end, len(text), CLOSING)]
            texts[-1].answer_bytes += len(answer_text(messages[turn]).encode())
        return texts

    def _through(self, messages: list[Turn], tools: Any) -> tuple[str, int, int]:
        """The text through the last turn's end-of-turn token, and where that turn's answer starts and ends."""
        text = self._render(messages, tools)
        content = messages[-1]["content"].strip()
        if len(messages) == 1:
            start = max(text.rfind(content), 0)
        else:
            prompt = self._render(messages[:-1], tools, prompt=True)
            start = len(prompt) if text.startswith(prompt) else len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
            if start < len(prompt) and content and content not in text[start:]:
                # The answer began like something that only the generation prompt has, such as `<think>`.
                start = min(start, at) if (at := text.rfind(content)) >= 0 else start
        if not self._closes_turns:
            return text + self.end_of_turn, start, len(text)
        end = text.rfind(self.end_of_turn, start)
        if end < 0:  # a tool call may close with a token of its own
            return text.rstrip(), start, len(text.rstrip())
        return text[: end + len(self.end_of_turn)], start, end

    def _render_plain(self, conversation: Conversation) -> Rendered:
        content = conversation.messages[0]["content"]
        text = content + (self.tokenizer.eos_token or "") * (conversation.plain == "document")
        return Rendered(text, [(0, len(content), ANSWER), (len(content), len(text), CLOSING)], len(content.encode()))

    @property
    def document_start(self) -> list[int]:
        return [self.tokenizer.bos_token_id] if self._bos else []

    def prompt_ids(self, messages: list[Turn], plain: bool = False) -> list[int]:
        """What the model is given to answer these messages, or to continue plain text."""
        if plain:
            return self.document_start + self._ids(messages[-1]["content"])
        return self._ids(self._render(*self._adapt(Conversation(messages)), prompt=True))

    def _ids(self, text: str) -> list[int]:
        # The template writes any BOS itself.
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def tokenize(self, texts: Sequence[Rendered]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's token ids, and their kinds."""
        if not texts:
            return []
        fast = self.tokenizer.is_fast
        encoded = self.tokenizer(
            [t.text for t in texts],
            add_special_tokens=False,
            return_offsets_mapping=fast,
            return_attention_mask=False,
            verbose=False,
        )
        examples = []
        for index, (rendered, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
            kinds = np.full(len(ids), TEMPLATE, np.uint8)
            ends = np.array([end for _, end in encoded["offset_mapping"][index]]) if fast else None
            for start, end, kind in rendered.spans:
                if ends is None:
                    first, last = (len(self._ids(rendered.text[:at])) for at in (start, end))
                else:  # a token belongs to the span that holds its last character
                    first, last = ends.searchsorted((start, end), side="right")
                kinds[first:last] = kind
            examples.append((np.array(ids, np.int32), kinds))
        return examples


def _join_neighbours(messages: list[Turn]) -> list[Turn]:
    """Joins adjacent user or system turns, since many templates insist that speakers alternate."""
    joined = messages[:1]
    for message in messages[1:]:
        if message["role"] == joined[-1]["role"] and message["role"] in ("user", "system"):
            joined[-1] = _say(message["role"], f"{joined[-1]['content']}\n\n{message['content']}")
        else:
            joined.append(message)
    return joined


def _context_spans(prompt: str, messages: list[Turn]) -> list[tuple[int, int, int]]:
    spans, end = [], len(prompt)
    for message in reversed(messages):
        content = message["content"].strip()
        if len(content) >= _SHORTEST_CUTTABLE and (at := prompt.rfind(content, 0, end)) >= 0:
            spans.append((at, at + len(content), CONTEXT))
            end = at
    return spans
