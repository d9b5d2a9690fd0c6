"""Telling the user things, without knowing where they are shown."""

from dataclasses import dataclass
from typing import Literal

from engine.units import format_bytes

Tone = Literal["plain", "heading", "good", "warning", "bad", "faint"]


@dataclass(frozen=True)
class Notice:
    """Something that the user should know, kept so that it can be shown later or in several places."""

    text: str
    warning: bool = False
    is_private: bool = False
    """It may quote a path or the data, so it stays out of what is published."""

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.warning else self.text


class Reporter:
    """Shows nothing. A subclass overrides `say`, and the two bar methods if it can redraw. Any thread may call it."""

    is_live = False
    """Its bars are redrawn in place, so progress needs no lines."""

    def __init__(self) -> None:
        self._notified: set[str] = set()

    def say(self, text: str, tone: Tone = "plain") -> None:
        """Show one line."""

    def show_bar(self, key: str, text: str, detail: str = "", done: float = 0, total: float | None = None) -> None:
        """Add or update the progress bar with this key."""

    def hide_bar(self, key: str) -> None:
        """Remove the progress bar with this key, if there is one."""

    def notify(self, notice: str) -> None:
        """Show a notice, unless it has been shown already."""
        if notice not in self._notified:
            self._notified.add(notice)
            self.say(f"Note: {notice}", "warning")

    def status(self, text: str | None) -> None:
        """Show what is going on now, or with None that it has ended."""
        self.hide_bar("status")
        if text:
            self.show_bar("status", text)

    def downloading(self, size: int) -> None:
        self.show_bar("status", "Downloading the model", f"{format_bytes(size)} so far")

    def count(self, activity: str, done: int, total: int | None = None) -> None:
        """Show how many records an activity has got through."""
        detail = f"{done:,} of {total:,} records" if total else f"{done:,} records"
        self.show_bar("status", activity, detail, done, total)
