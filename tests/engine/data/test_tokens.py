"""From conversations to labelled tokens, and from those to batches."""

import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from engine.data import batches
from engine.data.chat import Chat
from engine.data.conversation import Conversation
from engine.data.cutting import ANSWER, CLOSING, CONTEXT, TEMPLATE, Example, cut, floor
from engine.data.tokens import Examples, tokenize, vocabulary_digest
from engine.model.tiny import byte_tokenizer
from engine.protocol import DataFile
from tests.engine.plain import random_examples

TURNS = "{{ '<turn>' + m.role + '\\n' + BODY + '<end>\\n' }}"
PROMPT = "{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
FORGETFUL = "(m.content if loop.last else m.content.split('</think>')[-1])"
TEMPLATES = {
    "marks no spans": "{{ bos_token }}{% for m in messages %}"
    + TURNS.replace("BODY", "m.content")
    + "{% endfor %}"
    + PROMPT,
    "rewrites earlier turns": "{% for m in messages %}" + TURNS.replace("BODY", FORGETFUL) + "{% endfor %}" + PROMPT,
    "refuses a system turn": "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
    + TURNS.replace("BODY", "m.content")
    + "{% endfor %}"
    + PROMPT,
    "none": None,
}


def chat_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<begin> $A", special_tokens=[("<begin>", 0)]
    )
    return Chat(tokenizer)


CHATS = {name: chat_with(name) for name in TEMPLATES}


def conversation(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return Conversation([{"role": "system", "content": system}] * bool(system) + turns)


def trained_text(chat, examples):
    return "".join(chat.tokenizer.decode(ids[kinds >= ANSWER]) for ids, kinds in examples)


def cached(folder, chat, conversations):
    text = "".join(f"{found.to_json()}\n" for found in conversations)
    (folder / "data.jsonl").write_text(text, encoding="utf-8")
    file = DataFile(path=str(folder / "data.jsonl"), digest=hashlib.sha256(text.encode()).hexdigest())
    return tokenize(file, chat, vocabulary_digest(chat.tokenizer), folder / "cache", lambda _: None)


words = st.text("ab 文\n{}assistant", min_size=1, max_size=30).filter(str.strip)


@given(st.sampled_from(list(TEMPLATES)), st.lists(st.tuples(words, words), min_size=1, max_size=3), st.none() | words)
def test_every_assistant_turn_and_its_end_are_trained_and_nothing_else(template, pairs, system):
    chat = CHATS[template]
    examples = chat.tokenize(chat.render(conversation(*(text for pair in pairs for text in pair), system=system)))
    assert trained_text(chat, examples) == "".join(f"{answer}<end>" for _, answer in pairs)
    assert all(list(ids).count(0) <= 1 for ids, _ in examples), "a doubled BOS"


def test_a_turn_that_the_template_rewrites_later_is_trained_as_it_was_generated():
    chat = CHATS["rewrites earlier turns"]
    examples = chat.tokenize(chat.render(conversation("q", "<think>hm</think>one", "r", "two")))
    assert trained_text(chat, examples) == "<think>hm</think>one<end>two<end>"
    assert "hm" not in chat.tokenizer.decode(examples[1][0])


def test_tool_calls_are_trained_and_their_results_are_not():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = conversation("sum?", "", "", "two").messages
    messages[1:3] = [messages[1] | {"tool_calls": [call]}, {"role": "tool", "content": "RESULT"}]
    chat = CHATS["marks no spans"]
    examples = chat.tokenize(chat.render(Conversation(messages, tools=[{"function": {"name": "OFFER"}}])))
    assert trained_text(chat, examples) == '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><end>two<end>'
    assert all(word in chat.tokenizer.decode(examples[0][0]) for word in ("RESULT", "OFFER"))


@given(st.lists(st.integers(1, 40), min_size=7, max_size=7), st.integers(0, 150))
def test_a_cut_example_keeps_its_template_and_some_answer(sizes, room):
    kinds = np.repeat([TEMPLATE, CONTEXT, TEMPLATE, ANSWER, CLOSING, CONTEXT, ANSWER], sizes)
    cutoff = floor(kinds) + room
    short = cut(Example(np.arange(len(kinds)), kinds), cutoff)
    assert len(short) <= cutoff
    assert (np.diff(short.ids) > 0).all()
    assert (short.kinds == kinds[short.ids]).all()
    assert (short.kinds == TEMPLATE).sum() == (kinds == TEMPLATE).sum()
    assert (short.kinds == CONTEXT).any()
    answer = short.ids[short.ids >= sum(sizes[:3])]
    assert len(answer) and (answer == sum(sizes[:3]) + np.arange(len(answer))).all()


@pytest.mark.parametrize("cutoff", [8, 9, 50, 1000])
def test_plain_text_predicts_every_token_once(tmp_path, cutoff):
    passages = [Conversation([{"role": "assistant", "content": f"Part {n}. "}], plain="passage") for n in range(20)]
    examples = Examples(cached(tmp_path, CHATS["none"], passages), cutoff)
    predicted = [token for n in range(len(examples)) for token in examples[n].ids[examples[n].predicting + 1]]
    assert CHATS["none"].tokenizer.decode(predicted) == "".join(f"Part {n}. " for n in range(20))


def test_cut_and_skipped_examples_are_counted(tmp_path):
    data = [conversation("q", "a"), conversation("q" * 30, "a" * 30), conversation("q", "a", system="short rules")]
    counts = Examples(cached(tmp_path, CHATS["marks no spans"], data), 32).counts
    assert (counts.examples, counts.cut, counts.skipped) == (2, 1, 1)


def test_the_cache_is_reused_until_the_data_or_the_template_changes(tmp_path):
    def entries(template, answer):
        cached(tmp_path, CHATS[template], [conversation("q", answer)])
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/ids")}

    first = entries("none", "a")
    assert entries("none", "a") == first
    assert [len(first), len(entries("none", "b")), len(entries("marks no spans", "a"))] == [1, 2, 3]


@given(st.lists(st.integers(2, 300), min_size=1, max_size=6), st.integers(0, 3))
def test_every_layout_holds_the_same_predictions(lengths, spare):
    examples = random_examples(lengths)
    expected = [(e.ids[at], e.ids[at + 1]) for e in examples for at in e.predicting]
    filled = batches.fill(batches.pack(examples), len(examples) + spare)
    for batch in (batches.pad(examples), batches.pad(examples, 200), batches.pack(examples), filled):
        real = batch.targets != batches.IGNORED
        assert list(zip(batch.ids.flatten()[batch.predicting[real]], batch.targets[real], strict=True)) == expected
    assert len(filled.bounds) == len(examples) + spare + 2
    assert filled.bounds[-1] == filled.ids.size < sum(lengths) * 1.25 + 128
    assert not filled.positions[0, filled.bounds[: len(examples)]].any()


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 9))
def test_an_epoch_has_each_example_once_and_any_step_can_be_taken_first(examples, size, seed):
    order = batches.Order(examples, size, seed)
    steps = [order.batch(step) for step in range(1, 2 * examples // size + 2)]
    seen = [index for batch in steps for index in batch]
    assert sorted(seen[:examples]) == sorted(seen[examples : 2 * examples]) == list(range(examples))
    assert batches.Order(examples, size, seed).batch(len(steps)) == steps[-1]
