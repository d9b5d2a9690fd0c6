"""Commands for a stored sweep that work as they are pasted, in the folder where they were printed."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from engine.errors import InputError
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.loading import load_spec
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial

Sequel = Literal["longer", "shorter", "rescored"]
"""What advice adds to a sweep's name, for a change that needs a new sweep."""

Purpose = Literal["repair", "no_gain", "train_longer", "score_more", "widen", "confirm", "take", "optional"]
"""From the most pressing to the least. The first piece of advice in this order is the one that is recommended."""


@dataclass(frozen=True)
class Advice:
    purpose: Purpose
    text: str
    command: str | None = None

    def __str__(self) -> str:
        return f"{self.text} {self.command}" if self.command else self.text


DEFAULT_STORE = Path("mlruns")


def command_line(command: str, sweep: str, store: Path, *more: str) -> str:
    elsewhere = ("--store", str(store)) if store != DEFAULT_STORE else ()
    return shlex.join(["finesweep", command, *filter(None, [sweep]), *more, *elsewhere])


def _assignments(changes: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in changes.items()
    ]


def _flagged(flag: str, values: Sequence[Any]) -> list[str]:
    return [part for value in values for part in (flag, str(value))]


def _near(path: Path) -> Path:
    if path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd())
    return path


class Commands:
    def __init__(self, stored: StoredSweep) -> None:
        self._stored = stored
        self._store = _near(stored.store.root)
        self._server = _flagged("--tracking", [stored.source.server] if stored.source.server else [])
        self._origin = stored.source.origin
        if self._origin and not self._origin.file and stored.spec:
            self._origin = stored.spec.origin

    def _load(self, assignments: Sequence[str]) -> Spec | None:
        try:
            if self._origin and self._origin.file:
                return load_spec(self._origin.file, assignments)
            return None
        except InputError:
            return None

    @cached_property
    def spec(self) -> Spec | None:
        """The spec as the sweep last ran it. None if its file is unknown or gone, or is now another sweep's."""
        spec = self._load(self._origin.overrides) if self._origin else None
        return spec if spec and spec.name == self._stored.name else None

    def run(self, changes: Mapping[str, Any]) -> str | None:
        """Return the sweep's own command with these changes.

        Return None if there is none, or the spec cannot take them.
        """
        if not (self.spec and self._origin and self._origin.file):
            return None
        replaced = {key.removeprefix("space.") for key in changes}
        kept = [one for one in self._origin.overrides if one.partition("=")[0].removeprefix("space.") not in replaced]
        assignments = kept + _assignments(changes)
        if not self._load(assignments):
            return None
        return command_line("run", str(_near(self._origin.file)), self._store, *_flagged("--set", assignments))

    def extend(self, changes: Mapping[str, Any], more: int) -> str | None:
        """Resume the sweep with budget for more trials."""
        if not self.spec:
            return None
        search = self.spec.search
        budget = dict[str, Any]()
        searched = sum(not trial.is_beyond_budget for trial in self._stored.trials)
        # A search that stops by itself takes up a changed space by itself too.
        is_self_steered = self.spec.stops_by_itself and bool(changes)
        if (search.sampler != "grid" or search.trials) and not is_self_steered:
            budget["search.trials"] = searched + more
        if search.time:
            budget["search.time"] = f"{self._stored.source.seconds * (1 + 2 * more / searched) + 60:.0f}s"
        return self.run({**changes, **budget})

    def another(self, suffix: Sequel, changes: Mapping[str, Any]) -> str | None:
        """Return a new sweep that learns from this one, for a change that would make its trials incomparable."""
        name = self._stored.name
        guide = {"search.learn_from": [name]} if self.spec and self.spec.space else {}
        address = self._stored.tracking.address
        server = {"tracking.uri": address} if address else {}
        if self.spec and self.spec.tracking.uri:
            server = {}
        if self.spec and self.spec.tracking.experiment:
            server["tracking.experiment"] = f"{self.spec.tracking.experiment}-{suffix}"
        return self.run({"name": f"{name}-{suffix}", **changes, **guide, **server})

    def replay(self, trials: Sequence[Trial], changes: Mapping[str, Any] = {}, seeds: int = 0) -> str:
        """Return a `replay` command, with the data where it last lay.

        Trust in a model's code is for the reader to add.
        """
        flat = trials[0].config.flat()
        moved = {key: value for key, value in self._stored.locations().items() if value != flat[key]}
        options = _flagged("--trial", [trial.number for trial in trials])
        if seeds:
            options += ["--seeds", str(seeds)]
        options += _flagged("--set", _assignments({**moved, **changes}))
        return command_line("replay", self._stored.name, self._store, *options, *self._server)

    def evaluate(self, top: int, changes: Mapping[str, Any]) -> str:
        options = ["--top", str(top), *_flagged("--set", _assignments(changes))]
        return command_line("evaluate", self._stored.name, self._store, *options, *self._server)

    def take(self, purpose: Purpose, trial: Trial, text: str) -> Advice:
        """Advise exporting this trial, or where its adapter is gone, the replay that makes one."""
        if not self._stored.with_adapter(trial):
            text = f"{text}. It has no adapter now, so train it again before you export it:"
            return Advice(purpose, text, self.replay([trial]))
        options = "--trial", str(trial.number), "--out", "adapter"
        command = command_line("export", self._stored.name, self._store, *options, *self._server)
        return Advice(purpose, f"{text}:", command)
