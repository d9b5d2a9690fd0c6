"""A huge record gives the tokens that it would give whole, with no tokenizer call or cut of its size."""

import random
import tracemalloc
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from engine.data import cutting
from engine.data.chat import Chat
from engine.data.conversation import Conversation
from engine.data.cutting import ANSWER, CLOSING, CONTEXT, TEMPLATE, Example, cut, floor
from engine.data.templates import encoding
from engine.data.templates.encoding import Encoder
from engine.model.libraries import transformers

PIECES = ["the", " the", "n", " ", "  ", "\n", "\n\n", "12", "345", "文字", "😀", "<end>", "a" * 40, "Hello"]


@cache
def tokenizer_of(kind):
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    else:  # as Llama 2's, it puts a space in front of any text
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else [*"AU:"]
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 60, initial_alphabet=alphabet, special_tokens=["<end>"], show_progress=False
    )
    backend.train_from_iterator(["".join(random.Random(0).choices(PIECES, k=300)), " Hello" * 99], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


@given(
    st.sampled_from(["bytes", "spaces"]), st.lists(st.tuples(st.sampled_from(PIECES), st.integers(1, 40)), min_size=9)
)
def test_windows_give_the_tokens_of_the_whole_text(kind, runs):
    text, tokenizer = "".join(piece * times for piece, times in runs), tokenizer_of(kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "_WINDOW", 256)
        patch.setattr(encoding, "_OVERLAP", 128)
        ((ids, ends),) = Encoder(tokenizer).encode([text])
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    assert ids.tolist() == whole["input_ids"]
    assert ends.tolist() == [end for _, end in whole["offset_mapping"]]


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize("fast", [True, False])
def test_an_answer_does_not_take_the_last_space_of_its_prompt(kind, fast, monkeypatch):
    tokenizer = tokenizer_of(kind)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{{ '<end>' if loop.index is even else '\\nA: ' }}{% endfor %}"
    )
    monkeypatch.setattr(type(tokenizer), "is_fast", fast)
    chat, messages = Chat(tokenizer), [{"role": "user", "content": "the"}, {"role": "assistant", "content": "Hello"}]
    ((ids, kinds),) = chat.tokenize(chat.render(Conversation(messages)))
    assert ids[kinds < ANSWER].tolist() == tokenizer("the\nA: ")["input_ids"]
    assert tokenizer.decode(ids) == "the\nA: Hello<end>"


@given(st.lists(st.integers(1, 300), min_size=8, max_size=8), st.integers(0, 60))
def test_dropping_what_is_out_of_reach_does_not_change_a_cut(sizes, room):
    sizes[0], sizes[2], sizes[4] = 2, 1, 3
    kinds = np.repeat([TEMPLATE, CONTEXT, TEMPLATE, CONTEXT, TEMPLATE, ANSWER, TEMPLATE, CLOSING], sizes)
    example, cutoff = Example(np.arange(len(kinds)), kinds), floor(kinds) + room
    quick = cut(example, cutoff)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "_within_reach", lambda whole, _: whole)
        assert quick.ids.tolist() == cut(example, cutoff).ids.tolist()


def test_a_long_record_takes_a_few_bytes_a_token():
    chat, text = Chat(tokenizer_of("bytes")), "".join(random.Random(0).choices(PIECES[:9], k=400_000))
    tracemalloc.start()
    ((ids, kinds),) = chat.tokenize(
        chat.render(Conversation([{"role": "user", "content": text}, {"role": "assistant", "content": "n"}]))
    )
    assert len(cut(Example(ids, kinds), 64)) == 64
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Whole, the offsets alone take 120 bytes a token.
    assert len(ids) > 300_000 and peak < 50 * len(ids)
