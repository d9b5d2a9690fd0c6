"""Metrics against scikit-learn and sacrebleu, and intervals against scipy."""

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from engine.protocol import Answer
from finesweep import metrics as plain
from orchestrator.evaluation.results import classify
from orchestrator.metrics.scoring import score_answers
from orchestrator.metrics.table import METRICS, Metric

ROWS = st.lists(st.tuples(st.sampled_from(["a", "b", "c", "d", "what?"]), st.sampled_from("abc")), min_size=1)


def answered(answers, references):
    pairs = enumerate(zip(answers, references, strict=True))
    return [Answer(prompt=str(at), answer=answer, reference=reference) for at, (answer, reference) in pairs]


def scored(metric, answers, references, base=None, groups=None, notices=None):
    own, theirs = answered(answers, references), answered(base or answers, references)
    return score_answers([metric], own, theirs, groups or range(len(own)), [] if notices is None else notices)[
        metric.name
    ]


@given(ROWS)
@pytest.mark.filterwarnings("ignore:A single label")
def test_classification_agrees_with_scikit_learn(rows):
    answers, references = map(list, zip(*rows, strict=True))
    present = sorted(set(references))
    assert plain.accuracy(answers, references) == pytest.approx(metrics.accuracy_score(references, answers))
    expected = metrics.f1_score(references, answers, labels=present, average="macro")
    assert plain.f1(answers, references) == pytest.approx(expected)
    found = classify(answered(answers, references), [], "abcd")
    assert found.confusion == metrics.confusion_matrix(references, answers, labels=[*"abcd", "what?"])[:4].tolist()
    assert found.no_label == answers.count("what?")


def test_an_answer_names_a_label_apart_from_case_and_a_full_stop_unless_labels_differ_so():
    assert plain.accuracy([" Yes.\n", "NO", "yes, it is", "not no"], ["yes", "no", "yes", "no"]) == 0.5
    assert plain.accuracy(["a", "A", "A", "C"], ["a", "A", "a", "C#"]) == 0.5


@pytest.mark.parametrize("name", ["exact_match", "rouge_l", "bleu", "accuracy", "f1"])
def test_a_quick_statistic_is_the_metric_on_the_resampled_rows(name):
    random = np.random.default_rng(0)
    sentences = ["the cat sat on the mat", "the cat sat on a hat today", "a dog", "the dog sat on the mat", ""]
    rows = answered(*(random.choice(sentences[:last], 30).tolist() for last in (5, 4)))
    quick, called = METRICS[name].statistic(rows), Metric(name, function=getattr(plain, name)).statistic(rows)
    for weights in random.poisson(1, (8, 30)):
        assert quick(weights) == pytest.approx(called(weights))


def test_bleu_is_sacrebleus():
    answers, references = (
        ["the cat sat on a mat", "a dog", "it rains today"],
        ["the cat sat on the mat", "the dog", "rain"],
    )
    assert plain.bleu(answers, references) == pytest.approx(sacrebleu.corpus_bleu(answers, [references]).score)


def test_intervals_agree_with_scipy_and_differences_are_paired():
    random = np.random.default_rng(1)
    right = random.choice(["a", "b", "c"], 300, p=[0.6, 0.3, 0.1])
    base = np.where(random.random(300) < 0.6, right, "a")
    own = np.where(random.random(300) < 0.3, right, base)
    found = scored(METRICS["f1"], own.tolist(), right.tolist(), base.tolist())

    def f1(answers, references):
        each = [
            2 * ((answers == c) & (references == c)).sum(-1) / ((answers == c).sum(-1) + (references == c).sum(-1))
            for c in range(3)
        ]
        return np.mean(each, axis=0)

    def scipys(statistic):
        data = [np.searchsorted(["a", "b", "c"], column) for column in (own, base, right)]
        return stats.bootstrap(data, statistic, paired=True, method="percentile", rng=2).confidence_interval

    assert found.interval == pytest.approx(scipys(lambda o, b, r, axis: f1(o, r)), abs=0.01)
    assert found.difference_interval == pytest.approx(scipys(lambda o, b, r, axis: f1(o, r) - f1(b, r)), abs=0.01)
    assert found.majority == pytest.approx(metrics.f1_score(right, ["a"] * 300, average="macro"))


def test_a_constant_answer_never_looks_perfect_for_want_of_a_rare_class():
    assert scored(METRICS["f1"], ["yes"] * 18, ["yes"] * 16 + ["no"] * 2).interval[1] == 0.5


def test_repeating_a_prompt_does_not_narrow_the_interval():
    once, tenfold = (
        scored(METRICS["accuracy"], ["a", "b"] * 20 * n, ["a"] * 40 * n, groups=[*range(40)] * n) for n in (1, 10)
    )
    assert tenfold.interval == pytest.approx(once.interval)


def test_a_metric_that_fails_on_the_base_or_on_a_resample_still_scores_the_adapter():
    def mean(answers, references):
        assert len(set(answers)) == len(answers)
        return np.mean([int(answer) for answer in answers])

    notices = []
    found = scored(Metric("mean", function=mean), ["1", "2", "6"], ["1", "2", "3"], ["x", "y", "z"], notices=notices)
    assert (found.adapter, found.base, found.interval, len(notices)) == (3, None, None, 2)
