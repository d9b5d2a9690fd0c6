"""How records are put into words, which must not decide which of them are held out."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Self

from engine.config import DataConfig, SourceOptions
from engine.data.readers.records import fold
from engine.data.rows import Template
from engine.data.sources import Located

WORDING_KEYS = ("data.prompt", "data.system")
# An empty prompt would be no turn at all.
_ANY_FIXED_PROMPT = "-"


@dataclass(frozen=True)
class Wording:
    """The column templates of all that comes before the answer."""

    prompt: str | None = None
    system: str | None = None

    @classmethod
    def of(cls, config: DataConfig | SourceOptions) -> Self:
        return cls(config.prompt, config.system)

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps([self.prompt, self.system]).encode()).hexdigest()[:12]

    @property
    def settings(self) -> dict[str, str | None]:
        return {"data.prompt": self.prompt, "data.system": self.system}

    @property
    def bare(self) -> "Wording":
        """The same columns, with none of the words around them."""
        prompt = None
        if self.prompt is not None:
            prompt = _columns_alone(self.prompt, "data.prompt") or _ANY_FIXED_PROMPT
        return Wording(prompt, _columns_alone(self.system or "", "data.system") or None)

    def applied_to(self, config: DataConfig) -> DataConfig:
        return config.model_copy(update=vars(self))

    def __str__(self) -> str:
        return f"data.prompt {self.prompt!r:.60} with data.system {self.system!r:.60}"


def _columns_alone(text: str, setting: str) -> str:
    names = {fold(name): name for name in Template.parse(text, setting).columns}
    return "\n".join(f"{{{names[folded]}}}" for folded in sorted(names))


def with_bare_templates(place: Located) -> Located:
    """Return the source with no words in its own templates."""
    own = Wording.of(place.source)
    bare = vars(own.bare)
    if own.system is not None:  # it still has to take the place of `data.system`
        bare = bare | {"system": own.bare.system or ""}
    return replace(place, source=place.source.model_copy(update=bare))
