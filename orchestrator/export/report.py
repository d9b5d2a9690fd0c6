"""Writing a stored sweep's report to a file, and attaching it to the sweep in MLflow."""

from collections.abc import Callable
from pathlib import Path

from engine.errors import FinesweepError, InputError
from orchestrator.report.layout import SIGNATURE, without_links
from orchestrator.report.verdict import Verdict
from orchestrator.store.records import Trial, ranked
from orchestrator.store.store import write_whole
from orchestrator.sweep.stored import StoredSweep
from orchestrator.tracking.runs import delete_artifact
from orchestrator.verdict.announcing import announce
from orchestrator.verdict.reaching import verdict_of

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


def _attached_to(stored: StoredSweep) -> str | None:
    """The run that has the sweep's report."""
    with stored.tracking.errors():
        experiment = stored.tracking.client.get_experiment_by_name(stored.name)
    uri = experiment.tags.get(_NEWEST_TAG, "") if experiment else ""
    return next((run.run_id for _, run in stored.runs if uri == f"runs:/{run.run_id}/{_ARTIFACT}"), None)


def _attach(stored: StoredSweep, verdict: Verdict | None) -> Trial | None:
    """An experiment cannot hold files, and a run of the report's own would stand among the trials."""
    present = {run.run_id for _, run in stored.runs}  # a run may not have been sent yet, or someone may have deleted it
    holders = (*ranked(stored.trials, stored.objectives), *reversed(stored.trials))
    if not (holder := next((trial for trial in holders if trial.run_id in present), None)):
        return None
    before = _attached_to(stored)
    page = _page(stored, verdict, stored.runs, for_server=bool(stored.tracking.address))
    with stored.tracking.errors():
        client = stored.tracking.client
        client.log_text(holder.run_id, without_links(page), _ARTIFACT)
        experiment = client.get_run(holder.run_id).info.experiment_id
        client.set_experiment_tag(experiment, _NEWEST_TAG, f"runs:/{holder.run_id}/{_ARTIFACT}")
    if before and before != holder.run_id:
        delete_artifact(stored.tracking, before, _ARTIFACT)
    return holder


def _page(
    stored: StoredSweep, verdict: Verdict | None, runs: list[tuple[str, Trial]] | None, for_server: bool = False
) -> str:
    from orchestrator.report.page import Contents, render  # loads matplotlib, which the end of a run seldom needs

    answers, judged = (stored.answers(verdict.winner), stored.judgements(verdict.winner)) if verdict else ([], [])
    if for_server:
        judged = [judgement.without_text() for judgement in judged]
        if verdict and not verdict.winner.shares_answers:
            answers = []
    return render(Contents(stored.name, stored.objectives, stored.trials, stored.curve, answers, runs, verdict, judged))


def publish(stored: StoredSweep, out: Path, note: Callable[[str], None]) -> None:
    out = out.expanduser()
    _prepare(out)
    for notice in stored.notices:
        note(f"Note: {notice}")
    try:
        runs = stored.runs
    except FinesweepError as error:
        runs = None
        note(f"Note: the report leaves out any replays, and is not attached to the sweep. {error}")
    verdict = verdict_of(stored) if ranked(stored.trials, stored.objectives) else None
    page = _page(stored, verdict, runs)
    try:
        write_whole(out.resolve(), page)
    except PermissionError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from error
    note(f"Wrote {out}")
    if runs is None:
        return
    try:
        if not (holder := _attach(stored, verdict)):
            return note("Note: it is not attached to the sweep, which has no run in MLflow yet.")
        note(f"In MLflow it is the artifact {_ARTIFACT} of trial {holder.number}")
        if verdict:
            announce(stored, verdict)
    except FinesweepError as error:
        note(f"Note: the sweep in MLflow could not be brought up to date. {error}")


def conclude(stored: StoredSweep, note: Callable[[str], None]) -> Verdict | None:
    """After new results: the verdict, which also goes to MLflow. A report that is attached there is made anew."""
    if not any(stored.objectives[0].name in trial.metrics for trial in ranked(stored.trials, stored.objectives)):
        return None
    verdict = verdict_of(stored)
    try:
        announce(stored, verdict)
        if _attached_to(stored):
            _attach(stored, verdict)
    except FinesweepError as error:
        note(f"Note: the sweep in MLflow could not be brought up to date. {error}")
    return verdict
