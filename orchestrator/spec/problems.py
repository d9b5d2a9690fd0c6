"""Collects what is wrong with a spec, so that it can be reported all at once."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

from engine.errors import InputError
from orchestrator.spec.secrets import without_secrets

MAX_SHOWN = 40


class Place(NamedTuple):
    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source


COMMAND_LINE = Place("--set")


class Problems:
    def __init__(self) -> None:
        self._found: list[tuple[Place, str]] = []
        self.notices: list[str] = []

    def __len__(self) -> int:
        return len(self._found)

    def add(self, place: Place, key: str, message: str) -> None:
        self._found.append((place, f"{shortened(key)}: {message}" if key else message))

    def notice(self, place: Place, message: str) -> None:
        if len(self.notices) < MAX_SHOWN:
            self.notices.append(f"{place}: {without_secrets(message)}")

    def raise_any(self) -> None:
        found = sorted(dict.fromkeys(self._found), key=lambda problem: problem[0])
        lines = [f"{place}: {without_secrets(message[:4000])}" for place, message in found[:MAX_SHOWN]]
        if len(found) > MAX_SHOWN:
            lines.append(f"and {len(found) - MAX_SHOWN} more")
        if lines:
            raise InputError(lines[0] if len(lines) == 1 else "\n  ".join([f"{len(found)} problems", *lines]))


def shortened(text: str) -> str:
    # Passwords go first: a cut address would no longer be recognised.
    text = without_secrets(text[:2000])
    return text if len(text) <= 80 else f"{text[:77]}..."


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name[:80].lower(), list(valid), n=1, cutoff=cutoff)), None)


def suggestion(name: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    match = nearest(name, valid)
    if match:
        return f"did you mean {match}?"
    return f"the choices are {', '.join(valid)}"
