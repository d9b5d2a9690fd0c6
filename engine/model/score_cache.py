"""What a base model, or the adapter that training starts from, has scored. All of a worker's trials share it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from engine.config import GenerationConfig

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

    def clear(self) -> None:
        self._values.clear()
