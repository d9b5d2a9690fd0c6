"""The metrics on answers, on cases where a slip in their direction shows."""

import math

import pytest

from orchestrator.search.objectives import bleu, exact_match, rouge_l


def test_exact_match_takes_the_last_match_in_both_texts():
    assert exact_match(["2 and then 7"], ["5, so 7"], r"\d+") == 1
    assert exact_match(["5 and then 8"], ["5, so 7"], r"\d+") == 0


def test_rouge_weighs_what_is_missing_as_much_as_what_is_extra():
    short, long = ["red boat"], ["the red boat sails on and on home"]
    assert rouge_l(short, long) == rouge_l(long, short) == pytest.approx(2 * 1 * 0.25 / 1.25)


def test_bleu_penalises_a_short_answer_by_its_length_alone():
    assert bleu(["a b c d e"], ["a b c d e f g h i j"]) == pytest.approx(100 * math.exp(1 - 10 / 5))
