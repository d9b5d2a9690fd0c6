"""A loaded base model, with what is worth keeping from one trial to the next."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from engine.errors import InputError
from engine.facts import Device
from engine.model.adapters import Buffers
from engine.model.attention import announces_window
from engine.model.head import find_head
from engine.model.loading import Outline, int8_layers
from engine.model.score_cache import ScoreCache


@dataclass
class Base:
    model: Any
    outline: Outline
    device: Device
    scores: ScoreCache = field(default_factory=ScoreCache)
    checked_plans: set[Any] = field(default_factory=set)
    answers_leanly: dict[bool, bool] = field(default_factory=dict)
    """With an adapter and without, once that has been checked."""
    spare_buffers: list[Buffers] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.device.half_attention_leaks and self.model.dtype != torch.float32:
            raise InputError(". ".join(self.device.notices))
        # These run the model, so they come before any plan or adapter has changed it.
        self.head = find_head(self.model)
        self.window_is_visible = self.outline.facts.packable and announces_window(self.model)
        self.int8 = bool(int8_layers(self.model))

    @property
    def flash_attention(self) -> bool:
        return self.outline.facts.takes_flash_attention(self.device, half=self.model.dtype != torch.float32)

    @property
    def scores_singly(self) -> bool:
        """int8's outlier columns and dynamic RoPE depend on what else is in the pass."""
        return self.int8 or self.outline.facts.length_dependent

    @property
    def int8_threshold(self) -> float | None:
        """The threshold that its int8 layers have now, if it has any."""
        return int8_layers(self.model)[0].state.threshold if self.int8 else None

    def positions(self, model: Any) -> float:
        """The longest input of this base, or of an adapter on it, whose prefix takes some."""
        prefix = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
        return (self.outline.facts.positions or math.inf) - prefix

    def forget_lengths(self) -> None:
        """Dynamic RoPE remembers the longest input until it sees a short one."""
        if self.outline.facts.length_dependent:
            first = torch.zeros(1, 1, dtype=torch.long, device=self.model.device)
            for module in self.model.modules():
                if type(module).__name__.endswith("RotaryEmbedding"):
                    module(first.float(), first)
