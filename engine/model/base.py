"""A loaded base model, with what is worth keeping from one trial to the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from engine.config import GenerationConfig, TrialConfig
from engine.errors import InputError
from engine.facts import Device, Kernel
from engine.files import quick_digest
from engine.model.adapters import Buffers
from engine.model.attention import announces_window
from engine.model.head import find_head
from engine.model.loading import ModelInfo, int8_layers

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ScoreKey:
    """Everything besides the base's weights that decides a cached value."""

    kind: Literal["held_out", "retain", "answers", "reference"]
    int8_threshold: float | None
    adapter: tuple[str | bytes, ...] = ()
    """The precision and the digests of `adapter.init_from`, if that was scored and not the base alone."""
    data_digest: str | None = None
    cutoff: int | None = None
    packed: bool | None = None
    generation: GenerationConfig | None = None


class ScoreCache:
    def __init__(self) -> None:
        self._values: dict[ScoreKey, Any] = {}

    def get(self, key: ScoreKey, compute: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]

    def find(self, key: ScoreKey) -> Any:
        return self._values.get(key)

    def clear(self) -> None:
        self._values.clear()


def starting_adapter(config: TrialConfig) -> tuple[str | bytes, ...]:
    """Return what tells one `adapter.init_from` from another, for a `ScoreKey`."""
    if not config.adapter.init_from:
        return ()
    files = sorted(Path(config.adapter.init_from).glob("adapter_*"))
    return config.adapter.precision, *map(quick_digest, filter(Path.is_file, files))


@dataclass
class Base:
    model: Any
    model_info: ModelInfo
    device: Device
    scores: ScoreCache = field(default_factory=ScoreCache)
    checked_plans: set[Any] = field(default_factory=set)
    answers_leanly: dict[bool, bool] = field(default_factory=dict)
    """Whether our own decoder gives this model's logits, by whether it has an adapter. See `decoding.is_exact`."""
    spare_buffers: list[Buffers] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.device.half_attention_leaks and self.model.dtype != torch.float32:
            raise InputError(". ".join(self.device.notices))
        # These run the model, so they come before any plan or adapter has changed it.
        self.head = find_head(self.model)
        self.window_is_visible = self.model_info.facts.packable and announces_window(self.model)
        self.int8 = bool(int8_layers(self.model))

    @property
    def tokenizer(self) -> Any:
        return self.model_info.chat.tokenizer

    @property
    def flash_attention(self) -> bool:
        return self.model_info.facts.takes_flash_attention(self.device, half=self.model.dtype != torch.float32)

    @property
    def kernel(self) -> Kernel:
        """The fastest kernel, for work that has no trial's plan to follow."""
        if self.model_info.facts.takes_onednn(half=self.model.dtype != torch.float32):
            return self.device.kernel
        return "stock"

    @property
    def scores_singly(self) -> bool:
        """Whether examples are scored one at a time. int8's outliers and dynamic RoPE depend on the micro-batch."""
        return self.int8 or self.model_info.facts.length_dependent

    @property
    def int8_threshold(self) -> float | None:
        """The threshold that its int8 layers have now, if it has any."""
        return int8_layers(self.model)[0].state.threshold if self.int8 else None

    def positions(self, model: Any) -> float:
        """Return the longest input in tokens, less the positions that the model's prefix adapter takes, if any."""
        prefix = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
        return (self.model_info.facts.positions or math.inf) - prefix

    def forget_lengths(self) -> None:
        """Reset dynamic RoPE, which remembers the longest input until it sees a short one."""
        if self.model_info.facts.length_dependent:
            first = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
            for module in self.model.modules():
                if type(module).__name__.endswith("RotaryEmbedding"):
                    module(first.float(), first)
