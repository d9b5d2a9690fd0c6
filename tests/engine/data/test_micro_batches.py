"""Sharing what examples begin with, and filling passes to a budget of tokens."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine.data import batches
from engine.data.cutting import ANSWER, CONTEXT, Example
from engine.data.micro_batches import BatchLimit, group


def example(ids, prompt, rejected=None):
    def side(tokens):
        return np.array([7, *tokens]), np.where(np.arange(len(tokens) + 1) < min(prompt, len(tokens)), CONTEXT, ANSWER)

    return Example(*side(ids), rejected=rejected and Example(*side([*ids[:prompt], *rejected])))


# Of so few kinds that many begin alike, and some are another's start or its twin.
TOKENS = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12)
EXAMPLES = st.lists(st.builds(example, TOKENS, st.integers(1, 9), st.none() | TOKENS), min_size=1, max_size=9)


def sequences(examples):
    return [tuple(side.ids) for one in examples for side in one.sides if side]


def histories(batch):
    """What attention shows each token of the row."""
    seen = []
    for (start, end), (first, last) in zip(pairwise(batch.bounds), pairwise(batch.spread_bounds), strict=True):
        keys = batch.spread[first:last]
        assert len(keys) >= end - start and (end > start or not len(keys))
        seen += [tuple(batch.ids[0, keys[: len(keys) - after]]) for after in reversed(range(end - start))]
    return seen


@given(EXAMPLES, st.integers(0, 3))
def test_in_a_shared_row_each_prediction_follows_its_own_history(examples, spare):
    packed, shared = batches.pack(examples), batches.share(examples)
    whole = [own[: at + 1] for own in sequences(examples) for at in range(len(own))]
    for batch in (shared, batches.fill(shared, len(examples) + spare)):
        seen, real = histories(batch), batch.targets != batches.IGNORED
        assert len(seen) == batch.ids.size
        assert [seen[at] for at in batch.predicting[real]] == [whole[at] for at in packed.predicting]
        assert [len(own) - 1 for own in seen[: shared.ids.size]] == batch.positions[0, : shared.ids.size].tolist()
        assert np.array_equal(batch.targets[real], packed.targets)
        assert np.array_equal(batch.answers[real], packed.answers)
    assert shared.ids.size <= len(set(whole)) + len(sequences(examples))


@given(EXAMPLES, st.integers(1, 9), st.integers(1, 60), st.sampled_from([batches.pad, batches.pack, batches.share]))
def test_each_example_is_in_one_pass_and_no_pass_outgrows_its_room(examples, most, tokens, lay_out):
    passes = group(examples, BatchLimit(most, tokens), lay_out is not batches.pad, lay_out is batches.share)
    assert sorted(at for own in passes for at in own) == list(range(len(examples)))
    for own in passes:
        assert len(own) <= most
        assert len(own) == 1 or lay_out([examples[at] for at in own]).ids.size <= tokens


@given(st.lists(st.integers(1, 99), min_size=1, max_size=30), st.integers(100, 300))
def test_no_two_packed_passes_could_have_been_one(lengths, tokens):
    examples = [example([0] * length, 1) for length in lengths]
    sizes = sorted(sum(len(examples[at]) for at in own) for own in group(examples, BatchLimit(30, tokens), True, False))
    assert len(sizes) == 1 or sizes[0] + sizes[1] > tokens
