"""A trial's scores and answers on the held-out data, and its loss on the data to retain."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from engine.data.tokens import Examples
from engine.evaluation.questions import Question, answer_questions, first_questions
from engine.evaluation.scoring import Scored, example_scores, score_each
from engine.failures.modes import TrialError
from engine.model.base import Base, ScoreKey, starting_adapter
from engine.protocol import Answer, DataFile, Train
from engine.runtime.cache import WorkerCache
from engine.scores import BAD, ExampleScores

T = TypeVar("T")


class Scorer:
    """Held-out data that has bad answers is scored on preferences too, whatever the trial's loss."""

    def __init__(self, job: Train, worker: WorkerCache, base: Base, examples: Examples) -> None:
        self._job = job
        self._worker = worker
        self._base = base
        self.examples = examples
        self._reference: np.ndarray | None = None
        self.rows: ExampleScores | None = None
        """This is set anew each time that a model is scored."""

    def of(self, model: Any) -> dict[str, float]:
        self.rows = example_scores(self.examples, self._base.tokenizer, self._score(model), self._reference)
        return self.rows.summary()

    def of_base(self) -> dict[str, float]:
        return {f"base_{name}": value for name, value in self._losses(self._of_base()).items()}

    def of_reference(self, untrained: Any) -> dict[str, float]:
        """Fix the reference for rewards, and return its loss. `untrained` is the adapter before its first step.

        The reference is that adapter under `adapter.init_from`, and otherwise the base model.
        """
        scored = self._of_base()
        config = self._job.config
        if not scored[1][:, BAD].any():
            return {}
        if config.adapter.init_from:
            scored = self._once(untrained, starting_adapter(config))
        self._reference = scored[0]
        return {"reference_eval_loss": self._losses(scored)["eval_loss"]}

    def _score(self, model: Any) -> Scored:
        scored = score_each(model, self._base, self._job.plan, self.examples, self._worker.channel.heartbeat)
        self._worker.meter.check()
        return scored

    def _losses(self, scored: Scored) -> dict[str, float]:
        return example_scores(self.examples, self._base.tokenizer, scored).summary()

    def _of_base(self) -> Scored:
        return self._once(self._base.model)

    def _once(self, model: Any, adapter: tuple[str | bytes, ...] = ()) -> Scored:
        """Score the base, or the adapter that training starts from, once for all the trials on this base."""
        job = self._job
        assert job.held_out

        def score() -> Scored:
            self._worker.channel.enter("eval")
            self._worker.meter.release()
            self._worker.meter.reset()
            return self._score(model)

        key = ScoreKey(
            kind="held_out",
            int8_threshold=self._base.int8_threshold,
            adapter=adapter,
            data_digest=job.held_out.digest,
            cutoff=job.config.data.eval_cutoff,
            packed=job.plan.packed,
        )
        return self._base.scores.get(key, score)


class Extras:
    """What not every evaluation measures: answers, and the loss on the data to retain.

    The base model's side of each is worked out once for all the trials on it.
    """

    def __init__(self, job: Train, worker: WorkerCache, base: Base) -> None:
        """Score the base model. Call this before the adapter is put on it."""
        self._job = job
        self._worker = worker
        self._base = base
        self._cutoff = base.model_info.facts.scoring_cutoff(job.config)
        self._retain = Examples(worker.tokens(job.retain, base.model_info), self._cutoff) if job.retain else None
        if self._retain is not None and not len(self._retain):
            raise TrialError("bad_data", f"no example of data.retain keeps any answer at {self._cutoff} tokens")
        self.base_scores: dict[str, float] = {}
        self.base_answers: list[Answer] = []
        self.retain_rows: ExampleScores | None = None
        """This is set anew each time that a model is scored."""
        if job.retain:
            self.base_scores = {"base_retain_loss": self._once("retain", job.retain, self.scores)["retain_loss"]}
        if job.base_answers and job.held_out:
            self.base_answers = self._once("answers", job.held_out, self.answers)

    def _once(self, kind: Literal["retain", "answers"], data: DataFile, work: Callable[[Any], T]) -> T:
        def compute() -> T:
            self._worker.channel.enter("eval")
            return work(self._base.model)

        key = ScoreKey(
            kind=kind,
            int8_threshold=self._base.int8_threshold,
            data_digest=data.digest,
            cutoff=self._cutoff,
            packed=self._job.plan.packed,
            generation=self._job.config.generation,
        )
        return self._base.scores.get(key, compute)

    def scores(self, model: Any) -> dict[str, float]:
        if not self._retain:
            return {}
        scored = score_each(model, self._base, self._job.plan, self._retain, self._worker.channel.heartbeat)
        self.retain_rows = example_scores(self._retain, self._base.tokenizer, scored)
        loss = self.retain_rows.summary()["eval_loss"]
        if not math.isfinite(loss):
            raise TrialError("nonfinite", f"in the forward pass, the loss on data.retain was {loss}")
        return {"retain_loss": loss}

    @cached_property
    def _questions(self) -> list[Question]:
        job = self._job
        if not (job.held_out and job.config.generation.examples):
            return []
        chat = self._base.model_info.chat
        return first_questions(
            chat, Path(job.held_out.path), job.config.generation.examples, job.config.data.eval_cutoff
        )

    def answers(self, model: Any) -> list[Answer]:
        job = self._job
        heartbeat = self._worker.channel.heartbeat
        return answer_questions(
            model, self._base, job.plan, self._questions, job.config.generation.limit, lambda _: heartbeat()
        )
