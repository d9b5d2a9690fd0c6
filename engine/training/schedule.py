"""Learning-rate schedules."""

import math

from engine.config import OptimizerConfig


def warmup_steps(optimizer: OptimizerConfig, total: int) -> int:
    return min(math.ceil(round(optimizer.warmup * total, 9)), total - 1)


def learning_rate(optimizer: OptimizerConfig, step: int, total: int) -> float:
    """The rate of a step, counted from 1. No step has a rate of zero."""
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
