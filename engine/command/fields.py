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
        self.offered: set[str] = set()

    def add(self, event: dict[str, Any]) -> None:
        """Note a config that the program has made, and which of the `args` the hook set in it."""
        self._unset = [name for name in self._unset if name not in event["names"]]
        self._configs[event["config"]] = None
        self.offered.update(event["offered"])

    def refuse_unset(self) -> None:
        if not self._unset:
            return
        name = self._unset[0]
        reason = "it makes no TrainingArguments and no peft config before it trains."
        if self._configs:
            reason = f"there is no such field in its {' or '.join(self._configs)}."
        meant = [one for one in (_FIELD_NAMES.get(name), f"peft.{name}") if one in self.offered]
        meant += difflib.get_close_matches(name, self.offered, n=1, cutoff=0.8)
        if meant:
            reason += f" Did you mean args.{meant[0]}?"
        raise InputError(
            f"args.{name} never reaches the program: {reason} To pass it on the command line, put {{args}}, "
            f"{{args.{name}}} or {{config}} in command.run"
        )
