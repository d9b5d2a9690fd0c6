"""A Trainer's own held-out examples: what is asked of them, and what is kept of their scores and answers."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from engine import protocol
from engine.config import GenerationConfig
from engine.data.templates.formalities import answer_text
from engine.data.templates.tool_calls import DIALECTS
from engine.files import write_whole
from engine.scores import ExampleScores
from orchestrator.evaluation.baselines import score_baselines
from orchestrator.evaluation.results import with_answers
from orchestrator.metrics.table import Metric
from orchestrator.store.baselines import BASELINE_SCORES, BaselineName, BaselineScores, keep_baseline_scores
from orchestrator.store.eval_results import (
    EVAL_RESULTS,
    SAMPLES_SHOWN,
    EvalResult,
    keep_eval_result,
    read_eval_results,
)
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import (
    ANSWERS,
    BASE_ANSWERS,
    ROW_SCORES,
    SAMPLE_ANSWERS,
    GroupedScores,
    RowScores,
    TrialFiles,
    read_answers,
    read_row_scores,
)

_MOST_DEFAULT_ANSWERS = 64
_FEWEST_DEFAULT_ANSWERS = 16
# On a CPU, answering an example takes about as long as training on one.
_EXAMPLES_TRAINED_AN_ANSWER = 4
_TOKENS_OF_A_SAMPLE = 64
_END_OF_REASONING = "</think>"
_CALL_TAGS = ("<tool_call>", "</tool_call>")
# A Trainer averages its batches' means, and may have more examples than are scored one by one.
_SAME_LOSS = 0.25


def default_answers(examples_seen: int) -> int:
    """Return how many answers a trial can afford, so that generating them is a small part of it."""
    return min(_MOST_DEFAULT_ANSWERS, max(_FEWEST_DEFAULT_ANSWERS, examples_seen // _EXAMPLES_TRAINED_AN_ANSWER))


class StartScores(BaseModel):
    """How a model did before it was trained. Trials that start from the same model share it."""

    held_out: str
    probe: float
    answers: int
    scored: protocol.ExamplesScored | None = None
    metrics: dict[str, float] = {}
    """The metrics of the Trainer's own evaluation."""

    @staticmethod
    def of(files: TrialFiles) -> "StartScores | None":
        if not files.start_scores.exists():
            return None
        return StartScores.model_validate_json(files.start_scores.read_bytes())

    def is_same(self, other: "StartScores") -> bool:
        is_same_model = math.isclose(self.probe, other.probe, rel_tol=1e-5)
        return is_same_model and (self.held_out, self.answers) == (other.held_out, other.answers)


class HeldOutExamples:
    def __init__(
        self,
        found: protocol.ProgramHeldOut,
        metrics: Sequence[Metric],
        generation: GenerationConfig,
        *,
        samples: bool,
        default_count: int,
    ) -> None:
        """`metrics` score the answers. With `samples`, a few prompts are answered even if nothing scores them."""
        self._found = found
        self._metrics = metrics
        self._reads_calls = any(metric.needs == "tool_calls" for metric in metrics)
        hidden = sorted(set(found.special_tokens) - set(_CALL_TAGS), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, hidden)) or "(?!)")
        self._scored: dict[int, protocol.ExamplesScored] = {}
        self.max_new_tokens = generation.max_new_tokens
        self.count = generation.examples or 0
        """How many of the examples are answered."""
        self._are_samples = generation.examples is None and not metrics
        if generation.examples is None and metrics:
            takes_labels = any(metric.takes_labels for metric in metrics)
            self.count = len(found.groups) if takes_labels else default_count
        elif self._are_samples and samples:
            self.count = SAMPLES_SHOWN
            self.max_new_tokens = generation.max_new_tokens or _TOKENS_OF_A_SAMPLE
        if not found.questions:
            self.count = 0

    def _read(self, text: str) -> str:
        """Leave out the reasoning and the special tokens, and write tool calls in the one form that is scored."""
        text = text.rpartition(_END_OF_REASONING)[2]
        for dialect in DIALECTS if self._reads_calls else ():
            before, calls = dialect.split(text)
            if calls:
                content = self._special.sub("", before).strip()
                return answer_text({"content": content, "tool_calls": [{"function": call} for call in calls]})
        return self._special.sub("", text).strip()

    def _answers(self, replies: Sequence[protocol.Reply]) -> list[protocol.Answer]:
        takes_rows = any(metric.takes_rows for metric in self._metrics)
        return [
            protocol.Answer(
                prompt=question.prompt,
                reference=self._read(question.reference),
                answer=self._read(reply.text),
                ended=reply.ended,
                conversation=question.example,
                row=question.row if takes_rows else None,
            )
            for question, reply in zip(self._found.questions, replies, strict=False)
        ]

    def right_answers(self) -> list[protocol.Answer]:
        return self._answers([protocol.Reply(text=question.reference) for question in self._found.questions])

    def start(self) -> StartScores:
        return StartScores(held_out=self._found.digest, probe=self._found.probe, answers=self.count)

    def add(self, scored: protocol.ExamplesScored) -> None:
        self._scored[scored.step] = scored

    def last_step(self) -> int:
        return max(self._scored, default=0)

    def has_answers(self, step: int) -> bool:
        return step in self._scored and bool(self._scored[step].replies)

    def keep(self, files: TrialFiles, step: int, eval_loss: float | None, is_ranked: bool) -> None:
        """Store the scores and answers of this step's weights. With `is_ranked`, the answers gave the trial's score."""
        scored = self._scored.get(step)
        if not scored:
            return
        groups = self._found.groups
        answers = self._answers(scored.replies)
        rows = None
        # The program's loss may be another than the cross-entropy, and these scores then say nothing about it.
        if eval_loss is not None and math.isclose(sum(scored.nats) / sum(scored.tokens), eval_loss, rel_tol=_SAME_LOSS):
            numbers = list(range(len(groups)))
            rows = GroupedScores(conversations=numbers, nats=scored.nats, tokens=scored.tokens, groups=groups)
        answer_groups = [groups[answer.conversation or 0] for answer in answers] if is_ranked else []
        if rows or answer_groups:
            kept = RowScores(held_out=rows, answer_groups=answer_groups)
            write_whole(files.artifacts / ROW_SCORES, kept.model_dump_json())
        if not answers:
            return
        files.keep_answers(answers, SAMPLE_ANSWERS if self._are_samples else ANSWERS)
        start = StartScores.of(files)
        if start and start.scored and start.held_out == self._found.digest and start.scored.replies:
            files.keep_answers(self._answers(start.scored.replies), BASE_ANSWERS)


def known_start(wanted: StartScores, trials_folder: Path, trials: Sequence[Trial]) -> StartScores | None:
    """Return what another trial has found out about the same model on the same examples."""
    for trial in trials:
        start = StartScores.of(TrialFiles(trials_folder / str(trial.number)))
        if start and start.scored and start.is_same(wanted):
            return start
    return None


def score_in_detail(trial: Trial, files: TrialFiles, metrics: Sequence[Metric]) -> None:
    """Keep the intervals of a winner's scores, its classes or fields, and its worst answers."""
    path = files.artifacts / ROW_SCORES
    groups = read_row_scores(path).answer_groups if path.exists() else []
    is_done = any(result.kind == "held_out" for result in read_eval_results(files.artifacts / EVAL_RESULTS))
    if is_done or not (groups and metrics and trial.observed):
        return
    answers = read_answers(files.artifacts / ANSWERS)
    result = EvalResult(
        kind="held_out",
        trial=trial.number,
        source="the program's held-out examples",
        data_digest=trial.observed.held_out,
        examples=len({answer.conversation for answer in answers}),
        metrics={},
    )
    base = read_answers(files.artifacts / BASE_ANSWERS)
    detailed = with_answers(
        result, metrics, answers=answers, base=base, groups=groups, losses=[0] * len(answers), known_labels=()
    )
    keep_eval_result(files, detailed)


def keep_baselines(files: TrialFiles, metrics: Sequence[Metric]) -> None:
    """Keep how a winner's model did before training, and a constant answer. Its training examples are not known."""
    path = files.artifacts / ROW_SCORES
    if not path.exists() or (files.artifacts / BASELINE_SCORES).exists():
        return
    start = StartScores.of(files)
    rows: dict[BaselineName, ExampleScores] = {}
    if start and start.scored and read_row_scores(path).held_out:
        numbers = list(range(len(start.scored.nats)))
        rows["base"] = ExampleScores(conversations=numbers, nats=start.scored.nats, tokens=start.scored.tokens)
    tuned, base = (read_answers(files.artifacts / name) for name in (ANSWERS, BASE_ANSWERS))
    keep_baseline_scores(files, BaselineScores(baselines=score_baselines(files, metrics, tuned, {"base": base}, rows)))
