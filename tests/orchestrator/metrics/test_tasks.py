"""The metrics of JSON, labels and tool calls, against scikit-learn."""

import json
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from engine.data.templates.formalities import answer_text
from engine.protocol import Answer
from finesweep.metrics import json_f1, multilabel_f1
from orchestrator.metrics import fitting
from orchestrator.metrics.scoring import answer_metrics
from orchestrator.metrics.structured import field_scores
from orchestrator.metrics.table import METRICS
from tests.support import SHARED, needs_shared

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
        ('[{"a": 1}, {"a": 2}]', '[{"a": 2}, {"a": 1}]', 1),
        ('[{"a": 1, "b": 2}, {"a": 2, "b": 1}]', '[{"a": 1, "b": 1}, {"a": 2, "b": 2}]', 0.5),
        ('[{"a": 1}, {"a": 1}, {"a": 1}]', '[{"a": 1}]', 0.5),
        ('{"o": [{"i": [{"n": 2}]}]}', '{"o": [{"i": [{"n": 9}]}, {"i": [{"n": 1}, {"n": 2}]}]}', 0.5),
        ('{"a": null, "b": null, "c": null}', '{"a": 1, "b": null, "c": null}', 0),
        ('{"a": "", "b": "", "c": ""}', '{"a": "x", "b": "", "c": ""}', 0),
        ('{"a": 1}', '{"a": 1, "b": null, "c": null}', 1),
        ('{"a": 1, "b": 2, "c": 3}', '{"a": 1, "b": null, "c": null}', 0.5),
        ('{"a": 0, "b": false}', '{"a": null, "b": null}', 0),
        ('{"a": []}', '{"a": null}', 1),
        ("[]", '{"a": []}', 0),
        ("[4, 3, 2, 1]", "[1, 2, 3, 4]", 0),
        ("[1, 2, 3, 5]", "[1, 2, 3, 4]", 0.75),
        ("[[5, 6], [1, 2]]", "[[1, 2], [5, 6]]", 1),
        ('["NN", "DT"]', '["DT", "NN"]', 0),
        ('["O", "B-PER"]', '["B-PER", "O"]', 0),
        ('["no", "yes", "yes", "no"]', '["yes", "no", "yes", "no"]', 0.5),
        ('[["Bo", "likes", "Al", "2020"]]', '[["Al", "likes", "Bo", "2020"]]', 0.5),
        ('{"a": {"b": 1}}', '{"a.b": 1}', 0),
        ('{"a": 1', '{"a": 1}', 0),
        ('{"a": NaN}', '{"a": 1}', 0),
        ("no", "[]", 0),
        pytest.param("[" * 5000, "[1]", 0, id="deep"),
    ],
)
def test_json_f1_on_hard_cases(answer, reference, expected):
    assert json_f1([answer], [reference]) == expected


OBJECTS = st.lists(FLAT, min_size=1, max_size=4)


@given(OBJECTS, OBJECTS)
def test_objects_are_paired_as_well_as_they_can_be(answer, reference):
    shorter, longer = sorted((answer, reference), key=len)
    pairings = (zip(shorter, order, strict=False) for order in permutations(longer))
    best = max(sum(len(one.items() & other.items()) for one, other in pairs) for pairs in pairings)
    expected = 2 * best / sum(map(len, answer + reference))
    assert json_f1([json.dumps(answer)], [json.dumps(reference)]) == pytest.approx(expected)


def test_each_field_is_a_sequence_or_a_set_as_all_of_its_references_show():
    references = [
        {"tags": ["noun", "verb", "noun"], "towns": ["Avon", "Bath", "Avon"]},
        {"tags": ["noun", "noun"], "towns": ["Avon", "Bath"]},
        {"tags": ["noun", "verb"], "towns": ["Bath", "Ely"]},
    ]
    for field, exact in (("towns", 1), ("tags", 2 / 3)):
        answers = [*references[:2], references[2] | {field: references[2][field][::-1]}]
        found = scores("json_f1", map(json.dumps, answers), map(json.dumps, references))
        assert (found["json_exact"], found["json_f1"] == 1) == (exact, exact == 1)


@pytest.mark.parametrize(
    ("last", "is_set"), [([1, 2, 9], True), ([5], True), ([1, 9], False), ([9, 2, 1], False), ([1, 1, 2], False)]
)
def test_sorted_whole_numbers_of_varying_count_are_a_set_of_labels(last, is_set):
    references = [*([start, start + 3] for start in range(5)), last]
    answers = [*(one[::-1] for one in references[:-1]), last]
    assert (json_f1([*map(json.dumps, answers)], [*map(json.dumps, references)]) == 1) == is_set


@pytest.mark.parametrize("empty", ['{"towns": []}', '{"town": null}', "[]"])
@pytest.mark.parametrize("prose", ["No idea.", "", '"none"'])
def test_prose_in_place_of_an_empty_answer_is_a_mistake(prose, empty):
    assert json_f1(['["Avon"]', prose, prose], ['["Avon"]', empty, empty]) == 0.5
    assert json_f1(['["Avon"]', empty, empty], ['["Avon"]', empty, empty]) == 1


@needs_shared
@pytest.mark.parametrize(("name", "score"), [("prose-for-empty", 0.4), ("first-item-missed", 0.8)])
def test_the_shared_cases(name, score):
    assert json_f1(**json.loads((SHARED / "cases" / "open" / f"json-{name}.json").read_bytes())) == score


def test_the_table_of_fields_starts_with_the_worst():
    answer = Answer(prompt="", answer='{"a": 1, "c": [{"d": 1}]}', reference='{"a": 1, "b": 2, "c": [{"d": 2}]}')
    found = [(one.field, one.precision, one.recall) for one in field_scores([answer])]
    assert found == [("c[].d", 0, 0), ("b", None, 0), ("a", 1, 1)]


def test_an_answer_with_no_number_is_counted():
    assert scores("numeric_match", ["I do not know.", "2"], ["2", "2"]) == {"numeric_match": 0.5, "no_number": 1}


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
    assert found == {"tool_call_match": 1 / 5, "tool_call_match_on_calls": 1 / 3, "tool_name_match": 2 / 5}


def test_silence_earns_nothing_and_neither_does_calling_at_every_turn():
    call = turn(("a", {}))
    references = [call] * 4 + ["Done."] * 16
    silent, eager, always = ([call] * count + ["Fine."] * (20 - count) for count in (0, 9, 20))
    found = [scores("tool_call_match", answers, references) for answers in (silent, eager, always, references)]
    assert [one["tool_call_match"] for one in found] == [0, 4 / 9, 4 / 20, 1]


@pytest.mark.parametrize(
    "answer",
    [
        '<tool_call>{"name": "a", "arguments": {}}',
        '<tool_call>{"name": "a", "arguments": {}} and so on</tool_call>',
        '<tool_call>{"name": "a", "parameters": {"made": "up"}}</tool_call>',
        '<tool_call>{"name": "a", "arguments": {}, "made": "up"}</tool_call>',
    ],
)
def test_a_call_that_no_server_would_run_as_the_reference_is_wrong(answer):
    assert scores("tool_call_match", [answer], [turn(("a", {}))])["tool_call_match"] == 0


@pytest.mark.parametrize(("name", "rows"), [("tool_call_match", [[1], [0]]), ("judge_score", [[0.5, 1], [0, 0]])])
def test_rows_that_format_3_stored_keep_their_score(name, rows):
    assert METRICS[name].summarize(np.array(rows, float))(np.ones(2, np.intp)) == 0.5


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
