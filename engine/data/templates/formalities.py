"""Putting a conversation in a form that a template takes, so that nothing in it is dropped or refused."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile, zip_longest
from typing import Any

from engine.data.conversation import Conversation, Turn
from engine.data.templates.markers import Markers
from engine.data.templates.template import ChatTemplate, say

TOOLS_AS_TEXT = "the chat template has no place for their tools, so calls and results are written as plain text"
ONE_CALL_A_TURN = "the chat template takes one tool call a turn, so parallel calls are trained one after another"


@dataclass(frozen=True)
class Form:
    """A conversation as it is offered to a chat template. Each assistant turn has a `weight`: 1 if it is trained."""

    messages: list[Turn]
    tools: list[dict[str, Any]]
    remarks: frozenset[str] = frozenset()

    @property
    def uses_tools(self) -> bool:
        return Conversation(self.messages, self.tools).uses_tools


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def answer_text(message: Turn) -> str:
    """Return an assistant's turn as text, tool calls included."""
    calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def references_of(conversations: Iterable[Conversation]) -> list[str]:
    """Return the text of each answer that has a prompt."""
    return [answer_text(question.messages[-1]) for one in conversations for question in one.questions]


def forms(conversation: Conversation, trained: list[int], template: ChatTemplate, markers: Markers) -> Iterator[Form]:
    """Yield the forms to try, from the least changed to the most."""
    marked = [
        message | {"weight": int(at in trained)} if message["role"] == "assistant" else message
        for at, message in enumerate(conversation.messages)
    ]
    remarks: set[str] = set()
    form = Form(markers.without_repeats(marked, remarks), conversation.tools, frozenset(remarks))
    if form.uses_tools and template.takes_tools:
        native = form if template.takes_parallel_calls else _one_call_a_turn(form)
        yield (native := _with_system_placed(native, template))
        yield (native := _with_plain_ids(native))
        yield _alternating(_with_one_comment(native))
    yield (form := _with_system_placed(tools_as_text(form), template))
    yield _alternating(form)


def tools_as_text(form: Form) -> Form:
    if not form.uses_tools:
        return form
    spoken = [
        say("user", f"<tool_response>{m['content']}</tool_response>")
        if m["role"] == "tool"
        else {key: m[key] for key in ("weight", "reasoning_content") if key in m} | say(m["role"], answer_text(m))
        for m in form.messages
    ]
    if form.tools:
        offer = "Tools:\n" + "\n".join(_json(tool.get("function", tool)) for tool in form.tools)
        spoken.insert(int(spoken[0]["role"] == "system"), say("system", offer))
    return Form(_joined(spoken), [], form.remarks | {TOOLS_AS_TEXT})


def system_as_user(form: Form, first: int = 0) -> Form:
    moved = [m | {"role": "user"} if m["role"] == "system" else m for m in form.messages[first:]]
    return replace(form, messages=_joined(form.messages[:first] + moved))


def _with_system_placed(form: Form, template: ChatTemplate) -> Form:
    if not template.takes_system:
        return system_as_user(form)
    if not template.takes_later_system and any(message["role"] == "system" for message in form.messages[1:]):
        return system_as_user(replace(form, messages=_joined(form.messages)), first=1)
    return form


def _joined(messages: list[Turn]) -> list[Turn]:
    """Join adjacent user or system turns, since many templates insist that speakers alternate."""
    joined = messages[:1]
    for message in messages[1:]:
        if message["role"] == joined[-1]["role"] and message["role"] in ("user", "system"):
            joined[-1] = say(message["role"], f"{joined[-1]['content']}\n\n{message['content']}")
        else:
            joined.append(message)
    return joined


def _alternating(form: Form) -> Form:
    """Return the form with an empty user's turn before an assistant who speaks first, or twice."""
    messages: list[Turn] = []
    for message in _joined(form.messages):
        if message["role"] == "assistant" and not (messages and messages[-1]["role"] in ("user", "tool")):
            messages.append(say("user", ""))
        messages.append(message)
    return replace(form, messages=messages)


def _with_one_comment(form: Form) -> Form:
    """Move the text beside a call into its reasoning. gpt-oss writes either as reasoning, and refuses both at once."""
    return replace(
        form,
        messages=[
            m | {"content": "", "reasoning_content": f"{m['reasoning_content']}\n\n{m['content']}"}
            if m.get("tool_calls") and m["content"] and m.get("reasoning_content")
            else m
            for m in form.messages
        ],
    )


def _with_results(messages: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Yield each message, and the results that follow its calls: in the calls' order, where ids show it."""
    at = 0
    while at < len(messages):
        message = messages[at]
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        results = []
        if ids:
            results = list(takewhile(lambda m: m["role"] == "tool", messages[at + 1 :]))
        if all(result.get("tool_call_id", "") in ids for result in results):
            results.sort(key=lambda result: ids.index(result["tool_call_id"]))
        yield message, results
        at += 1 + len(results)


def _one_call_a_turn(form: Form) -> Form:
    if all(len(message.get("tool_calls", ())) < 2 for message in form.messages):
        return form
    messages: list[Turn] = []
    for message, results in _with_results(form.messages):
        silent = say("assistant", "") | {"weight": message.get("weight")}
        calls = [
            (silent if at else message) | {"tool_calls": [call]}
            for at, call in enumerate(message.get("tool_calls", ()))
        ]
        messages += [turn for pair in zip_longest(calls or [message], results) for turn in pair if turn]
    return Form(messages, form.tools, form.remarks | {ONE_CALL_A_TURN})


def _plain_id(given: str | None, place: tuple[int, int]) -> str:
    if given and re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(repr(given or place).encode()).hexdigest()[:9]


def _with_plain_ids(form: Form) -> Form:
    """Give each call an id of nine letters and digits, as Mistral insists, and each result its call's id and name."""
    messages: list[Turn] = []
    for message, results in _with_results(form.messages):
        given = message.get("tool_calls", ())
        calls = [call | {"id": _plain_id(call.get("id"), (len(messages), at))} for at, call in enumerate(given)]
        by_id = {old["id"]: new for old, new in zip(given, calls, strict=True) if old.get("id")}
        messages.append(message | {"tool_calls": calls} if calls else message)
        for at, result in enumerate(results):
            call = by_id.get(result.get("tool_call_id")) or calls[min(at, len(calls) - 1)]
            messages.append({"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]})
    return replace(form, messages=messages)
