"""What a trial adapts in a model, and whether an earlier release would have done the same."""

from typing import Any

from engine.config import TrialConfig
from engine.facts import Linear, ModelFacts
from engine.planning.predict import adapter_parameters, layer_parameters, token_parameters

ADAPTING = 3
"""The version of how settings become a model and its adapted layers. It rises when a correction changes either."""

_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# Given one of these names, `peft` also adapted a mixture's stacked experts.
_NAMES_OF_EXPERTS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


def describe_adapter(config: TrialConfig, facts: ModelFacts) -> dict[str, Any]:
    """As `plan --json` prints it."""
    targets = [] if config.adapter.method == "prefix" else facts.targets(config.adapter)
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


def _was_meant(layer: Linear, targets: str | tuple[str, ...]) -> bool:
    if not isinstance(targets, str):
        return f".{layer.path}".endswith(tuple(f".{name}" for name in targets))
    return targets in ("all", "mlp" if layer.group in ("router", "experts") else layer.group)


def ran_differently(config: TrialConfig, facts: ModelFacts, version: int) -> str | None:
    """Why these settings, under that version, did not train what they train now."""
    if version >= ADAPTING:
        return None
    # Until version 3, answers lost the trained tokens that look like a chat template's markers.
    lost = [token for token in facts.tokens.visible if token.startswith(("<|", "<｜"))]
    if lost and config.generation.examples:
        return f"its generated answers lacked {', '.join(lost)}, which they now hold"
    if version >= 2:
        return None
    if facts.stored_compute not in (None, _TYPES[config.model.precision]):
        return f"the checkpoint computed in its own {facts.stored_compute}, and now follows model.precision"
    if config.adapter.method == "prefix" or config.adapter.init_from:
        return None
    targets = config.adapter.targets
    before = [layer for layer in facts.linears if not layer.stacked and _was_meant(layer, targets)]
    if any(layer.name in _NAMES_OF_EXPERTS for layer in before):
        before += [layer for layer in facts.linears if layer.stacked]
    names = [targets] if isinstance(targets, str) else targets
    dropped = (layer.path for layer in before if not (layer.adaptable and any(map(layer.is_meant_by, names))))
    if paths := ", ".join(dict.fromkeys(dropped)):
        return f"adapter.targets: {', '.join(names)} also adapted {paths}, and no longer does"
    return None
