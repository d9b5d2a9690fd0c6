"""The settings that search and advice reason about, under the engine's keys and under other programs' names."""

from collections.abc import Iterable
from typing import Literal

Hyperparameter = Literal["learning_rate", "lora_rank", "lora_alpha", "warmup_ratio", "warmup_steps"]

ENGINE_KEYS: dict[Hyperparameter, str] = {
    "learning_rate": "optimizer.lr",
    "lora_rank": "adapter.rank",
    "lora_alpha": "adapter.alpha",
    "warmup_ratio": "optimizer.warmup",
}
PROGRAM_NAMES: dict[Hyperparameter, tuple[str, ...]] = {
    "learning_rate": ("learning_rate", "lr"),
    "lora_rank": ("lora_r", "lora_rank"),
    "lora_alpha": ("lora_alpha",),
    "warmup_ratio": ("warmup_ratio",),
    "warmup_steps": ("warmup_steps", "num_warmup_steps"),
}
_PEFT_KEYS: dict[Hyperparameter, str] = {"lora_rank": "args.peft.r"}


def hyperparameter_of(key: str) -> Hyperparameter | None:
    """Return what a key of a spec sets. `optimizer.lr`, `args.learning-rate` and `args.optim.lr` are all one."""
    name = key.rpartition(".")[2].replace("-", "_")
    for hyperparameter, names in PROGRAM_NAMES.items():
        if key in (ENGINE_KEYS.get(hyperparameter), _PEFT_KEYS.get(hyperparameter)):
            return hyperparameter
        if key.startswith("args.") and name in names:
            return hyperparameter
    return None


def key_of(hyperparameter: Hyperparameter, keys: Iterable[str]) -> str | None:
    """Return the key that sets it. Of several, that is the least nested."""
    found = [key for key in keys if hyperparameter_of(key) == hyperparameter]
    return min(found, key=lambda key: (key.count("."), not key.endswith(hyperparameter)), default=None)
