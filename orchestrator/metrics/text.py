"""Metrics that compare an answer's text with its reference's. Each `_values` function gives a row for each answer."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.protocol import Answer
from engine.scores import Statistic, Weights

# Scripts that are written without spaces: each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0dff])+")
_NUMBER = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
# sacrebleu's tokenizer for Chinese leaves these in one piece.
_KANA_OR_THAI = re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")


def extract(text: str, pattern: str | None) -> str | None:
    """Return the pattern's last match in the text, or that match's first group. With no pattern, return it all."""
    if pattern is None:
        return text.strip()
    matches = list(re.finditer(pattern, text))
    if not matches:
        return None
    last = matches[-1]
    start, end = last.span(min(1, last.re.groups))
    if start < 0:
        return ""
    # A pattern such as (\d+) must not take the 1 of 1,080 or the 5 of 1.5 for the whole number.
    for number in _NUMBER.finditer(text):
        if start == last.start() and number.start() < start < number.end():
            start = number.start()
        if end == last.end() and number.start() < end < number.end():
            end = number.end()
    return text[start:end].strip()


def exact_match_values(answers: Sequence[Answer], pattern: str | None = None) -> list[list[float]]:
    values = []
    for answer in answers:
        given = extract(answer.answer, pattern)
        values.append([float(given is not None and given == extract(answer.reference, pattern))])
    return values


class _Words:
    """A tokenizer for any script, since `rouge_score`'s own drops everything but a to z and digits."""

    @staticmethod
    def tokenize(text: str) -> list[str]:
        return _WORD.findall(text.lower())


def rouge_l_values(answers: Sequence[Answer]) -> list[list[float]]:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=_Words())
    return [[scorer.score(answer.reference, answer.answer)["rougeL"].fmeasure] for answer in answers]


def _spaced(text: str) -> str:
    return _KANA_OR_THAI.sub(r" \g<0> ", text)


def bleu_values(answers: Sequence[Answer]) -> list[list[float]]:
    """Return each answer's length, its reference's, and its matching and total n-grams for n from 1 to 4."""
    from sacrebleu.metrics import BLEU

    is_chinese = any(re.search("[\u3400-\u9fff]", answer.reference) for answer in answers)
    scorer = BLEU(tokenize="zh" if is_chinese else "13a", force=True)
    scores = (scorer.corpus_score([_spaced(answer.answer)], [[_spaced(answer.reference)]]) for answer in answers)
    return [[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores]


def corpus_bleu(values: NDArray[np.float64]) -> Statistic:
    from sacrebleu.metrics import BLEU

    def statistic(weights: Weights) -> float:
        answered, wanted, *grams = (weights @ values).astype(int).tolist()
        return BLEU.compute_bleu(grams[:4], grams[4:], answered, wanted, smooth_method="exp").score

    return statistic
