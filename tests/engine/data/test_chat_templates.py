"""Every chat template that `trl` ships, against what `apply_chat_template` gives and marker words in each turn."""

import json
import re
from datetime import datetime
from functools import cache
from itertools import groupby
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from engine.config import ModelConfig
from engine.data.chat import Chat
from engine.data.conversation import Conversation
from engine.data.cutting import ANSWER
from engine.data.templates.formalities import ONE_CALL_A_TURN, TOOLS_AS_TEXT
from engine.errors import InputError
from engine.model.chat_settings import set_template
from tests.engine.real_templates import NAMES, source, tokenizer_for, tokenizer_of

# The tokens at which each family's server stops, after an answer or a tool call. The longest prefix applies.
STOPS = {
    "": "<|im_end|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "deepseekv4": "<｜end▁of▁sentence｜> <eos>",
    "diffusion_gemma": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "gemma4": "<turn|> <|tool_response>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava": "<eos>",
    "mistral": "<eos>",
    "muse": "<|eot|>",
    "olmo3": "<eos> <|im_end|>",
    "phi3": "<|end|>",
    "phi4_mini": "<|end|>",
    "smolvlm": "<end_of_utterance>",
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "OFFER1", "parameters": PARAMETERS}}]
# Markers of what must be trained, and of what must not.
OWN, OTHERS = re.compile(r"(?:ANSWER|THOUGHT|ARGUMENT)\d"), re.compile(r"(?:ASKED|RULES|RESULT|OFFER|WRONG)\d")


def user(n):
    return {"role": "user", "content": f"Here is ASKED{n}, then?"}


def answer(n, thinks=False):
    return {"role": "assistant", "content": f"It is ANSWER{n}."} | (
        {"reasoning_content": f"So THOUGHT{n}."} if thinks else {}
    )


def inline(n):
    return {"role": "assistant", "content": f"<think>\nSo THOUGHT{n}.\n</think>\n\nIt is ANSWER{n}."}


def calling(*numbers, ids=True):
    calls = [
        {"type": "function", "function": {"name": "weather", "arguments": {"city": f"ARGUMENT{n}"}}}
        | ({"id": f"call_{n}"} if ids else {})
        for n in numbers
    ]
    results = [
        {"role": "tool", "content": f"RESULT{n}"} | ({"tool_call_id": f"call_{n}"} if ids else {}) for n in numbers
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def system(n):
    return {"role": "system", "content": f"Follow RULES{n}."}


CASES = {
    "one turn": [user(1), answer(1)],
    "several turns": [user(1), answer(1), user(2), answer(2), user(3), answer(3)],
    "system prompt": [system(1), user(1), answer(1), user(2), answer(2)],
    "later system prompt": [user(1), answer(1), system(1), user(2), answer(2)],
    "reasoning": [user(1), answer(1, True), user(2), answer(2, True)],
    "reasoning in the text": [user(1), inline(1), user(2), inline(2)],
    "context turn": [user(1), {"role": "assistant", "content": "WRONG1", "weight": 0}, user(2), answer(2)],
    "user speaks twice": [user(1), user(2), answer(1)],
    "assistant speaks first": [answer(1), user(1), answer(2)],
    "tool call": [user(1), *calling(1), answer(1), user(2), answer(2)],
    "tool calls without ids": [user(1), *calling(1, ids=False), *calling(2, ids=False), answer(1)],
    "parallel calls": [system(1), user(1), *calling(1, 2), answer(1)],
    "reasoned call": [user(1), calling(1)[0] | answer(1, True), calling(1)[1], answer(2, True)],
}


def conversation_of(case):
    return Conversation(CASES[case], TOOLS if "call" in case else [])


def given(tokenizer, messages, tools, **options):
    """The ids that `transformers` gives the model to answer; None if the template refuses or drops some of it."""
    try:
        ids = tokenizer.apply_chat_template(
            messages, tools=tools or None, add_generation_prompt=True, return_dict=False, **options
        )
    except Exception:
        return None
    return ids if set(OTHERS.findall(str([messages, tools]))) <= set(OTHERS.findall(tokenizer.decode(ids))) else None


def trained_turns(chat, texts):
    """The ids before each unbroken stretch of trained tokens, and its text."""
    turns = []
    for ids, kinds in chat.tokenize(texts):
        for trained, run in groupby(range(len(ids)), (kinds >= ANSWER).tolist().__getitem__):
            places = list(run)
            turns += [(ids[: places[0]].tolist(), chat.tokenizer.decode(ids[places]))] * trained
    return turns


@cache
def chat_of(name):
    return Chat(tokenizer_of(name))


def check(name, chat, case, oracle, **options):
    """Returns the remarks."""
    conversation = conversation_of(case)
    texts = chat.render(conversation)
    turns, remarks = trained_turns(chat, texts), {remark for text in texts for remark in text.remarks}
    trained, messages = "".join(text for _, text in turns), conversation.messages
    assert not OTHERS.findall(trained), case
    assert set(OTHERS.findall(str([messages, conversation.tools]))) == set(OTHERS.findall(texts[-1].text)), case

    excused = {"THOUGHT": "reasoning is not trained", "ANSWER1": "beside a tool call" if "reasoned" in case else "?!"}
    for marker in OWN.findall(str(messages)):
        is_excused = any(marker.startswith(key) and why in str(remarks) for key, why in excused.items())
        assert trained.count(marker) in ((0, 1) if is_excused else (1,)), (case, marker)

    stops = STOPS[max((prefix for prefix in STOPS if name.startswith(prefix)), key=len)].split()
    for _, text in turns:
        assert text.endswith(tuple(stops)) and sum(map(text.count, stops)) == 1, (case, text)
    if ONE_CALL_A_TURN not in remarks:
        places = [at for at, m in enumerate(messages) if m["role"] == "assistant" and "weight" not in m]
        assert len(turns) == len(places), case
        # Where the template cannot take the whole record, it is rewritten, and `transformers` has no say.
        if TOOLS_AS_TEXT not in remarks and given(oracle, messages[:-1], conversation.tools, **options):
            for at, (before, _) in zip(places, turns, strict=True):
                assert not at or before == given(oracle, messages[:at], conversation.tools, **options), (case, at)
    return remarks


@pytest.mark.parametrize("name", NAMES)
def test_the_model_is_trained_on_its_own_words_after_its_own_prompt(name):
    # The `_training` variants add span marks to the templates beside them, so they get only the harder cases.
    for case in ("reasoning", "parallel calls") if name.endswith("_training") else CASES:
        remarks = check(name, chat_of(name), case, tokenizer_of(name))
        if TOOLS_AS_TEXT in remarks:
            shown = given(tokenizer_of(name), CASES["tool call"][:3], TOOLS)
            assert "ARGUMENT1" not in tokenizer_of(name).decode(shown or []), "the template has a way of its own"


def with_settings(name, **settings):
    tokenizer = tokenizer_for(source(name))
    set_template(tokenizer, ModelConfig(name="m", **settings))
    return Chat(tokenizer)


@pytest.mark.parametrize("name", [n for n in NAMES if re.search("think|THINK", source(n)) and "_training" not in n])
def test_a_template_that_knows_of_reasoning_trains_it_or_names_the_option_that_does(name):
    if lost := [r for r in check(name, chat_of(name), "reasoning", tokenizer_of(name)) if "not trained" in r]:
        options = {re.search(r"\{(\w+): true\}", lost[0])[1]: True}
        for case in ("reasoning", "reasoning in the text", "reasoned call", "tool call"):
            remarks = check(name, with_settings(name, template_options=options), case, tokenizer_of(name), **options)
            assert "reasoning is not trained" not in str(remarks)


@pytest.mark.parametrize(
    ("name", "turn", "expected"),
    [
        ("deepseek_r1_distill", inline(1), "So THOUGHT1.\n</think>\n\nIt is ANSWER1.<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", answer(1), "\n</think>\n\nIt is ANSWER1.<｜end▁of▁sentence｜>"),
        ("deepseekv3_v2", answer(1, True), "<think>\nSo THOUGHT1.\n</think>\n\nIt is ANSWER1.<｜end▁of▁sentence｜>"),
        ("glm4_7", answer(1), "</think>It is ANSWER1.<|user|>"),
        ("nemotron_3_nano", answer(1), "</think>It is ANSWER1.<|im_end|>"),
        ("qwen3_8", inline(1), "So THOUGHT1.\n</think>\n\nIt is ANSWER1.<|im_end|>"),
        ("gemma4_v6", answer(1), "It is ANSWER1.<turn|>"),
    ],
)
def test_an_answer_is_fitted_to_a_prompt_that_the_template_does_not_repeat(name, turn, expected):
    ((_, text),) = trained_turns(chat_of(name), chat_of(name).render(Conversation([user(1), turn])))
    assert text == expected


def test_glm_hands_over_to_the_tool_after_a_call_and_to_the_user_after_an_answer():
    turns = trained_turns(chat_of("glm4moe"), chat_of("glm4moe").render(conversation_of("tool call")))
    assert [text.rpartition("<|")[2] for _, text in turns] == ["observation|>", "user|>", "user|>"]


@pytest.mark.parametrize("name", [name for name in NAMES if "strftime_now" in source(name)])
def test_a_pinned_date_prints_what_transformers_prints_on_that_day(name, monkeypatch):
    chat, conversation = with_settings(name, template_date="2024-02-09"), conversation_of("tool call")
    pinned = [chat.prompt_text([user(1)], tools) for tools in ([], TOOLS)]
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2024, 2, 9)))
    assert pinned == [chat_of(name).prompt_text([user(1)], tools) for tools in ([], TOOLS)]
    assert chat.render(conversation) == chat_of(name).render(conversation)
    assert "2024" in "".join(pinned)


@pytest.mark.parametrize("value", [False, 3, 1e-8, "false", 'a "b" \\n {{ c }} %} 文\n😀'])
def test_an_option_reaches_the_template_as_it_was_given(value):
    template = "\n  {% macro shown() %}{{ tone | tojson }}{% endmacro %}{{ shown() }}" + source("smollm2")
    tokenizer = tokenizer_for(template)
    expected = tokenizer.apply_chat_template([user(1)], tokenize=False, tone=value)
    set_template(tokenizer, ModelConfig(name="m", template_options={"tone": value}))
    assert tokenizer.apply_chat_template([user(1)], tokenize=False) == expected


# As Mistral's tool templates do, it insists on ids, and writes the system prompt only beside a question that is last.
STRICT = """{% for m in messages if m.role != 'system' %}
{% for id in (m.tool_calls or []) | map(attribute='id') | list + ([m.tool_call_id] if m.role == 'tool' else []) %}
{{ raise_exception('ids are nine letters and digits') if not (id and id | length == 9 and id.isalnum()) }}{% endfor %}
{% if m.role == 'user' %}[INST]{{ tools | tojson if tools }}
{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} for {{ m.tool_call_id }}[/TOOL_RESULTS]
{%- else %}{{ m.content }}{{ '[TOOL_CALLS]' + m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endif %}
{% endfor %}"""


@pytest.mark.parametrize("ids", [True, False])
def test_calls_get_the_ids_that_a_template_insists_on_and_keep_their_results(ids):
    call, *results = calling(1, 2, ids=ids)
    chat = Chat(tokenizer_for(STRICT))
    text = chat.render(Conversation([user(1), call, *(results[::-1] if ids else results), answer(1)], TOOLS))[-1]
    assert not text.remarks
    made = {
        c["function"]["arguments"]["city"][-1]: c["id"]
        for c in json.loads(re.search(r"CALLS](.*?)<eos>", text.text)[1])
    }
    assert dict(re.findall(r"RESULT(\d) for (\w+)", text.text)) == made
    assert len(set(made.values())) == 2


def test_a_system_prompt_that_only_the_generation_prompt_has_is_kept_there():
    tokenizer = tokenizer_for(STRICT)
    assert not check("mistral", Chat(tokenizer), "system prompt", tokenizer)


@pytest.mark.parametrize(
    ("template", "why"),
    [("{% for m in messages %}", "Unexpected end"), ("{{ raise_exception('no') }}", ": no"), ("{{ 1 }}", "leaves")],
)
def test_a_template_that_cannot_write_an_exchange_is_refused(template, why):
    with pytest.raises(InputError, match=why):
        Chat(tokenizer_for(template))
