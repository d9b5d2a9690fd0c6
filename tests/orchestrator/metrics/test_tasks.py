"""The metrics of JSON, numbers, labels and tool calls, against scikit-learn and math-verify."""

import json

import math_verify
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from engine.data.templates.formalities import answer_text
from engine.protocol import Answer
from finesweep.metrics import json_f1, multilabel_f1, numeric_match
from orchestrator.metrics import fitting
from orchestrator.metrics.numbers import final_number
from orchestrator.metrics.scoring import answer_metrics
from orchestrator.metrics.structured import field_scores
from orchestrator.metrics.table import METRICS
from tests.support import SHARED, needs_shared, read_jsonl

PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
JSON = st.recursive(PLAIN, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3))
FLAT = st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["x", "y", 2]), min_size=1)


def scores(name, answers, references):
    pairs = [Answer(prompt="", answer=a, reference=r) for a, r in zip(answers, references, strict=True)]
    return answer_metrics([METRICS[one] for one in (name, *METRICS[name].beside)], pairs)


def micro_f1(given_sets, wanted_sets):
    classes = MultiLabelBinarizer().fit([*given_sets, *wanted_sets, ["two", "columns"]])
    return f1_score(classes.transform(wanted_sets), classes.transform(given_sets), average="micro")


@given(st.lists(st.tuples(FLAT, FLAT), min_size=1, max_size=6))
def test_json_f1_is_scikit_learns_micro_f1_over_fields(pairs):
    sides = list(zip(*pairs, strict=True))
    expected = micro_f1(*([list(map(repr, one.items())) for one in side] for side in sides))
    assert json_f1(*([json.dumps(one) for one in side] for side in sides)) == pytest.approx(expected)


@given(st.lists(st.tuples(*[st.lists(st.sampled_from("abc"), min_size=1, unique=True)] * 2), min_size=1, max_size=6))
def test_several_labels_score_as_in_scikit_learn(pairs):
    sides = list(zip(*pairs, strict=True))
    expected = pytest.approx(micro_f1(*sides))
    assert json_f1(*([json.dumps(one) for one in side] for side in sides)) == expected
    assert multilabel_f1(*([", ".join(one) for one in side] for side in sides)) == expected


@given(JSON)
def test_the_way_that_json_is_written_does_not_count(value):
    fenced = f"```json\n{json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)}\n```"
    assert scores("json_f1", [fenced], [json.dumps(value)]) == {"json_f1": 1, "json_valid": 1, "json_exact": 1}


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ('{"a": 1.0}', '{"a": 1}', 1),
        ('{"a": true}', '{"a": 1}', 0),
        ('{"a": "1"}', '{"a": 1}', 0),
        ('{"a": 9007199254740993.0}', '{"a": 9007199254740992}', 0),
        ('["x", "x", "y"]', '["y", "x"]', 0.8),
        ('[{"a": 1}, {"a": 2}]', '[{"a": 2}, {"a": 1}]', 0),
        ('{"a": {"b": 1}}', '{"a.b": 1}', 0),
        ('{"a": 1', '{"a": 1}', 0),
        ('{"a": NaN}', '{"a": 1}', 0),
        ("no", "[]", 0),
        pytest.param("[" * 5000, "[1]", 0, id="deep"),
    ],
)
def test_json_f1_on_hard_cases(answer, reference, expected):
    assert json_f1([answer], [reference]) == expected


def test_the_table_of_fields_starts_with_the_worst():
    answer = Answer(prompt="", answer='{"a": 1, "c": [{"d": 1}]}', reference='{"a": 1, "b": 2, "c": [{"d": 2}]}')
    found = [(one.field, one.precision, one.recall) for one in field_scores([answer])]
    assert found == [("c[].d", 0, 0), ("b", None, 0), ("a", 1, 1)]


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
]


@pytest.mark.parametrize(("text", "number"), NUMBERS)
def test_the_final_number(text, number):
    assert numeric_match([text, text], [number, number + "1"]) == 0.5


@pytest.mark.parametrize(("text", "number"), [NUMBERS[at] for at in (0, 2, 3, 5, 6, 8, 9)])
def test_math_verify_reads_the_same_number(text, number):
    assert math_verify.verify(
        math_verify.parse(number), math_verify.parse(text, parsing_timeout=None), timeout_seconds=None
    )


@pytest.mark.parametrize(
    "text", ["I do not know.", r"\boxed{2\sqrt{3}}", r"\boxed{2x}", r"\boxed{(1, 2)}", "3 ####", "1/0"]
)
def test_what_has_no_final_number(text):
    assert scores("numeric_match", [text], ["2"]) == {"numeric_match": 0, "no_number": 1}


def test_a_hyphen_between_numbers_is_no_sign():
    assert final_number("It takes 3-5") == 5


@given(
    st.integers(-(10**12), 10**12), st.sampled_from(["{:,}", "{}.", "${:,}.00", "so 2 + 2\n#### {}", "\\boxed{{{}}}"])
)
def test_a_number_reads_back_however_it_is_written(number, form):
    assert final_number(form.format(number)) == number


@needs_shared
def test_gsm8k_is_scored_as_math_verify_scores_it():
    references = [row["answer"] for row in read_jsonl(SHARED / "data" / "gsm8k" / "test.jsonl")[:150]]
    assert fitting.task_metric(references) == "numeric_match"
    for reference in references:
        theirs = math_verify.parse(reference.rpartition("####")[2], parsing_timeout=None)[0]
        assert final_number(reference) == theirs


def turn(*calls, content=""):
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    return answer_text({"content": content, "tool_calls": made})


def test_tool_calls_match_as_json_and_a_turn_that_should_call_nothing_must_not():
    both = turn(("a", {"x": 1, "y": "</tool_call>"}), ("b", {}))
    pairs = [
        (turn(("b", {}), ("a", {"y": "</tool_call>", "x": 1.0}), content="Sure."), both),
        (turn(("a", {"x": True, "y": "</tool_call>"}), ("b", {})), both),
        (turn(("b", {})), both),
        ("Any words.", "You're welcome!"),
        (turn(("b", {})), "You're welcome!"),
        ('<tool_call>{"name": ', "You're welcome!"),
    ]
    found = scores("tool_call_match", *zip(*pairs, strict=True))
    assert found == {"tool_call_match": 2 / 6, "tool_call_match_on_calls": 1 / 3, "tool_name_match": 3 / 6}


@pytest.mark.parametrize(
    ("references", "metric"),
    [
        ([json.dumps({"a": n, "b": "x"}) for n in range(30)], "json_f1"),
        ([f"Think.\n#### {n}" for n in range(30)], "numeric_match"),
        ([f"{n * 7:,}" for n in range(300)], "numeric_match"),
        ([turn(("a", {})), "Done."] * 15, "tool_call_match"),
        (["billing, urgent", "billing", "refund, urgent", "billing, refund"] * 8, "multilabel_f1"),
        ([f"A sentence about the number {n}." for n in range(30)], None),
    ],
)
def test_answers_that_are_no_labels_are_refused_with_the_metric_that_fits(references, metric):
    assert fitting.task_metric(references) == metric
    assert f"Use {metric or 'exact_match'}" in fitting.why_not_labels(references, ())


@pytest.mark.parametrize(
    "labels",
    [["0", "1"], ["Paris, France", "Rome, Italy"], ['{"label": "a"}', '{"label": "b"}'], ["Yes, it is.", "No."]],
)
def test_labels_are_not_refused(labels):
    assert fitting.why_not_labels(labels, labels * 20) is None
