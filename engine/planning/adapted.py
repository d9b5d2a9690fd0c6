"""What a trial adapts in a model."""

from typing import Any

from engine.config import TrialConfig
from engine.facts import ModelFacts
from engine.planning.predict import adapter_parameters, layer_parameters, token_parameters


def describe_adapter(config: TrialConfig, facts: ModelFacts) -> dict[str, Any]:
    """Describe the adapter as `plan --json` prints it."""
    targets = facts.targets(config.adapter)
    adapted: dict[str, dict[str, Any]] = {}
    for layer in targets:  # a path comes more than once where blocks differ in size
        entry = adapted.setdefault(layer.path, {"layer": layer.path, "group": layer.group, "count": 0, "parameters": 0})
        entry["count"] += layer.count
        entry["parameters"] += layer_parameters(config, layer)
    return {
        "trained_parameters": adapter_parameters(config, facts),
        "adapted": list(adapted.values()),
        "not_adapted": list(dict.fromkeys(layer.path for layer in facts.linears if layer.path not in adapted)),
        "train_tokens": list(config.adapter.train_tokens),
        "token_parameters": token_parameters(config, facts),
    }
