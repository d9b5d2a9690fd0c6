"""The models, adapters and data that a store's sweeps read, which no command may write over or remove."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engine.config import TrialConfig
from engine.data.sources import files_of, would_read
from engine.errors import InputError
from orchestrator.store.identity import data_locations
from orchestrator.store.ledger import read_trials
from orchestrator.store.store import Store


@dataclass(frozen=True)
class Inputs:
    sweep: str
    config: TrialConfig

    def key_at(self, path: Path) -> str | None:
        """Return the setting whose files would change if this file were written, or this folder replaced."""
        config = self.config
        resolved = path.resolve()
        for key, folder in {"model.name": config.model.name, "adapter.init_from": config.adapter.init_from}.items():
            if folder and os.path.isabs(folder) and os.path.isdir(folder) and _holds(resolved, Path(folder)):
                return key
        named = {name: getattr(config.data, name) for name in ("train", "eval", "test", "retain")}
        for name, sources in (named | {"mix": tuple(config.data.mix.values())}).items():
            if would_read(sources, path) or any(_holds(resolved, file) for file in files_of(sources)):
                return f"data.{name}"
        return None


def _holds(folder: Path, path: Path) -> bool:
    resolved = path.resolve()
    return folder.is_dir() and any(folder.samefile(place) for place in (resolved, *resolved.parents))


def inputs_in(store: Store, apart_from: str | None = None) -> Iterator[Inputs]:
    for name in store.names():
        if name == apart_from:
            continue
        with suppress(InputError):  # a damaged sweep must not stop the work on another
            locations = store.info(name).locations
            seen = set()
            for trial in read_trials(store, name):
                for config in (trial.config, trial.config.with_values(locations)):
                    places = config.model.name, config.adapter.init_from, data_locations(config)
                    if repr(places) not in seen:
                        seen.add(repr(places))
                        yield Inputs(name, config)


def use_of(path: Path, inputs: Sequence[Inputs]) -> str | None:
    """Return what a sweep needs this path for, as in "`model.name` of the sweep 'mine'"."""
    for one in inputs:
        key = one.key_at(path)
        if key:
            return f"{key} of the sweep {one.sweep!r}"
    return None


def refuse_writing_over(out: Path, store: Store, own: Inputs) -> None:
    """Refuse an `--out` that would change a sweep's inputs.

    `own` are this command's inputs. Its sweep may be on a server, and its model may have been given with --set.
    """
    use = use_of(out, [own, *inputs_in(store)])
    if use:
        raise InputError(f"--out: writing {out} would change {use}; name another place")
