"""How one adapter did on one file, beside its base model. It is kept with the trial, and never ranks it."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from engine.files import write_whole
from engine.protocol import Value
from orchestrator.metrics.scoring import Score
from orchestrator.metrics.structured import FieldScore
from orchestrator.metrics.table import METRICS
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, SAMPLE_ANSWERS, TrialFiles, read_answers

EVAL_RESULTS = "judgements"
WORST_SHOWN = 5
SAMPLES_SHOWN = 3
Kind = Literal["held_out", "test", "retain", "file"]


class Classification(Value):
    labels: list[str]
    confusion: list[list[int]]
    """A row for each right label, and a column for each answered one. The last column is for no label."""
    no_label: int
    base_no_label: int | None
    majority_label: str


class Exchange(Value):
    prompt: str
    reference: str
    answer: str
    base: str | None = None
    """The base model's answer."""
    reason: str | None = None
    """The judge's reason for its grade."""


class EvalResult(Value):
    kind: Kind
    """`file` is `finesweep evaluate`. The others end a sweep."""
    trial: int
    source: str
    """The file's name, or the key that gave it."""
    data_digest: str
    examples: int
    metrics: dict[str, Score]
    classification: Classification | None = None
    fields: list[FieldScore] = []
    """The `json_f1` of each field."""
    overlap: int | None = None
    """How many examples have a prompt or a group that was trained on. None if that is not known."""
    worst: list[Exchange] = []
    answers: list[Exchange] = []
    """Every answer that was generated, in the file's order."""
    answer_groups: list[str] = []
    """For each of `answers`, as in `RowScores`."""
    notices: list[str] = []

    @property
    def key(self) -> str:
        """The name that it is stored under. A later result of the same kind, or on the same file, replaces it."""
        if self.kind != "file":
            return self.kind
        return f"{_plain(Path(self.source).stem)[:60]}-{self.data_digest[:8]}"

    def flat_metrics(self) -> dict[str, float]:
        """Return the figures under names that no ranking column has."""
        prefix = f"evaluate/{self.key}/" if self.kind == "file" else f"{self.kind}/"
        values: dict[str, float | None] = {"examples": self.examples, "overlap": self.overlap}
        values["no_label"] = self.classification.no_label if self.classification else None
        # An earlier result on this file may have had any of ours.
        ours = {key for name in METRICS for key in _keys_of(name)}
        for name, score in self.metrics.items():
            key = _plain(name)
            while score.is_own and not (ours | values.keys()).isdisjoint(_keys_of(key)):
                key = f"own_{key}"
            majority = score.constant if self.classification else None
            figures = (score.adapter, *(score.interval or (None, None)), score.base, score.constant, majority)
            values |= dict(zip(_keys_of(key), figures, strict=True))
        return {prefix + name: value for name, value in values.items() if value is not None}

    def public(self) -> dict[str, Any]:
        """Return it as `evaluate --json` prints it."""
        return self.model_dump(mode="json", exclude={"kind", "answers", "answer_groups"})


def _keys_of(name: str) -> tuple[str, ...]:
    return name, f"{name}_low", f"{name}_high", f"base_{name}", f"constant_{name}", f"majority_{name}"


def _plain(name: str) -> str:
    """Return the name with only the characters that MLflow takes in a key."""
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:100] or hashlib.sha256(name.encode()).hexdigest()[:8]


def keep_eval_result(files: TrialFiles, result: EvalResult) -> None:
    """Keep a result in the trial's artifacts, and in its journal, which takes it to MLflow."""
    (files.artifacts / EVAL_RESULTS).mkdir(parents=True, exist_ok=True)
    write_whole(files.artifacts / EVAL_RESULTS / f"{result.key}.json", result.model_dump_json())
    files.journal.append(metrics=result.flat_metrics(), folder=EVAL_RESULTS)


def read_eval_results(folder: Path | None) -> list[EvalResult]:
    paths: Iterable[Path] = sorted(folder.glob("[!.]*.json")) if folder else ()
    order = ("held_out", "test", "retain", "file")
    return sorted(
        (EvalResult.model_validate_json(path.read_bytes()) for path in paths), key=lambda j: order.index(j.kind)
    )


def sample_answers(files: TrialFiles) -> list[Exchange]:
    """Return a few of the trial's held-out answers to different prompts, from wherever it has some."""
    answers = read_answers(files.artifacts / ANSWERS) or read_answers(files.artifacts / SAMPLE_ANSWERS)
    before = (one.answer for one in read_answers(files.artifacts / BASE_ANSWERS))
    found = [
        Exchange(prompt=one.prompt, reference=one.reference, answer=one.answer, base=next(before, None))
        for one in answers
    ]
    for result in read_eval_results(files.artifacts / EVAL_RESULTS):
        if result.kind == "held_out":
            found = found or result.answers
    by_prompt: dict[str, Exchange] = {}
    for exchange in found:
        by_prompt.setdefault(exchange.prompt, exchange)
    return list(by_prompt.values())[:SAMPLES_SHOWN]
