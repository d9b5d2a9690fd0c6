"""What a trial is asked only once, when it has finished: answers, and the loss on what it should retain.

The base model's side of each is worked out once for all the trials on it.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from engine.data.tokens import Examples
from engine.failures.modes import TrialError
from engine.model.base import Base
from engine.model.score_cache import ScoreKey
from engine.protocol import Answer, DataFile, Rows, Train
from engine.training.answering import answer_held_out
from engine.training.evaluation import rows_of, score_each
from engine.worker.workbench import Workbench

T = TypeVar("T")


class Extras:
    def __init__(self, job: Train, bench: Workbench, base: Base) -> None:
        """Comes before the adapter is put on the base."""
        self._job, self._bench, self._base = job, bench, base
        self._cutoff = base.outline.facts.scoring_cutoff(job.config)
        self._retain = Examples(bench.tokens(job.retain, base.outline), self._cutoff) if job.retain else None
        if self._retain is not None and not len(self._retain):
            raise TrialError("bad_data", f"no example of data.retain keeps any answer at {self._cutoff} tokens")
        self.base_scores: dict[str, float] = {}
        self.base_answers: list[Answer] = []
        self.retain_rows: Rows | None = None
        """Of the last model that was scored."""
        if job.retain:
            self.base_scores = {"base_retain_loss": self._once("retain", job.retain, self.scores)["retain_loss"]}
        if job.base_answers and job.held_out:
            self.base_answers = self._once("answers", job.held_out, self.answers)

    def _once(self, kind: Literal["retain", "answers"], data: DataFile, work: Callable[[Any], T]) -> T:
        def compute() -> T:
            self._bench.channel.enter("eval")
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
        scored = score_each(model, self._base, self._job.plan, self._retain, self._bench.channel.beat)
        rows = self.retain_rows = rows_of(self._retain, *scored)
        nats, tokens = sum(rows.nats), sum(rows.tokens)
        if not math.isfinite(nats):
            raise TrialError("nonfinite", f"in the forward pass, the loss on data.retain was {nats}")
        return {"retain_loss": nats / tokens}

    def answers(self, model: Any) -> list[Answer]:
        job = self._job
        if not (job.held_out and job.config.generation.examples):
            return []
        held_out = Path(job.held_out.path)
        return answer_held_out(model, self._base, job.plan, job.config, held_out, self._bench.channel.beat)
