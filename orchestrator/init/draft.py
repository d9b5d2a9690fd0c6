"""A spec for people to read and edit: short, in the usual order, with comments."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from orchestrator.spec.settings import FIELDS
from orchestrator.spec.writing import dump_yaml

_WIDTH = 110


@dataclass(frozen=True)
class Draft:
    settings: dict[str, Any]
    """By dotted key, with `space.KEY` for the space."""
    notes: list[str] = field(default_factory=list)
    """What the user should know: printed, and kept at the top of the file."""
    comments: dict[str, str] = field(default_factory=dict)
    footer: str = ""
    shown: list[str] = field(default_factory=list)
    """Printed, but not kept: it quotes the data."""

    def text(self) -> str:
        lines = [f"# {line}" for note in self.notes for line in _wrapped(note)]
        order = [*FIELDS]
        at = order.index("search.trials")
        order[at:at] = [key for key in self.settings if key.startswith("args.")]
        at = order.index("search.trials")
        order[at:at] = [key for key in self.settings if key.startswith("space.")]
        current = None
        for key in filter(self.settings.__contains__, order):
            section, _, name = key.partition(".")
            if section != current:
                lines += ["", f"{section}:"] if name else [""]
            current = section
            value = self.settings[key]
            comment = self.comments.get(key)
            # Sources with options are too long for one line.
            several = isinstance(value, list) and key.startswith("data.")
            head = f"  {name}:" if name else f"{key}:"
            line = head if several else f"{head} {_inline(value)}"
            lines.append(f"{line:<40}  # {_printable(comment)}" if comment else line)
            lines += [f"    - {_inline(item)}" for item in value] if several else []
        return "\n".join(lines).lstrip() + "\n" + (f"\n{self.footer}" if self.footer else "")


def _inline(value: Any) -> str:
    return dump_yaml([value], flow=True).strip()[1:-1]


def _printable(text: str) -> str:
    # A line break in a column's or a key's name would end the comment.
    return "".join(character if character.isprintable() else " " for character in text)


def _wrapped(note: str) -> list[str]:
    return textwrap.wrap(_printable(note), _WIDTH, subsequent_indent="  ", break_long_words=False)
