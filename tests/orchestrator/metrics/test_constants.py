"""The best answer that ignores the prompt, for each metric."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.protocol import Answer
from orchestrator.metrics.scoring import Score, answer_metrics, answered_with, constant_answers, score_of
from orchestrator.metrics.table import METRICS

CALL = '<tool_call>{"name": "ring", "arguments": {}}</tool_call>'


def right(references):
    texts = [one if isinstance(one, str) else json.dumps(one) for one in references]
    return [Answer(prompt=str(at), reference=text, answer=text) for at, text in enumerate(texts)]


def constant(name, references):
    found = constant_answers([METRICS[name]], right(references))
    return found[name][0].answer if found else None


@pytest.mark.parametrize(
    ("name", "references", "expected"),
    [
        ("accuracy", ["no", "yes", "yes"], "yes"),
        ("exact_match", ["One sentence.", "Another.", "Another."], "Another."),
        ("exact_match", ["One sentence.", "Another."], None),
        ("rouge_l", ["One sentence.", "Another.", "Another."], None),
        ("rouge_l", ["no", "yes", "yes"] * 4, "yes"),
        ("numeric_match", ["So 3.", "So 3.", "It is 4", "2 + 2\n#### 4.0", "8/2 = 4"], "It is 4"),
        ("multilabel_f1", ["a, b", "a, c", "b, a, d", "e, b"], "a, b"),
        ("tool_call_match", [CALL, "Hello."], ""),
    ],
)
def test_each_metric_has_its_own_constant_answer_or_none(name, references, expected):
    assert constant(name, references) == expected


def test_json_takes_each_fields_commonest_value_though_no_answer_has_them_all():
    references = [
        {"food": "thai", "area": "west", "price": {"level": 2.5}},
        {"food": "thai", "area": "east", "price": {"level": 1}, "view": "river"},
        {"food": "fish", "area": "east", "price": {"level": 2.5}},
        {"food": "thai", "area": "east", "price": {"level": 3}},
    ]
    expected = {"food": "thai", "area": "east", "price": {"level": 2.5}, "view": None}
    assert json.loads(constant("json_f1", references)) == expected
    figures = answer_metrics([METRICS["json_f1"], METRICS["json_exact"]], right(references), base=right(references))
    assert figures["constant_json_f1"] == 2 * 8 / (12 + 13) and figures["constant_json_exact"] == 1 / 4
    assert not [name for name in figures if "majority" in name]


def test_a_field_that_is_mostly_empty_is_filled_where_that_scores_better():
    assert json.loads(constant("json_f1", [{"tags": []}] * 3 + [{"tags": ["a"]}] * 2)) == {"tags": ["a"]}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", "a", 0.1]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@given(st.lists(JSON, min_size=1, max_size=5))
def test_no_reference_is_a_better_constant_for_whole_answers(values):
    answers = right(map(json.dumps, values))
    metric = METRICS["json_exact"]
    commonest = max(map([one.reference for one in answers].count, (one.reference for one in answers)))
    best = answered_with(answers, [constant("json_exact", map(json.dumps, values))] * len(answers))
    assert score_of(metric, best) >= commonest / len(answers)


def test_labels_keep_the_name_majority_and_old_results_still_load():
    figures = answer_metrics([METRICS["accuracy"]], right("aab"), base=right("aab"))
    assert figures["constant_accuracy"] == figures["majority_accuracy"] == 2 / 3
    old = Score.model_validate({"adapter": 1, "base": 0, "majority": 0.5, "majority_difference_interval": [0.1, 0.9]})
    assert (old.constant, old.constant_difference_interval) == (0.5, (0.1, 0.9))
    assert old.model_dump()["majority"] == 0.5 and Score.model_validate_json(old.model_dump_json()) == old
