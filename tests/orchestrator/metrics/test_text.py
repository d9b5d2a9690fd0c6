"""The metrics on answers, on cases where a slip in their direction shows."""

import math

import pytest

from finesweep.metrics import bleu, exact_match, rouge_l


def test_exact_match_takes_the_last_match_in_both_texts():
    assert exact_match(["2 and then 7"], ["5, so 7"], r"\d+") == 1
    assert exact_match(["5 and then 8"], ["5, so 7"], r"\d+") == 0


def test_rouge_weighs_what_is_missing_as_much_as_what_is_extra():
    short, long = ["red boat"], ["the red boat sails on and on home"]
    assert rouge_l(short, long) == rouge_l(long, short) == pytest.approx(2 * 1 * 0.25 / 1.25)


def test_bleu_penalises_a_short_answer_by_its_length_alone():
    assert bleu(["a b c d e"], ["a b c d e f g h i j"]) == pytest.approx(100 * math.exp(1 - 10 / 5))


def test_exact_match_extracts_the_last_answer():
    answers, references = ["3 then #### 7", "#### 8", "no idea"], ["so #### 7", "#### 9", "#### 1"]
    assert exact_match(answers, references, r"#### (\d+)") == pytest.approx(1 / 3)
    assert exact_match([" a\n", "b"], ["a", "B"]) == 0.5


def test_rouge_and_bleu_read_chinese():
    assert rouge_l(["今天天气很好"], ["今天天气不好"]) == pytest.approx(5 / 6)
    assert rouge_l(["The café opens"], ["the café closes"]) == pytest.approx(2 / 3)
    assert 30 < bleu(["今天天气很好"], ["今天天气不好"]) < bleu(["今天天气很好"], ["今天天气很好"])


@pytest.mark.parametrize("reference", ["#### 1,080", "#### 1.5"])
def test_a_pattern_takes_no_part_of_a_number_for_the_whole(reference):
    assert exact_match(["#### 1"], [reference], r"#### (\d+)") == 0
    assert exact_match([reference], ["#### 1"], r"#### (\d+)") == 0
    assert exact_match([f"So {reference}."], [reference], r"#### (\d+)") == 1
    assert exact_match(["2,080 or 2.5"[: len(reference) - 5]], [reference], r"\d+") == 0


@pytest.mark.parametrize(
    "text", ["วันนี้อากาศดีมาก", "きょうはいいてんきですね", "コンピューターをつかいます", "今日はいい天気です"]
)
def test_bleu_reads_scripts_that_have_no_spaces(text):
    assert bleu([text], [text]) == pytest.approx(100)
    assert 30 < bleu([text[:-2]], [text]) < 100
