"""The learning rate to start from, before anything has been measured."""

from engine.config import TrialConfig

ALPHA = 32
# tinker-cookbook's rule is 5e-4 * (2000 / hidden size) ** p at alpha 32, with p from 0.08 to 0.78 by family.
_RATE = 5e-4
_WIDTH = 2000
_BY_WIDTH = 0.5
# A run that is shorter than this wants a higher learning rate.
_LONG = 500
_BY_LENGTH = 1 / 3


def usual_learning_rate(width: int, steps: int) -> float:
    """Return the learning rate for LoRA on all layers with Adam and the supervised loss, at alpha 32."""
    return _RATE * (_WIDTH / width) ** _BY_WIDTH * max(1, _LONG / steps) ** _BY_LENGTH


def known_learning_rate(config: TrialConfig, width: int, steps: int) -> float | None:
    """Return the usual learning rate, or None where the rule says nothing."""
    adapter = config.adapter
    if not adapter.kind.adapts_layers or config.optimizer.name == "sgd" or config.train.loss != "sft":
        return None
    alpha = adapter.resolved_alpha * (adapter.rank**0.5 if adapter.rslora else 1)
    # The update is a product of two matrices that both learn.
    return usual_learning_rate(width, steps) * (ALPHA / alpha / config.optimizer.loraplus_ratio) ** 0.5
