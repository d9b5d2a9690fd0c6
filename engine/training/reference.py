"""The reference of DPO and KTO. It is no second model: it is the adapter as it was before its first step.

Its log-probabilities are kept with the base, by each example's tokens. So they are worked out when a step first needs
them, and serve every later trial, whatever its order, batch size, rank or loss.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from engine.config import TrialConfig
from engine.data.cutting import Example
from engine.data.micro_batches import BatchLimit
from engine.data.sides import mismatched
from engine.model.adapters import Adapter
from engine.model.base import Base, ScoreKey, starting_adapter
from engine.model.forward import log_probabilities
from engine.planning.sizes import training_limit
from engine.protocol import Plan
from engine.training.backward import ReferenceLogProbs
from engine.training.losses import LOSSES


def _key(example: Example) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for side in example.sides:
        digest.update(len(side or ()).to_bytes(8))
        if side:
            digest.update(side.ids.astype(np.int32).tobytes() + side.kinds.astype(np.uint8).tobytes())
    return digest.digest()


class Reference:
    def __init__(
        self, base: Base, adapter: Adapter, plan: Plan, config: TrialConfig, heartbeat: Callable[[], None]
    ) -> None:
        """Keep the adapter's first weights. Call this before anything changes them, loading a checkpoint included."""
        self._base = base
        self._adapter = adapter
        self.plan = plan
        self._config = config
        self._heartbeat = heartbeat
        key = ScoreKey(kind="reference", int8_threshold=base.int8_threshold, adapter=starting_adapter(config))
        self._known: dict[bytes, list[float]] = base.scores.get(key, dict)
        self._start = adapter.weights.to("cpu", copy=True)

    def log_probs(self, batch: Sequence[Example]) -> ReferenceLogProbs:
        """Return the reference's log-probabilities of a batch.

        Call it between steps, under the training plan, so that rewards start at exactly 0 on an int8 base too.
        """
        if not LOSSES[self._config.train.loss].needs_baseline:
            return ReferenceLogProbs(self._of(batch))
        strangers = mismatched(batch, self._config.data.cutoff_len)
        found = self._of([*batch, *strangers])
        return ReferenceLogProbs(found[: len(batch)], strangers, found[len(batch) :])

    def _of(self, examples: Sequence[Example]) -> np.ndarray:
        keys = list(map(_key, examples))
        missing = {key: example for key, example in zip(keys, examples, strict=True) if key not in self._known}
        found: dict[bytes, list[float]] = {}
        if missing:
            with self._as_at_the_start() as model:
                # Alone in its pass, an example rounds the same whichever trial came to it first. A GPU is not
                # repeatable to the last bit anyway, and would mostly wait.
                if self._base.device.backend == "cpu":
                    limit = BatchLimit(1)
                else:
                    limit = training_limit(self.plan)
                values = log_probabilities(model, self._base, self.plan, list(missing.values()), limit, self._heartbeat)
            found = dict(zip(missing, values.tolist(), strict=True))
            if values.isfinite().all():  # else this attempt fails, and another plan may do better
                self._known |= found
        return np.array([found.get(key) or self._known[key] for key in keys])

    @contextmanager
    def _as_at_the_start(self) -> Iterator[Any]:
        adapter = self._adapter
        if not self._config.adapter.kind.adapts_layers and not self._config.adapter.init_from:
            yield self._base.model  # a new prefix, unlike a new LoRA, already changes the model
            return
        # Between steps the gradients are not needed, so the weights wait there and the device holds nothing more.
        adapter.gradients.copy_(adapter.weights)
        adapter.set_weights(self._start)
        adapter.set_dropout(False)
        try:
            yield adapter.model
        finally:
            adapter.set_weights(adapter.gradients)
            adapter.set_dropout(True)
