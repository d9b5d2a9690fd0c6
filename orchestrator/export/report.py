"""Writing a stored sweep's report to a file, and attaching it to the sweep in MLflow."""

from collections.abc import Callable
from pathlib import Path

from engine.errors import FinesweepError, InputError
from orchestrator.report.page import SIGNATURE, Contents, render
from orchestrator.store.records import Trial, ranked
from orchestrator.store.store import write_whole
from orchestrator.sweep.stored import StoredSweep

_ARTIFACT = "report.html"
_NEWEST_TAG = "finesweep.report"


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE.encode()


def _prepare(out: Path) -> None:
    try:
        if out.is_dir():
            raise InputError(f"--out: {out} is a folder; name a file, such as {out / _ARTIFACT}")
        if out.exists() and not (out.is_file() and _is_report(out)):
            raise InputError(f"--out: {out} exists and is not a finesweep report; choose another name, or remove it")
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from error


def _attach(stored: StoredSweep, trial: Trial, page: str) -> None:
    """An experiment cannot hold files, and a run of the report's own would stand among the trials."""
    with stored.tracking.errors():
        client = stored.tracking.client
        client.log_text(trial.run_id, page, _ARTIFACT)
        experiment = client.get_run(trial.run_id).info.experiment_id
        client.set_experiment_tag(experiment, _NEWEST_TAG, f"runs:/{trial.run_id}/{_ARTIFACT}")


def publish(stored: StoredSweep, out: Path, note: Callable[[str], None]) -> None:
    out = out.expanduser()
    _prepare(out)
    best = ranked(stored.trials, stored.objectives)
    answers = stored.answers(best[0]) if best else []
    try:
        runs = stored.runs
    except FinesweepError as error:
        runs = None
        note(f"Note: the report leaves out any replays, and is not attached to the sweep. {error}")
    page = render(Contents(stored.name, stored.objectives, stored.trials, stored.curve, answers, runs))
    try:
        write_whole(out.resolve(), page)
    except PermissionError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from error
    note(f"Wrote {out}")
    if runs is None:
        return
    # A run may not have been sent yet, or someone may have deleted it.
    present = {run.run_id for _, run in runs}
    if not (holders := [trial for trial in [*best, *reversed(stored.trials)] if trial.run_id in present]):
        return note("Note: it is not attached to the sweep, which has no run in MLflow yet.")
    try:
        _attach(stored, holders[0], page)
    except FinesweepError as error:
        return note(f"Note: it is not attached to the sweep. {error}")
    return note(f"In MLflow it is the artifact {_ARTIFACT} of trial {holders[0].number}")
