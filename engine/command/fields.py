"""Whether the hook has found a place for each of the `args` that no placeholder passes to the program."""

import difflib
from collections.abc import Iterable
from typing import Any

from engine.errors import InputError

# What other programs call these fields.
_FIELD_NAMES = {"lora_r": "peft.r", "lora_rank": "peft.r", "rank": "peft.r", "lr": "learning_rate"}


class FieldCheck:
    def __init__(self, names: Iterable[str]) -> None:
        self._unset = list(names)
        self._configs: dict[str, None] = {}
        self._offered: set[str] = set()

    def add(self, event: dict[str, Any]) -> None:
        """The program has made one of its configs."""
        self._unset = [name for name in self._unset if name not in event["names"]]
        self._configs[event["config"]] = None
        self._offered.update(event["offered"])

    def refuse_unset(self) -> None:
        if not self._unset:
            return
        name = self._unset[0]
        if self._configs:
            reason = f"its {' and '.join(self._configs)} have no such field"
            if len(self._configs) == 1:
                reason = reason.replace(" have ", " has ")
            meant = [one for one in (_FIELD_NAMES.get(name), f"peft.{name}") if one in self._offered]
            meant += difflib.get_close_matches(name, self._offered, n=1, cutoff=0.8)
            if meant:
                reason += f"; did you mean args.{meant[0]}? Otherwise,"
            else:
                reason += ". To pass it on the command line,"
        else:
            reason = "it makes no TrainingArguments and no peft config before it trains. To pass it on the command line,"
        raise InputError(
            f"args.{name} never reaches the program: {reason} put {{args}}, {{args.{name}}} or {{config}} in command.run"
        )
