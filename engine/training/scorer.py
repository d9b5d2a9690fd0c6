"""A trial's held-out scores."""

import math
from typing import Any

from engine.data.tokens import Examples
from engine.model.base import Base
from engine.protocol import Train
from engine.training.evaluation import score
from engine.worker.workbench import Workbench


class Scorer:
    def __init__(self, job: Train, bench: Workbench, base: Base, examples: Examples) -> None:
        self._job, self._bench, self._base, self.examples = job, bench, base, examples

    def of(self, model: Any) -> dict[str, float]:
        nats, tokens = score(model, self._base, self._job.plan, self.examples, self._bench.channel.beat)
        self._bench.meter.check()
        size = self.examples.answer_bytes(self._base.outline.chat.tokenizer)
        return {"eval_loss": nats / tokens, "eval_bits_per_byte": nats / math.log(2) / max(size, 1)}

    def of_base(self) -> dict[str, float]:
        config, base = self._job.config, self._base
        threshold = config.model.int8_threshold if base.int8 else None
        key = (
            self._job.held_out,
            config.data.eval_cutoff_len or config.data.cutoff_len,
            threshold,
            self._job.plan.packed,
        )
        if key not in base.scores:
            self._bench.channel.enter("eval")
            self._bench.meter.release()
            self._bench.meter.reset()
            base.scores[key] = {f"base_{name}": value for name, value in self.of(base.model).items()}
        return base.scores[key]
