"""`numeric_match`, against math-verify and GSM8K's labels."""

import json
from concurrent.futures import ThreadPoolExecutor

import math_verify
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finesweep.metrics import numeric_match
from orchestrator.metrics import fitting
from orchestrator.metrics.numbers import final_number
from tests.support import SHARED, needs_shared, read_jsonl

NUMBERS = [
    ("It is 3, so #### 1,080", "1080"),
    ("#### 18\nThat took 3 steps.", "18"),
    ("The answer is $1,234.50.", "1234.5"),
    ("It falls to -7.", "-7"),
    ("She owes -$5", "-5"),
    (r"So \boxed{42} of the 50", "42"),
    (r"\boxed{\frac{3}{4}}", "0.75"),
    (r"\boxed{1{,}000}", "1000"),
    (r"\boxed{12 \text{ cm}}", "12"),
    ("That leaves 3/4", "0.75"),
    ("About .5", "0.5"),
    # Whole numbers
    ("2 000", "2000"),
    ("1 234 567,", "1234567"),
    (r"12\,500", "12500"),
    ("Rs1,00,000", "100000"),
    ("$2.5 million", "2500000"),
    (r"\boxed{3 \text{ billion}}", "3000000000"),
    ("2 million 500 thousand", "2500000"),
    ("about 40k", "40000"),
    ("£2m", "2000000"),
    ("$1.5 B in sales", "1500000000"),
    ("4 mln", "4000000"),
    ("4 mN", "4"),
    ("3 out of 4", "0.75"),
    ("negative 5", "-5"),
    ("The result is - 5", "-5"),
    ("In total:\n- 5 eggs", "5"),
    ("一共3万5千元", "35000"),
    ("全长5千米", "5"),
    ("3 / 2", "1.5"),
    ("1½ cups", "1.5"),
    ("2 and 1/4 hours", "2.25"),
    (r"-1\dfrac12", "-1.5"),
    (r"\boxed{-\frac{1}{4}}", "-0.25"),
    (r"\frac{-1}{4}", "-0.25"),
    ("–5", "-5"),
    ("It is −5 °C", "-5"),
    (r"5 \times 10^{3}", "5000"),
    ("2.5 × 10⁻³ m", "0.0025"),
    ("6x10^2", "600"),
    ("1.5e3", "1500"),
    ("2^10", "1024"),
    (r"\boxed{\sqrt{16}}", "4"),
    ("(that is, 7)", "7"),
    ("the top-5", "5"),
    ("It is 3x faster", "3"),
    ("<<48/2=24>>24 clips", "24"),
    # Digits that are not the number
    ("12 m^2", "12"),
    (r"$12\,\text{m}^2$", "12"),
    ("9.8 m/s²", "9.8"),
    (r"$7\ \mathrm{cm}^{3}$", "7"),
    (r"3 mol s^{-1}", "3"),
    ("44 g of CO2", "44"),
    ("18 g of H_2O", "18"),
    ("5 g of Fe2(SO4)3", "5"),
    ("5 g of Ca(OH)_2", "5"),
    ("180 g of C6H12O6.", "180"),
    (r"\boxed{90^\circ}", "90"),
    (r"\boxed{x_1 = 6}", "6"),
    # Styles
    (r"\boxed{\color{red}{5}}", "5"),
    (r"\boxed{\Large \bf 5}", "5"),
    (r"\boxed{\mathbf{5}}", "5"),
    (r"\boxed{\textbf{\$5}}", "5"),
    (r"\boxed{\boldsymbol{\frac{1}{2}}}", "0.5"),
    (r"\boxed{25\%}", "25"),
    ("It is **1,200** in all.", "1200"),
    # Headings
    ("#### Step 1: add\n5+7=12\n#### Step 2: double\nThe answer is 24.", "24"),
    ("#### 1. Add\n5 + 7 = 12\n#### 2. Double\nThat gives 24.", "24"),
    ("#### 2 Ways To Count\nBoth give 24.", "24"),
    ("#### Solution\nFrom 3 boxes we get 24.", "24"),
    ("So \\boxed{24}.\n#### Check\n24 / 2 = 12", "24"),
    ("That gives 24.\n#### Step 3: check", "24"),
    ("#### Answer: 18 eggs\nThat took 3 steps.", "18"),
    ("####\n18\nThat took 3 steps.", "18"),
]


@pytest.mark.parametrize(("text", "number"), NUMBERS)
def test_the_final_number(text, number):
    assert numeric_match([text, text], [number, number + "1"]) == 0.5
    assert numeric_match([text], [number]) == numeric_match([number], [text]) == 1


@pytest.mark.parametrize(("text", "number"), [NUMBERS[at] for at in (0, 2, 3, 5, 6, 8, 9)])
def test_math_verify_reads_the_same_number(text, number):
    assert math_verify.verify(
        math_verify.parse(number), math_verify.parse(text, parsing_timeout=None), timeout_seconds=None
    )


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("0.3333333333", "1/3"),
        ("0.666667", r"\boxed{\frac{2}{3}}"),
        ("3.3333333333333335", "10/3"),
        (r"0.1\overline{6}", "1/6"),
        (r"\boxed{2π}", r"$2\pi$"),
        ("3√5", r"\boxed{\sqrt{45}}"),
        ("sqrt(2)/2", r"\boxed{\frac{\sqrt{2}}{2}}"),
        ("1.41421356", r"\sqrt2"),
        (r"\boxed{\frac{1+\sqrt{5}}{2}}", "1.618034"),
        ("at 03:45 p.m.", "3:45"),
        ("The ratio is 3 : 4.", "3:4"),
    ],
)
def test_one_number_written_in_two_ways(answer, reference):
    assert numeric_match([answer, reference], [reference, answer]) == 1


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("2 000", "1 000"),
        ("2 billion", "2 million"),
        ("2 million", "2"),
        ("$3M", "$3B"),
        ("3:45", "4:45"),
        ("3:45", "45"),
        ("2 hours and 30 minutes", "3 hours and 30 minutes"),
        ("1h 5m 20s", "2h 5m 20s"),
        ("5 ft 3 in", "6 ft 3 in"),
        ("10 minus 5", "-5"),
        ("3:45 am", "3:45 PM"),
        ("3 / 2", "1 / 2"),
        ("1 1/2", "2 1/2"),
        ("–5", "5"),
        (r"\boxed{2π}", "2"),
        ("It is 2 pi", "2"),
        (r"$3\sqrt{5}$", r"$\sqrt{5}$"),
        (r"1 + \sqrt{2}", r"3 + \sqrt{2}"),
        (r"5 \times 10^{3}", r"7 \times 10^{3}"),
        ("2^3", "3"),
        ("5²", "5"),
        ("99 cm^2", "24 cm^2"),
        ("1,5", "2,5"),
        ("1.000,50", "50"),
        ("2024-01-05", "2023-02-05"),
        ("1/2/2024", "3/2/2024"),
        ("It takes 3-5", "-5"),
        ("It takes 3-5", "2-5"),
        ("12 + 30", "42"),
        ("12 + 30", "30"),
        ("0.33", "1/3"),
        ("0.333334", "0.333333"),
        ("0.3333343", "1/3"),
        ("0.0000001", "0.0000002"),
        ("1000000.1", "1000000"),
        ("9007199254740993", "9007199254740992"),
    ],
)
def test_no_piece_of_a_number_matches(answer, reference):
    assert numeric_match([answer, reference], [reference, answer]) == 0
    assert numeric_match([answer, reference], [answer, reference]) == 1


@pytest.mark.parametrize(
    "text",
    [
        "I do not know.",
        "3 ####",
        "1/0",
        "9" * 5000,
        *(r"\boxed{2x}", r"\boxed{(1, 2)}", r"\boxed{x^2}", r"\boxed{2!}", r"\boxed{x < 2}", r"\boxed{\log 2}"),
        *("x + 2", "$2x^2$", "3 + 2i", "e^2", r"\frac{x}{2}", r"\frac{2}{x}", r"2\sqrt{x}", "ln(2)", r"\sqrt{-2}"),
    ],
    ids=lambda text: text[:20],
)
def test_what_has_no_final_number(text):
    assert final_number(text) is None


def test_a_huge_constant_is_given_up_on_any_thread():
    texts = ["9^{9^{9^{9}}}", r"\sqrt{9^{9^{9}}}", r"\pi^{99999999}", "2^" * 30 + "2", "(" * 60 + r"\pi" + ")+1" * 60]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(final_number, [*texts, "7^{2}"])) == [None] * len(texts) + [49]


@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from(["{:,}", "{}.", "${:,}.00", "so 2 + 2\n#### {}", "\\boxed{{{}}}", "**{:,}** m^2 of CO2"]),
    st.sampled_from([",", " ", "\u202f", "{,}", "\\,"]),
)
def test_a_number_reads_back_however_it_is_written(number, form, separator):
    assert final_number(form.format(number).replace(",", separator)) == number


PIECES = [*"0129 .,:/-+*^(){}$xekπ½²万\n", "####", r"\boxed{", r"\frac", r"\sqrt", " million", r"\overline{3}"]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_that_has_a_number_matches_itself(text):
    assert numeric_match([text], [text]) == (final_number(text) is not None)


@needs_shared
def test_gsm8k_is_scored_as_math_verify_scores_it():
    references = [row["answer"] for row in read_jsonl(SHARED / "data" / "gsm8k" / "test.jsonl")[:150]]
    assert fitting.task_metric(references) == "numeric_match"
    for reference in references:
        theirs = math_verify.parse(reference.rpartition("####")[2], parsing_timeout=None)[0]
        assert final_number(reference) == theirs


@needs_shared
def test_every_gsm8k_solution_has_its_label_with_or_without_the_mark():
    for name in ("train", "test"):
        for row in read_jsonl(SHARED / "data" / "gsm8k" / f"{name}.jsonl"):
            label = int(row["answer"].rpartition("####")[2].replace(",", ""))
            assert final_number(row["answer"]) == final_number(row["answer"].replace("####", "A:")) == label


@needs_shared
@pytest.mark.parametrize(("name", "score"), [("exponent", 0), ("heading", 1), ("bare-fraction", 1)])
def test_the_shared_cases(name, score):
    assert numeric_match(**json.loads((SHARED / "cases" / "open" / f"number-{name}.json").read_bytes())) == score
