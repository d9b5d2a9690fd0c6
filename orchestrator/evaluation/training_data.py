"""Finding what a trial, or an adapter that a sweep continues, was trained on."""

import filecmp
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.config import DataConfig, TrialConfig
from engine.data.groups import GroupedFile
from engine.data.mixing import prepare_trial
from engine.data.seen import UNKNOWN, Seen
from engine.data.split import PreparedData, SplitRules, joint_digest, prepare
from engine.errors import FinesweepError, InputError
from engine.files import file_digest
from orchestrator.base.reporter import Reporter
from orchestrator.results.held_out import held_out_digest
from orchestrator.results.stored import StoredSweep
from orchestrator.store.identity import content_of
from orchestrator.store.older_formats import has_exact_split, split_ignores_start
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store

TRAINED_ON = "trained_on.keys"
"""A `Seen` in the folder of a trial's adapter. Neither an export nor a tracking server gets it."""
_NEVER_HELD_OUT = "never_held_out.keys"
_WEIGHTS = "adapter_model.safetensors"
UNKNOWN_START = "It is not known what adapter.init_from was trained on"
UNKNOWN_SPLIT = "data.eval is a share of the training data, and it is not known which rows your program held out"


def has_known_examples(trial: Trial) -> bool:
    """Return whether its record counts the examples that it was given. A program reads and splits its own."""
    return trial.counts is not None


def all_it_may_have_read(data: DataConfig, cache: Path, reporter: Reporter) -> PreparedData:
    """Return all of `data.train` as trained on, with no share held out and no sample taken."""
    whole = data.model_copy(update={"eval": "none", "max_train_examples": None})
    return prepare(whole, cache, partial(reporter.count, "Reading"), keep_bad=True)


def keep_split(store: Store, name: str, split: SplitRules) -> None:
    """Store the keys that a new sweep's split may never hold out, since their adapters may be removed later."""
    if not split.never_held_out.is_empty:
        split.never_held_out.save(store.sweep(name) / _NEVER_HELD_OUT)


def kept_split(store: Store, info: SweepInfo) -> SplitRules:
    never_held_out = _read(store.sweep(info.name) / _NEVER_HELD_OUT) or Seen()
    return SplitRules(has_exact_split(info.made_in_format), never_held_out, wordings=info.split_wordings)


def split_of(stored: StoredSweep, config: TrialConfig, reporter: Reporter) -> SplitRules:
    """Return how a sweep split its data. A server has no keys, so there the trial's own start has to tell."""
    if stored.source.is_local:
        return kept_split(stored.store, stored.store.info(stored.name))
    wordings = stored.source.identity.split_wordings
    if not config.adapter.init_from or split_ignores_start(stored.made_in_format):
        return SplitRules(exact=has_exact_split(stored.made_in_format), wordings=wordings)
    start = seen_by_adapter(Path(config.adapter.init_from), stored.store, reporter)
    return SplitRules(never_held_out=start, wordings=wordings)


def _cache_of(stored: StoredSweep, scratch: Path) -> Path:
    return stored.source.cache() or scratch / "cache"


def _is_trained_by(train_digest: str, stored: StoredSweep, trial: Trial) -> bool:
    """Return whether the trial was trained on the examples with this digest.

    The held-out half of the digest is the stored one, since a later release may read that file differently.
    """
    held_out = held_out_digest(stored, trial) or hashlib.sha256().hexdigest()
    return joint_digest(train_digest, held_out) == trial.data_digest


def find_training_data(
    stored: StoredSweep, trial: Trial, places: Sequence[dict[str, Any]], scratch: Path, reporter: Reporter
) -> PreparedData | None:
    """Return its data, if one of these changes to the trial's paths leads to it."""
    cache = _cache_of(stored, scratch)
    reading = partial(reporter.count, "Reading")
    for config in map(trial.config.with_values, places):
        split = split_of(stored, config, reporter)
        for keep_bad in (False, True):  # which depended on the sweep's other trials too
            with suppress(InputError):
                found = prepare_trial(config.data, cache, reading, keep_bad=keep_bad, split=split)
                if found.digest == trial.data_digest or _is_trained_by(found.train_digest, stored, trial):
                    return found
    return None


def find_seen_data(
    stored: StoredSweep, trial: Trial, config: TrialConfig, scratch: Path, reporter: Reporter
) -> PreparedData | None:
    """Return data whose training half is all that the trial may have seen. `config` has today's templates."""
    for place in (stored.locations(), {}):
        found = find_training_data(stored, trial, [place], scratch, reporter)
        if found and has_known_examples(trial):
            return found
        if found:
            return all_it_may_have_read(config.with_values(place).data, _cache_of(stored, scratch), reporter)
    return None


def seen_in(data: PreparedData) -> Seen:
    seen = Seen.of(data.training)
    if data.unmixed:  # beside other sources, its one system prompt would seem to tell examples apart
        seen |= Seen.of(GroupedFile(data.unmixed))
    return seen


def seen_by_trial(
    stored: StoredSweep, trial: Trial, adapter: Path, reporter: Reporter, descendants: Sequence[Path] = ()
) -> Seen:
    """Return what a trial's adapter and its ancestors were trained on.

    An adapter from an earlier release, a server or the user's own program has no keys, so its data is looked for.
    """
    recorded = _read(adapter / TRAINED_ON)
    if recorded:
        return recorded
    with TemporaryDirectory() as name:
        scratch = Path(name)
        data = find_seen_data(stored, trial, trial.config, scratch, reporter)
        seen = seen_in(data) if data else _seen_in_cache(stored, trial)
    if not has_known_examples(trial):  # a program may have read more than the spec names
        return seen | UNKNOWN
    start = trial.config.adapter.init_from
    if not start:
        return seen
    info = stored.store.find(stored.name) if stored.source.is_local else None
    if info and content_of(start) not in (info.settings.get("adapter.init_from"), *info.contents.values()):
        return seen | UNKNOWN
    return seen | seen_by_adapter(Path(start), stored.store, reporter, [*descendants, adapter])


def _seen_in_cache(stored: StoredSweep, trial: Trial) -> Seen:
    """Look for the trial's training examples in the cache, which keeps them even after their file has changed."""
    for path in stored.store.cache.glob("*.jsonl"):
        if _is_trained_by(path.stem, stored, trial):
            return Seen.of(GroupedFile(path))
    return UNKNOWN


def seen_by_adapter(folder: Path, store: Store | None, reporter: Reporter, descendants: Sequence[Path] = ()) -> Seen:
    """Return what an adapter and its ancestors were trained on: by its own keys, or a trial's with its weights."""
    own = _read(folder / TRAINED_ON)
    if own:
        return own
    # An export usually lies near the store that it came from.
    roots = [*([store.root] if store else []), *(parent / "mlruns" for parent in folder.absolute().parents)]
    name = _exported_name(folder)
    for root in roots if name else ():
        if found := _read(root / name):
            return found
    if not store:
        return UNKNOWN
    for adapter in _copies(folder, store.root.glob("sweeps/*/trials/*/artifacts/adapter")):
        # A trial that learned nothing has the weights of its start.
        if adapter not in descendants:
            sweep, _, number = adapter.relative_to(store.root / "sweeps").parts[:3]
            with suppress(FinesweepError):  # a damaged sweep must not stop the work on another
                stored = StoredSweep(sweep, store)
                return seen_by_trial(stored, stored.trial(int(number)), adapter, reporter, descendants)
    for adapter in _copies(folder, store.artifacts.glob("*/artifacts/adapter")):  # replays are only there
        return _read(adapter / TRAINED_ON) or UNKNOWN
    return UNKNOWN


def _exported_name(folder: Path) -> str:
    weights = folder / _WEIGHTS
    return f"exported/{file_digest(weights)[:32]}.keys" if weights.is_file() else ""


def remember_export(stored: StoredSweep, trial: Trial, adapter: Path, export: Path, reporter: Reporter) -> None:
    """Keep what an export was trained on in the store, where it outlasts its sweep. The export may be published."""
    name = _exported_name(export)
    if name and stored.source.cache():
        path = stored.store.root / name
        path.parent.mkdir(exist_ok=True)
        seen_by_trial(stored, trial, adapter, reporter).save(path)


def _copies(folder: Path, adapters: Iterator[Path]) -> Iterator[Path]:
    for adapter in sorted(adapters):
        with suppress(OSError):
            if filecmp.cmp(folder / _WEIGHTS, adapter / _WEIGHTS, shallow=False):
                yield adapter


def _read(path: Path) -> Seen | None:
    try:
        return Seen.from_bytes(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise InputError(f"{path} is damaged; restore it from a copy, or remove it") from None
