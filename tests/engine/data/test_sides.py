"""Cutting, laying out and comparing the two sides of a preference."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.data import batches
from engine.data.cutting import ANSWER, CLOSING, CONTEXT, TEMPLATE, Example
from engine.data.sides import cut_pair, pair_floor
from engine.scores import summarize_rewards


def side(context, answer):
    kinds = [TEMPLATE] * 2 + [CONTEXT] * len(context) + [TEMPLATE] + [ANSWER] * len(answer) + [CLOSING]
    return Example(np.array([100, 101, *context, 102, *answer, 103]), np.array(kinds))


TOKENS = st.lists(st.integers(0, 2), max_size=30)
SIDES = st.tuples(TOKENS, TOKENS, TOKENS, TOKENS).filter(lambda parts: parts[2] != parts[3])
PAIRS = SIDES.map(lambda parts: tuple(side(parts[0], parts[1] + own) for own in parts[2:]))


@given(PAIRS, st.integers(0, 60))
def test_a_cut_pair_fits_has_one_prompt_and_still_differs(sides, room):
    cutoff = pair_floor(*sides) + room
    kept = cut_pair(*sides, cutoff).sides
    prompts, answers = ([s.ids[(s.kinds >= ANSWER) == trained].tolist() for s in kept] for trained in (False, True))
    assert prompts[0] == prompts[1]
    assert [token for token in prompts[0] if token > 2] == [100, 101, 102]
    assert answers[0] != answers[1]
    for before, after, answer in zip(sides, kept, answers, strict=True):
        whole = before.ids[before.kinds >= ANSWER].tolist()
        assert len(after) <= cutoff
        assert answer == whole[: cutoff - len(prompts[0])]
    if max(map(len, sides)) <= cutoff:
        assert [len(s) for s in kept] == [len(s) for s in sides]


@given(st.lists(PAIRS, min_size=1, max_size=5))
def test_a_pairs_prompt_is_in_a_shared_row_once(sides):
    pairs = [cut_pair(*two, 200) for two in sides]
    prompts = sum(int((pair.kinds < ANSWER).sum()) for pair in pairs)
    assert batches.share(pairs).ids.size <= batches.pack(pairs).ids.size - prompts


REWARDS = st.lists(st.integers(-3, 3), min_size=1, max_size=8)


@given(REWARDS, REWARDS)
def test_thumbs_are_compared_in_every_combination(good, bad):
    rewards = np.array([[value, 0] for value in good] + [[0, value] for value in bad], float)
    found = summarize_rewards(rewards, np.array([[True, False]] * len(good) + [[False, True]] * len(bad)))
    assert found["preference_accuracy"] == pytest.approx(np.mean([g > b for g, b in product(good, bad)]))
    assert found["reward_margin"] == pytest.approx(np.mean([g - b for g, b in product(good, bad)]))


def test_a_pair_is_compared_only_with_itself_and_a_tie_is_no_win():
    rewards = np.array([[-5.0, -6.0], [2.0, 2.0], [0.0, 3.0], [9.0, 8.0], [7.0, 0.0]])
    found = summarize_rewards(rewards, np.array([[True, True]] * 4 + [[True, False]]))
    assert (found["preference_accuracy"], found["reward_margin"]) == (0.5, -0.25)
