"""What the loop advances and a checkpoint saves."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from engine.config import OptimizerConfig, TrialConfig
from engine.model.adapters import Adapter
from engine.model.libraries import bitsandbytes
from engine.protocol import Answer
from engine.scores import ExampleScores, MonitorMetric, cost

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 200


def _optimizer(adapter: Adapter, config: TrialConfig) -> torch.optim.Optimizer:
    settings = config.optimizer
    groups = []
    for span, ratio in ((slice(adapter.b_start), 1.0), (slice(adapter.b_start, None), settings.loraplus_ratio)):
        weights = adapter.weights[span].detach().requires_grad_()
        weights.grad = adapter.gradients[span]
        if len(weights):
            groups.append({"params": [weights], "ratio": ratio})
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    if settings.name == "sgd":
        return torch.optim.SGD(groups, **options)
    options |= {"betas": (settings.beta1, settings.beta2), "eps": settings.eps}
    if settings.name in ("adam", "adamw"):
        # The fused kernel computes in fp32, which would hide what a small eps does to half-precision state.
        fused = adapter.weights.dtype == torch.float32 and not adapter.weights.is_mps
        return (torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW)(groups, fused=fused, **options)
    paged = settings.name == "paged_adamw_8bit" and adapter.weights.is_cuda
    return (bitsandbytes.optim.PagedAdamW8bit if paged else bitsandbytes.optim.AdamW8bit)(groups, **options)


@dataclass
class Totals:
    step: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    eval_seconds: float = 0.0
    generation_seconds: float = 0.0
    """A part of `eval_seconds`."""
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    overflows: int = 0
    best: dict[str, float] = field(default_factory=dict)
    best_cost: float = math.inf
    """See `ContinueDecision.cost`."""
    best_answers: list[dict[str, Any]] = field(default_factory=list)
    owes_evaluation: bool = False
    best_rows: dict[str, Any] | None = None
    curve: list[list[float]] = field(default_factory=list)
    """Each step's loss and gradient norm."""


class TrialState:
    def __init__(self, adapter: Adapter, config: TrialConfig) -> None:
        self.adapter = adapter
        self.optimizer = _optimizer(adapter, config)
        self.scales_loss = config.model.precision == "fp16" and config.adapter.precision == "fp32"
        self.totals = Totals(loss_scale=_FIRST_LOSS_SCALE if self.scales_loss else 1.0)
        self.best_weights: torch.Tensor | None = None
        self._max_grad_norm = config.optimizer.max_grad_norm

    def lower_loss_scale(self) -> bool:
        """Halve the loss scale after an overflow. Return False when no lower scale is left to try."""
        if not self.scales_loss or self.totals.loss_scale <= 1:
            return False
        self.totals.loss_scale /= 2
        self.totals.steps_at_scale = 0
        self.totals.overflows += 1
        return True

    def update(self, lr: float, grad_norm: float) -> None:
        if 0 < self._max_grad_norm < grad_norm:
            self.adapter.gradients.mul_(self._max_grad_norm / (grad_norm + 1e-6))
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["ratio"]
        self.optimizer.step()
        self.adapter.spread()
        self.totals.step += 1
        self.totals.steps_at_scale += 1
        if self.scales_loss and self.totals.steps_at_scale % _STEPS_BEFORE_GROWTH == 0:
            self.totals.loss_scale = min(2 * self.totals.loss_scale, _FIRST_LOSS_SCALE)

    def is_best(self, scores: dict[str, float], objective: float, by: MonitorMetric) -> bool:
        totals = self.totals
        return not totals.best or (objective, cost(scores, by)) < (totals.best_cost, cost(totals.best, by))

    def keep_as_best(
        self, scores: dict[str, float], objective: float, rows: ExampleScores | None, answers: Sequence[Answer]
    ) -> None:
        self.totals.best = scores | {"best_step": self.totals.step}
        self.totals.best_cost = objective
        self.totals.best_rows = rows.model_dump() if rows else None
        self.totals.best_answers = [answer.model_dump() for answer in answers]
        self.best_weights = self.adapter.weights.to("cpu", copy=True)

    def save(self, path: Path) -> None:
        saved = {
            "weights": self.adapter.weights.to("cpu", copy=True),  # a view would be saved with all of its buffer
            "best_weights": self.best_weights,
            "optimizer": self.optimizer.state_dict(),
            "tally": asdict(self.totals),
        }
        torch.save(saved, path)

    def load(self, path: Path) -> None:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        self.adapter.set_weights(saved["weights"])
        self.best_weights = saved["best_weights"]
        self.optimizer.load_state_dict(saved["optimizer"])
        self.totals = Totals(**saved["tally"])


def warmup_steps(optimizer: OptimizerConfig, total: int) -> int:
    return min(math.ceil(round(optimizer.warmup * total, 9)), total - 1)


def learning_rate(optimizer: OptimizerConfig, step: int, total: int) -> float:
    """Return the learning rate of a step, counted from 1. It is never zero."""
    warmup = warmup_steps(optimizer, total)
    if step <= warmup:
        return optimizer.lr * step / (warmup + 1)
    done = step - 1 - warmup
    progress = done / (total - warmup)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "step": optimizer.gamma ** (done // optimizer.step_size),
    }
    return optimizer.lr * factors[optimizer.schedule]
