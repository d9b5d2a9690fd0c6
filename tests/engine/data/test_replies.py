"""What a chat template writes for a turn reads back as that turn."""

import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from trl.chat_template_utils import add_response_schema, parse_response

from engine.data.chat import Chat
from engine.data.conversation import Conversation
from engine.data.cutting import ANSWER
from engine.data.templates.tool_calls import DIALECTS, PLAIN
from tests.engine import real_templates

TYPES = {"text": "string", "code": "string", "count": "integer", "on": "boolean", "nested": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "d", "parameters": PARAMETERS}} for n in ("f", "g")
]
HARD = {"text": 'a "b", c=(d)\n\\e 天', "code": "007", "count": -7, "on": False, "nested": {"k": [1.5, None, "x"]}}
NAMES = [name for name in real_templates.NAMES if not name.endswith("_training")]


@cache
def chat_of(name):
    return Chat(real_templates.tokenizer_of(name))


def calling(*calls, content=""):
    made = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return {"role": "assistant", "content": content, "tool_calls": made}


def written(chat, turn, tools=TOOLS):
    """The prompt, and what a perfectly trained model generates before it stops."""
    rendered = chat.render_question(Conversation([{"role": "user", "content": "Go."}, turn], tools))
    start, end, _ = next(span for span in rendered.spans if span[2] == ANSWER)
    return rendered.text[:start], rendered.text[start:end]


def read_calls(chat, turn):
    return PLAIN.split(chat.replies.read(written(chat, turn)[1], turn, has_tools=True))[1]


@pytest.mark.parametrize("name", NAMES)
def test_every_template_reads_back_its_calls_and_its_text(name):
    chat = chat_of(name)
    assert chat.replies.dialect
    for turn in (calling(("f", HARD)), calling(("f", {"count": 1}), ("g", {})), calling(("g", {}), content="Wait.")):
        assert read_calls(chat, turn) == PLAIN.split(chat.replies.reference(turn))[1] != []
    for extra in ({}, {"reasoning_content": "Let me think."}):
        turn = {"role": "assistant", "content": "Plain words."} | extra
        for tools in (TOOLS, []):
            found = chat.replies.read(written(chat, turn, tools)[1], turn, has_tools=bool(tools))
            assert found.strip().removesuffix("</s>") == "Plain words."


def test_the_calls_are_those_that_transformers_parses():
    compared = 0
    turn = calling(("f", {"text": "two words", "count": 7}))
    for name in NAMES:
        try:
            tokenizer = add_response_schema(real_templates.tokenizer_for(real_templates.source(name)))
        except ValueError:  # TRL has no schema for it
            continue
        chat = chat_of(name)
        if not chat.template.takes_tools:
            continue
        prompt, generated = written(chat, turn)
        ids = [tokenizer.encode(text, add_special_tokens=False) for text in (generated + chat.end_of_turn, prompt)]
        theirs = parse_response(tokenizer, ids[0], prefix=ids[1], tools=TOOLS).get("tool_calls")
        if theirs:
            assert read_calls(chat, turn) == [call["function"] for call in theirs], name
            compared += 1
    assert compared >= 30


WORDS = st.text(st.characters(codec="utf-8", categories=["L", "N", "Zs"]) | st.sampled_from('{}[]:,"\\\n'), max_size=12)
VALUES = st.recursive(
    WORDS | st.integers() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b_c"]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm5", "gemma4", "olmo3_instruct", "gptoss", "llama3_1"])
@given(arguments=st.dictionaries(st.sampled_from(list(TYPES)), VALUES, max_size=3))
def test_any_arguments_read_back(name, arguments):
    assert json.dumps(read_calls(chat_of(name), calling(("f", arguments))), sort_keys=True) == json.dumps(
        [{"name": "f", "arguments": arguments}], sort_keys=True
    )


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4", "lfm2_2_5", "mistral_large_4"])
def test_a_call_that_is_cut_off_is_neither_a_call_nor_plain_text(name):
    chat = chat_of(name)
    turn = calling(("f", HARD))
    generated = written(chat, turn)[1]
    assert PLAIN.split(chat.replies.read(generated[: generated.index("007")], turn, has_tools=True))[1] is None


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm5", "gemma4", "lfm2_2_5", "olmo3_instruct"])
def test_a_last_call_that_is_not_closed_is_malformed(name):
    chat = chat_of(name)
    for turn in (calling(("f", {"count": 1})), calling(("f", {"count": 1}), ("g", {}))):
        unclosed = written(chat, turn)[1].removesuffix("<|tool_response>").rpartition("<")[0]
        assert PLAIN.split(chat.replies.read(unclosed, turn, has_tools=True))[1] is None


@given(st.lists(st.sampled_from([*"{}[]()=,\"'f1 ", "<tool_call>", "<|tool_call>call:", "<function_calls>"])))
def test_no_text_makes_a_reader_raise(pieces):
    for dialect in DIALECTS:
        before, _ = dialect.split("".join(pieces))
        assert "".join(pieces).startswith(before)
