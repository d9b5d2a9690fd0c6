"""A trial's held-out scores."""

import math
from typing import Any

import numpy as np

from engine.data.cutting import BAD, GOOD
from engine.data.tokens import Examples
from engine.model.base import Base
from engine.model.score_cache import ScoreKey
from engine.protocol import Rows, Train
from engine.training.evaluation import rows_of, score_each
from engine.training.reference import starting_adapter
from engine.training.rewards import summarise
from engine.worker.workbench import Workbench

Scored = tuple[np.ndarray, np.ndarray]


class Scorer:
    """Held-out data that has bad answers is scored on preferences too, whatever the trial's loss."""

    def __init__(self, job: Train, bench: Workbench, base: Base, examples: Examples) -> None:
        self._job, self._bench, self._base, self.examples = job, bench, base, examples
        self._reference: np.ndarray | None = None
        self.rows: Rows | None = None
        """Of the last model that was scored."""

    def of(self, model: Any) -> dict[str, float]:
        found, tokens = scored = self._score(model)
        self.rows = rows_of(self.examples, found, tokens, self._reference)
        rewards = {} if self._reference is None else summarise(found - self._reference, tokens > 0)
        return self._losses(scored) | rewards

    def of_base(self) -> dict[str, float]:
        return {f"base_{name}": value for name, value in self._losses(self._of_base()).items()}

    def of_reference(self, untrained: Any) -> dict[str, float]:
        """Takes the adapter before its first step, and measures rewards against it or the base from now on."""
        scored, config = self._of_base(), self._job.config
        if not scored[1][:, BAD].any():
            return {}
        if config.adapter.init_from:
            scored = self._once(untrained, starting_adapter(config))
        self._reference = scored[0]
        return {"reference_eval_loss": self._losses(scored)["eval_loss"]}

    def _score(self, model: Any) -> Scored:
        scored = score_each(model, self._base, self._job.plan, self.examples, self._bench.channel.beat)
        self._bench.meter.check()
        return scored

    def _losses(self, scored: Scored) -> dict[str, float]:
        nats, tokens = -float(scored[0][:, GOOD].sum()), int(scored[1][:, GOOD].sum())
        size = self.examples.good().answer_bytes(self._base.outline.chat.tokenizer)
        return {"eval_loss": nats / tokens, "eval_bits_per_byte": nats / math.log(2) / max(size, 1)}

    def _of_base(self) -> Scored:
        return self._once(self._base.model)

    def _once(self, model: Any, adapter: tuple[str | bytes, ...] = ()) -> Scored:
        """Score the base, or the adapter that training starts from, once for all the trials on this base."""
        job = self._job
        assert job.held_out

        def score() -> Scored:
            self._bench.channel.enter("eval")
            self._bench.meter.release()
            self._bench.meter.reset()
            return self._score(model)

        key = ScoreKey(
            kind="held_out",
            int8_threshold=self._base.int8_threshold,
            adapter=adapter,
            data_digest=job.held_out.digest,
            cutoff=job.config.data.eval_cutoff_len or job.config.data.cutoff_len,
            packed=job.plan.packed,
        )
        return self._base.scores.get(key, score)
