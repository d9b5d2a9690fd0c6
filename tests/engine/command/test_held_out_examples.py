"""How the hook finds examples and their answers in a program's batches."""

from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.command.hook.finesweep_examples import HeldOut, UnscorableError

TURNS = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3)


def held_out(batch, model=None, **facts):
    causal = SimpleNamespace(can_generate=lambda: True, config=None, parameters=list)
    trainer = SimpleNamespace(
        model=model or causal,
        accelerator=SimpleNamespace(state=SimpleNamespace(**facts)),
        is_fsdp_enabled=False,
        processing_class=None,
        data_collator=lambda _: {name: torch.tensor([values]) for name, values in batch.items()},
        _get_collator_with_removed_columns=lambda collator, description: collator,
    )
    return HeldOut(trainer, [{}])


@given(st.lists(TURNS, min_size=1, max_size=3), st.sampled_from(["position_ids", "attention_mask"]), st.integers(0, 3))
def test_each_answer_of_a_packed_row_gets_only_its_own_history(chats, marked_by, padding):
    tokens, labels, marks, expected = [], [], [], []
    for number, turns in enumerate(chats, 1):
        start = len(tokens)
        for asked, answered in turns:
            prompt, answer = (list(range(len(tokens) + 1, len(tokens) + 1 + size)) for size in (asked + 1, answered))
            expected.append(([*tokens[start:], *prompt], answer))
            tokens += [*prompt, *answer]
            labels += [-100] * len(prompt) + answer
        marks.append(range(len(tokens) - start) if marked_by == "position_ids" else [number] * (len(tokens) - start))
    batch = {"input_ids": tokens, "labels": labels, marked_by: list(chain(*marks))}
    padded = {name: values + [-100 if name == "labels" else 0] * padding for name, values in batch.items()}
    found = held_out(padded)
    assert sorted((one.prompt, one.reference) for one in found.questions) == sorted(expected)
    assert len(found.examples) == len(chats)


def test_what_cannot_be_scored_is_named():
    text = {"input_ids": [1, 2, 3], "labels": [1, 2, 3]}
    assert "no answer part" in held_out(text).why_no_answers
    with pytest.raises(UnscorableError, match="images"):
        held_out(text | {"pixel_values": [0.0]})
    with pytest.raises(UnscorableError, match="sharded"):
        held_out(text, deepspeed_plugin=SimpleNamespace(zero_stage=3))
    with pytest.raises(UnscorableError, match="preferences"):
        held_out({"input_ids": [1, 2], "completion_mask": [0, 1]})
