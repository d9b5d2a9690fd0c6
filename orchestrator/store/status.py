"""How far a sweep is. Its owner works that out, and the terminal, MLflow and the report all show the same."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from engine.files import write_whole
from engine.units import counted, format_seconds
from orchestrator.store.store import Store

SILENCE_MINUTES = 10
"""A server that has heard nothing from a running sweep for this long has lost it. One upload can take minutes."""


class Leader(BaseModel):
    number: int
    score: str
    """Such as `f1 0.8100`, with the step if the trial is not complete."""


class SweepStatus(BaseModel):
    state: Literal["running", "interrupted", "ended"] = "running"
    time: float = 0.0
    """When the owner said this, in seconds since the epoch."""
    share: float | None = None
    """An estimate of the work that is done, as is `seconds_left`."""
    seconds_left: float | None = None
    activity: str = ""
    """What it does once its trials have ended."""
    leader: Leader | None = None
    running: dict[int, str] = {}
    """By number, where each trial on a worker is."""
    waiting: list[int] = []
    """The trials that go on as soon as a worker is free."""
    paused: int = 0
    finished: int = 0

    @property
    def is_running(self) -> bool:
        return self.state == "running"

    def interrupted(self) -> Self:
        """Return what is left of this once its owner has gone."""
        return self.model_copy(
            update={"state": "interrupted", "seconds_left": None, "activity": "", "running": {}, "waiting": []}
        )

    def as_heard_now(self) -> Self:
        """Return this for a reader who cannot see the owner's lock, and has to go by its silence."""
        if self.is_running and time.time() - self.time > 60 * SILENCE_MINUTES:
            return self.interrupted()
        return self

    def summary(self) -> str:
        """Return the share that is done, the time left and the leader, as far as they are known."""
        parts = []
        if self.share is not None and self.state != "ended":
            parts.append(f"{min(int(100 * self.share), 99)}% done")
        if self.seconds_left:
            parts.append(f"about {_rounded(self.seconds_left)} left")
        if self.activity:
            parts.append(self.activity)
        clauses = [", ".join(parts)]
        if self.leader:
            clauses.append(f"trial {self.leader.number} leads with {self.leader.score}")
        return "; ".join(filter(None, clauses))

    def counts(self) -> str:
        others = {"running": len(self.running), "waiting": len(self.waiting), "paused": self.paused}
        finished = f"{counted(self.finished, 'trial')} finished"
        return ", ".join([finished, *(f"{count} {word}" for word, count in others.items() if count)])

    def notice(self) -> str | None:
        """Return what a reader of the results has to know, if the sweep has not ended."""
        known = f" ({self.summary()})" if self.summary() else ""
        if self.state == "running":
            return f"This sweep is still running{known}, so the results will change."
        if self.state == "interrupted":
            return f"This sweep was interrupted{known}. `finesweep run` resumes it."
        return None


def _rounded(seconds: float) -> str:
    if seconds < 60:
        return format_seconds(max(seconds, 1))
    if seconds < 3600:
        return f"{seconds / 60:.0f} min"
    return format_seconds(seconds)


def _path(store: Store, name: str) -> Path:
    return store.sweep(name) / "status.json"


def save_status(store: Store, name: str, status: SweepStatus) -> None:
    with suppress(OSError):  # a full disk is for the trial to report
        write_whole(_path(store, name), status.model_dump_json())


def _last_saved(store: Store, name: str) -> SweepStatus | None:
    with suppress(OSError, ValueError):
        return SweepStatus.model_validate_json(_path(store, name).read_bytes())
    return None


def read_status(store: Store, name: str) -> SweepStatus | None:
    """Return the status, or None if an earlier release ran the sweep. Only the lock shows that its owner lives."""
    had_owner = store.is_running(name)
    saved = _last_saved(store, name)
    if had_owner or store.is_running(name):  # it may have ended or begun as the file was read
        return saved if saved and saved.is_running else SweepStatus()
    return saved.interrupted() if saved and saved.is_running else saved


def retire_status(store: Store, name: str) -> None:
    """Keep a killed owner's last status from passing for that of the caller, who has just taken the lock."""
    saved = _last_saved(store, name)
    if saved and saved.is_running:
        save_status(store, name, saved.interrupted())
