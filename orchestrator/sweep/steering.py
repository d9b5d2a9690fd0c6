"""`stop` and `add`: steering a sweep from another process."""

import _thread
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.errors import FinesweepError, InputError
from orchestrator.base.reporter import Reporter
from orchestrator.results.commands import Commands
from orchestrator.results.stored import StoredSweep, name_of
from orchestrator.spec.loading import read_changes, read_spec
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.settings import why_unsweepable
from orchestrator.spec.writing import describe_params, dump_trial
from orchestrator.store.requests import Requests, TrialRequest
from orchestrator.store.store import Store

# A run reads the models and prepares the data for its space's values of these, before any trial.
PREPARED_KEYS = ("model.name", "data.", "adapter.init_from", "adapter.train_tokens", "train.loss")
_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 60


@contextmanager
def stoppable(store: Store, name: str) -> Iterator[None]:
    """Interrupt the main thread, as Ctrl-C does, when `finesweep stop` asks. The caller owns the sweep."""
    request = Requests(store, name).stop
    request.unlink(missing_ok=True)  # it was meant for an earlier run
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            if request.exists():
                request.unlink()
                _thread.interrupt_main()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not is_done():
        if time.monotonic() > deadline:
            raise FinesweepError(f"the sweep has not answered in {_PATIENCE_SECONDS} s. It will when it can")
        time.sleep(_POLL_SECONDS)


def stop_sweep(sweep: str | Path, store: Store, reporter: Reporter) -> None:
    name = name_of(sweep, store)
    if not (store.root.is_dir() and store.is_running(name)):
        store.info(name)  # a slip in the name gets its suggestion
        raise InputError(f"the sweep {name!r} is not running")
    Requests(store, name).ask_to_stop()
    _wait_until(lambda: not store.is_running(name))
    reporter.say(f"{name} has stopped. Its `finesweep run` command resumes it.")


def stop_trial(stored: StoredSweep, number: int, reporter: Reporter) -> None:
    store = stored.store
    trial = stored.trial(number)
    if trial.finished:
        raise InputError(f"trial {number} has already ended: it is {trial.state}")
    request = Requests(store, stored.name).put(TrialRequest(sweep_id=stored.id, prune=number))
    _wait_until(lambda: not request.exists() or not store.is_running(stored.name))
    if request.exists():
        reporter.say(f"{stored.name} is not running. Its next run prunes trial {number}.")
    else:
        reporter.say(f"Trial {number} is {StoredSweep(stored.name, store).trial(number).state}.")


def _read_settings(stored: StoredSweep, overrides: Overrides) -> dict[str, Any]:
    changes = read_changes(overrides, why_unsweepable)
    if not changes:
        raise InputError("give the new trial's settings, such as --set optimizer.lr=3e-4")
    if not stored.trials:
        raise InputError(f"no trial of {stored.name!r} has started yet; add to it once one has")
    spec_text = dump_trial(stored.trials[0].config, stored.name)
    checked = read_spec(spec_text, stored.folder / f"{stored.name}.yaml", changes).flat()
    settings = {key: checked[key] for key in changes}
    for key in (key for key in settings if key.startswith(PREPARED_KEYS)):
        same = [trial for trial in stored.trials if trial.config.flat().get(key) == settings[key]]
        if not same:
            raise InputError(
                f"--set {key}: no trial has had this value, and a run prepares its models and data as it starts. "
                "Put the value in the spec's space, and run the sweep again"
            )
        if key in same[0].params:
            settings[key] = same[0].params[key]  # as the spec writes it
        else:
            del settings[key]
    return settings


def add_trial(stored: StoredSweep, overrides: Overrides, reporter: Reporter) -> dict[str, Any]:
    if not stored.source.is_local:
        raise InputError(f"{stored.name!r} is not in this store; add to it where it runs")
    settings = _read_settings(stored, overrides)
    Requests(stored.store, stored.name).put(TrialRequest(sweep_id=stored.id, add=settings))
    queued = f"Queued a trial with {describe_params(settings)}."
    if stored.store.is_running(stored.name):
        reporter.say(f"{queued} It starts when a device is free.")
    else:
        reporter.say(f"{queued} The sweep's next run trains it. {Commands(stored).run({}) or ''}".rstrip())
    return settings
