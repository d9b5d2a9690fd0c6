"""A tokenizer's chat template, and what probing it showed."""

from collections.abc import Sequence
from typing import Any

from engine.data.conversation import Turn
from engine.errors import InputError

_PLAIN = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}{% endfor %}"
)
_OFFERED = {"name": "OFFERED", "description": "d", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": _OFFERED}]


class UnrenderableError(InputError):
    """The chat template cannot take this record."""


def say(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def source_of(tokenizer: Any) -> str:
    """Return the template's text. A tokenizer may have several, by name."""
    found = tokenizer.chat_template or ""
    return "\n".join(found.values()) if isinstance(found, dict) else found


def _calling(*names: str) -> Turn:
    calls = [
        {"id": f"12345678{at}", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
        for at, name in enumerate(names)
    ]
    return say("assistant", "") | {"tool_calls": calls}


class ChatTemplate:
    """Renders conversations with a tokenizer's chat template. A tokenizer that has none is given a plain one."""

    def __init__(self, tokenizer: Any, adds_bos: bool) -> None:
        if not tokenizer.chat_template:
            tokenizer.chat_template = "{{ bos_token }}" + _PLAIN if adds_bos else _PLAIN
        self._tokenizer = tokenizer
        self.source = source_of(tokenizer)
        self.is_stand_in = self.source.endswith(_PLAIN)
        self._specials = {
            token for token in (*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens) if token.strip()
        }
        question = say("user", "QUESTION")
        answer = say("assistant", "REPLY")
        rules = say("system", "RULES")
        self.takes_text = True
        if not self.shows(["QUESTION", "REPLY"], [question, answer]):
            self._take_parts_or_refuse([question, answer])
        self.takes_system = self.shows(["RULES"], [rules, question], prompt=True)
        self.takes_later_system = self.shows(["RULES"], [question, answer, rules, question], prompt=True)
        round_trip = [question, _calling("CALLED"), say("tool", "RETURNED") | {"tool_call_id": "123456780"}, answer]
        self.takes_tools = self.shows(["OFFERED", "CALLED", "RETURNED"], round_trip, TOOLS)
        self.takes_parallel_calls = self.shows(["CALLED", "ALSO"], [question, _calling("CALLED", "ALSO")], TOOLS)

        self.after_answer = self.render([question, answer]).rpartition("REPLY")[2]
        between = self.tried([question, answer, question]).rpartition("REPLY")[2].partition("QUESTION")[0]
        self.closers = self._closing_tokens(between, self.render([question], prompt=True).rpartition("QUESTION")[2])
        # GLM's turns end only with the next speaker's token.
        self.end_of_turn: str = (self.closers or self._leading(between) or [tokenizer.eos_token or ""])[-1]
        self.end_of_call = self.end_of_turn
        if self.takes_tools and not self.closers:
            answered = self.tried(round_trip[:3], TOOLS).removeprefix(self.tried(round_trip[:2], TOOLS))
            self.end_of_call = next(iter(self._leading(answered) if between else ()), self.end_of_turn)

    def render(self, messages: Sequence[Turn], tools: Any = None, prompt: bool = False, **options: Any) -> str:
        if not messages:  # some versions of transformers would take it for an empty batch
            raise UnrenderableError("the conversation is empty")
        try:
            return self._tokenizer.apply_chat_template(
                [self._as_taken(message) for message in messages],
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=prompt,
                **options,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UnrenderableError(f"the chat template refuses it: {str(error)[:120]}") from error

    def _as_taken(self, message: Turn) -> Turn:
        reasoning = message.get("reasoning_content")
        if reasoning:
            message = message | {"thinking": reasoning}  # gpt-oss's name for it, which older transformers do not fill
        if self.takes_text:
            return message
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def _take_parts_or_refuse(self, exchange: list[Turn]) -> None:
        """Try the content as lists of parts, which some multimodal templates need. Raise if that fails too."""
        self.takes_text = False
        if self.shows(["QUESTION", "REPLY"], exchange):
            return
        self.takes_text = True
        why = "it leaves one of them out"
        try:
            self.render(exchange)
        except UnrenderableError as error:
            why = str(error.__cause__)[:200]
        raise InputError(
            f"the chat template cannot write a question and its answer: {why}. Name another with model.chat_template"
        )

    def tried(self, messages: list[Turn], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except UnrenderableError:
            return ""

    def shows(self, words: list[str], messages: list[Turn], tools: Any = None, prompt: bool = False) -> bool:
        text = self.tried(messages, tools, prompt)
        return all(word in text for word in words)

    def _first_special(self, text: str) -> str:
        found = [(text.find(token), -len(token), token) for token in self._specials if token in text]
        return min(found)[2] if found else ""

    def _leading(self, text: str) -> list[str]:
        token = self._first_special(text)
        return [token] if token and text.startswith(token) else []

    def _closing_tokens(self, between: str, after_question: str) -> list[str]:
        """Return the first special token after an answer, and those that always come with it and open no other turn."""
        first = self._first_special(self.after_answer)
        if not first:
            return []
        tokens = [first]
        rest = self.after_answer.partition(first)[2]
        opening = after_question.replace(self._first_special(after_question), "", 1)
        while (more := self._leading(rest)) and more[0] not in opening and "".join(tokens + more) in between:
            tokens = tokens + more
            rest = rest.removeprefix(more[0])
        return tokens

    def closed(self, written: str, calls: bool) -> tuple[str, str]:
        """Split what the template wrote for a turn into the answer and the tokens that end it.

        Whatever follows those is dropped, since the model does not generate it.
        """
        if not self.closers:
            return written, self.end_of_call if calls else self.end_of_turn
        closing = "".join(self.closers)
        answer, found, rest = written.rpartition(closing)
        if found and rest.strip() in self.after_answer:
            return answer, closing
        return written.rstrip(), ""  # a tool call may close with a token of its own
