"""The built-in metrics as plain functions of `(answers, references)`, two lists of text."""

from collections.abc import Sequence

from engine.errors import InputError
from engine.protocol import Answer
from orchestrator.metrics.scoring import score_of
from orchestrator.metrics.table import METRICS, Metric
from orchestrator.spec.objectives import Objective


def _score(metric: Metric, answers: Sequence[str], references: Sequence[str]) -> float:
    if not answers or len(answers) != len(references):
        raise InputError(f"{metric.name} needs as many answers as references, and at least one of each")
    pairs = zip(answers, references, strict=True)
    return score_of(metric, [Answer(prompt="", answer=answer, reference=reference) for answer, reference in pairs])


def exact_match(answers: Sequence[str], references: Sequence[str], pattern: str | None = None) -> float:
    """Return the share of answers that equal their reference. With `pattern`, compare the last match in each."""
    return _score(Objective(name="exact_match", pattern=pattern).metric, answers, references)


def accuracy(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return the share of answers that name their reference's class."""
    return _score(METRICS["accuracy"], answers, references)


def f1(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return the mean F1 of the references' classes."""
    return _score(METRICS["f1"], answers, references)


def json_f1(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return the micro-averaged F1 over the values in the fields of the texts, parsed as JSON."""
    return _score(METRICS["json_f1"], answers, references)


def multilabel_f1(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return the micro-averaged F1 over the labels of texts such as `billing, urgent`."""
    return _score(METRICS["multilabel_f1"], answers, references)


def numeric_match(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return the share of answers whose final number equals their reference's."""
    return _score(METRICS["numeric_match"], answers, references)


def rouge_l(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return the mean ROUGE-L F-measure, from 0 to 1."""
    return _score(METRICS["rouge_l"], answers, references)


def bleu(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return the corpus BLEU, from 0 to 100."""
    return _score(METRICS["bleu"], answers, references)
