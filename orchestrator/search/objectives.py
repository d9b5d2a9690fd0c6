"""Objectives that are scored on generated answers."""

import importlib
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from engine.errors import FinesweepError, InputError
from engine.failures.modes import TrialError
from engine.protocol import Answer
from orchestrator.hosting import callers_function
from orchestrator.search import labels
from orchestrator.spec.schema import Objective

Metric = Callable[[list[str], list[str]], float]
"""Takes the generated answers and their references."""

_CLASSIFYING: dict[str, Metric] = {"accuracy": labels.accuracy, "f1": labels.f1}
# Scripts that are written without spaces: each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\u0e00-\u0e7f"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0900-\u0dff])+")


def exact_match(answers: list[str], references: list[str], pattern: str | None = None) -> float:
    def extract(text: str) -> str | None:
        """The last match, or its first group."""
        if pattern is None:
            return text.strip()
        matches = list(re.finditer(pattern, text))
        return (matches[-1][min(1, matches[-1].re.groups)] or "").strip() if matches else None

    def equal(answer: str, reference: str) -> bool:
        wanted = extract(reference)
        return extract(answer) == (reference.strip() if wanted is None else wanted)

    return fmean(map(equal, answers, references))


class _Words:
    """`rouge_score`'s own tokenizer drops everything but a to z and digits."""

    @staticmethod
    def tokenize(text: str) -> list[str]:
        return _WORD.findall(text.lower())


def rouge_l(answers: list[str], references: list[str]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=_Words())
    return fmean(scorer.score(r, a)["rougeL"].fmeasure for a, r in zip(answers, references, strict=True))


def bleu_scorer(references: list[str]) -> Any:
    from sacrebleu.metrics import BLEU

    chinese = re.search("[\u3400-\u9fff]", "".join(references))
    return BLEU(tokenize="zh" if chinese else "13a", force=True)


def bleu(answers: list[str], references: list[str]) -> float:
    return bleu_scorer(references).corpus_score(answers, [references]).score


def _users_function(name: str, folder: Path) -> Metric:
    module_name, _, function_name = name.partition(":")
    file = folder.joinpath(*module_name.split(".")).with_suffix(".py")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that its neighbours import without hiding ours
    try:
        # By path where it lies beside the spec, since it may well be called `engine` or `metrics`.
        if file.is_file() and (found := importlib.util.spec_from_file_location(f"_objective_{module_name}", file)):
            assert found.loader
            module = sys.modules[found.name] = importlib.util.module_from_spec(found)
            found.loader.exec_module(module)
        elif function := callers_function(module_name, function_name):
            return function
        else:
            module = importlib.import_module(module_name)
        function = getattr(module, function_name)
    except Exception as error:
        raise InputError(
            f"search.objective: cannot load {name} from {folder}: {type(error).__name__}: {error}"
        ) from None
    if not callable(function):
        raise InputError(f"search.objective: {name} is not a function")
    return function


def load_metrics(objectives: Sequence[Objective], folder: Path) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for objective in (objective for objective in objectives if objective.generated):
        built_in: dict[str, Metric] = {
            "exact_match": partial(exact_match, pattern=objective.pattern),
            "rouge_l": rouge_l,
            "bleu": bleu,
            **_CLASSIFYING,
        }
        metrics[objective.name] = built_in.get(objective.name) or _users_function(objective.name, folder)
    return metrics | (_CLASSIFYING if metrics.keys() & _CLASSIFYING.keys() else {})  # either alone can mislead


class MetricError(FinesweepError):
    """A metric raised, or gave no finite number."""


def score_of(name: str, metric: Metric, answers: list[str], references: list[str]) -> float:
    try:
        if not math.isfinite(score := float(metric(answers, references))):
            raise ValueError(f"it returned {score}")
    except Exception as error:
        raise MetricError(
            f"the objective {name} failed: {type(error).__name__}: {error}. "
            "It has to take (answers, references), two lists of text, and return a finite number."
        ) from error
    return score


def try_metrics(metrics: dict[str, Metric], references: list[str], where: str = "search.objective") -> None:
    """Refuses a function that can score neither right answers nor wrong ones. Either alone may be a special case."""
    for name, metric in metrics.items():
        try:
            score_of(name, metric, list(references), list(references))
        except MetricError:
            try:
                score_of(name, metric, [*references[1:], f"{references[0]} 1"], list(references))
            except MetricError as error:
                raise InputError(f"{where}: tried on the held-out data, {error}") from None


def score_answers(metrics: dict[str, Metric], answers: Sequence[Answer]) -> dict[str, float]:
    if metrics and not answers:
        raise TrialError("bad_data", f"no held-out example has a prompt to answer, so there is no {min(metrics)}")
    return {
        name: score_of(name, metric, [a.answer for a in answers], [a.reference for a in answers])
        for name, metric in metrics.items()
    }


def baselines(metrics: dict[str, Metric], base: Sequence[Answer]) -> dict[str, float]:
    """The scores of the base model's answers and, for labels, of always giving the commonest."""
    references, scores = [answer.reference for answer in base], {}
    rivals = {"base": [answer.answer for answer in base]} if base else {}
    if base and labels.are_labels(references, metrics):
        rivals["majority"] = [labels.commonest(references)] * len(references)
    for name, metric in metrics.items():
        for rival, answers in rivals.items():
            with suppress(MetricError):  # a user's function may take only answers of the trained form
                scores[f"{rival}_{name}"] = score_of(name, metric, list(answers), list(references))
    return scores
