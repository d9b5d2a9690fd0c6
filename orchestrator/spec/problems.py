"""Collects what is wrong with a spec, so that it can be reported all at once."""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple

from engine.errors import InputError

MAX_SHOWN = 40
_PASSWORDS = re.compile(r"(://[^:/\s]{0,200}:).+(?=@)|((?:password|pwd|token)=)[^&\s]+", re.IGNORECASE)


class Place(NamedTuple):
    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source


COMMAND_LINE = Place("--set")


class Problems:
    def __init__(self) -> None:
        self._found: list[tuple[Place, str]] = []

    def __len__(self) -> int:
        return len(self._found)

    def add(self, place: Place, key: str, message: str) -> None:
        self._found.append((place, f"{shortened(key)}: {message}" if key else message))

    def raise_any(self) -> None:
        found = sorted(dict.fromkeys(self._found), key=lambda problem: problem[0])
        lines = [f"{place}: {without_passwords(message[:4000])}" for place, message in found[:MAX_SHOWN]]
        if len(found) > MAX_SHOWN:
            lines.append(f"and {len(found) - MAX_SHOWN} more")
        if lines:
            raise InputError(lines[0] if len(lines) == 1 else "\n  ".join([f"{len(found)} problems", *lines]))


def without_passwords(text: str) -> str:
    return _PASSWORDS.sub(lambda match: f"{match[1] or match[2]}***", text)


def shortened(text: str) -> str:
    # Passwords go first: a cut address would no longer be recognised.
    text = without_passwords(text[:2000])
    return text if len(text) <= 80 else f"{text[:77]}..."


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name[:80].lower(), list(valid), n=1, cutoff=cutoff)), None)


def suggestion(name: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    match = nearest(name, valid)
    return f"did you mean {match}?" if match else f"the choices are {', '.join(valid)}"
