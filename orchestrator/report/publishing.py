"""Writing a stored sweep's report to a file, and attaching it to the sweep in MLflow."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engine.errors import FinesweepError, InputError
from engine.files import write_whole
from engine.protocol import Answer
from orchestrator.base.reporter import Reporter
from orchestrator.report.layout import SIGNATURE, without_links
from orchestrator.report.live import announce_if_killed, mark_of
from orchestrator.report.ranking import summary
from orchestrator.results.failures import remedy_among
from orchestrator.results.ranking import in_rank_order, ranked
from orchestrator.results.stored import SharedSweep, StoredSweep
from orchestrator.results.verdict import Verdict, verdict_of
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import describe_params
from orchestrator.store.eval_results import Exchange, sample_answers
from orchestrator.store.recorder import markdown, run_name
from orchestrator.store.records import Trial
from orchestrator.tracking.experiments import REPORT, Announcement, announce, attach_report, report_holder
from orchestrator.tracking.runs import delete_artifact, has_artifact
from orchestrator.tracking.views import RUN_NAME_TAG, place_tags, view_tags

_MOST_CHARACTERS = 600
_STANDINGS = {"clear": "clear", "tied": "not certain", "unconfirmed": "unconfirmed"}


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE.encode()


def prepare_out(out: Path) -> None:
    try:
        if out.is_dir():
            raise InputError(f"--out: {out} is a folder; name a file, such as {out / REPORT}")
        if out.exists() and not (out.is_file() and _is_report(out)):
            raise InputError(f"--out: {out} exists and is not a finesweep report; choose another name, or remove it")
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from error


def _for_mlflow(stored: StoredSweep, verdict: Verdict | None) -> tuple[StoredSweep, Verdict | None]:
    """Return the sweep and its verdict as its MLflow may have them. The store's own has everything."""
    if not stored.tracking.address:
        return stored, verdict
    shared = SharedSweep(stored)
    if not verdict:
        return shared, None
    verdict = verdict_of(shared)
    # A command repeats the `--set` options of the user's last run.
    advice = [replace(one, text=f"{one.text.rstrip(':.')}.", command=None) for one in verdict.advice]
    return shared, replace(verdict, advice=advice, retraining=None)


def _attach(stored: StoredSweep, verdict: Verdict | None) -> Trial | None:
    """Attach the report to the best trial that MLflow has, and return that trial."""
    present = {run.run_id for _, run in stored.runs}  # a run may not have been sent yet, or someone may have deleted it
    winner = [verdict.winner] if verdict else []
    candidates = (*winner, *ranked(stored.trials, stored.objectives), *reversed(stored.trials))
    holder = next((trial for trial in candidates if trial.run_id in present), None)
    if not holder or not holder.run_id:
        return None
    before = report_holder(stored.tracking, stored.name)
    page = _page(stored, verdict, stored.runs)
    attach_report(stored.tracking, holder.run_id, without_links(page))
    if before and before in present and before != holder.run_id:
        delete_artifact(stored.tracking, before, REPORT)
    return holder


def _mark(trial: Trial, verdict: Verdict) -> str | None:
    if trial.number == verdict.winner.number:
        return f"★ winner, {_STANDINGS[verdict.standing]}"
    if trial.number in verdict.rivals("tied"):
        return "too close to tell"
    return mark_of(trial)


def _run_tags(stored: StoredSweep, verdict: Verdict, swept: list[str]) -> dict[str | None, dict[str, str | None]]:
    ordered = in_rank_order(stored.trials, stored.objectives, verdict.winner)
    most_varied = sorted(swept, key=lambda key: -len(distinct(trial.params.get(key) for trial in ordered)))
    tags = {}
    for place, trial in enumerate(ordered, 1):
        is_winner = trial.number == verdict.winner.number
        name = run_name(trial, most_varied)
        mark = _mark(trial, verdict)
        tags[trial.run_id] = place_tags(trial.number, place=place, of=len(ordered), mark=mark, is_first=is_winner)
        tags[trial.run_id][RUN_NAME_TAG] = f"★ {name}" if is_winner else name
        if trial.failure:
            tags[trial.run_id]["failure.remedy"] = remedy_among(trial, ordered)
    return tags


def _adapter_run(stored: StoredSweep, winner: Trial) -> str | None:
    """Return the run that has the winner's adapter. A program may have saved something else, or nothing."""
    holder = stored.with_adapter(winner)
    with suppress(FinesweepError):  # a server may take tags and no files
        if holder and holder.run_id and has_artifact(stored.tracking, holder.run_id, "adapter/adapter_config.json"):
            return holder.run_id
    return None


def _announce(stored: StoredSweep, verdict: Verdict) -> None:
    if stored.is_running:  # its owner says how it stands
        return
    swept = distinct(key for trial in stored.trials for key in trial.params)
    facts = filter(
        None, [summary(verdict.winner, stored.objectives, verdict.baselines), describe_params(verdict.winner.params)]
    )
    paragraphs = [
        *(f"Warning: {warning}" for warning in verdict.warnings),
        *verdict.findings(),
        " ".join([*(f"{fact}." for fact in facts), *verdict.reasons()]),
        # Without its command, which names this machine's files.
        *(f"Next step: {advice.text.removesuffix(':').removesuffix('.')}." for advice in verdict.advice[:1]),
    ]
    measured = {name for trial in stored.trials for name in trial.metrics}
    if stored.curve(verdict.winner, "train_loss"):  # which is no part of a result
        measured.add("train_loss")
    headline = verdict.headline + (", with a warning" if verdict.warnings else "")
    if stored.status and stored.status.state == "interrupted":
        headline = f"Interrupted. {headline}"
    announcement = Announcement(
        run_tags=_run_tags(stored, verdict, swept),
        views=view_tags(stored.objectives, swept, measured),
        headline=headline,
        details="\n\n".join(markdown(text[:_MOST_CHARACTERS]) for text in paragraphs),
        adapter_run=_adapter_run(stored, verdict.winner),
    )
    announce(stored.tracking, stored.name, stored.id, announcement)


def write_report(stored: StoredSweep, out: Path, reporter: Reporter) -> None:
    out = out.expanduser()
    prepare_out(out)
    for notice in stored.notices:
        reporter.notify(notice)
    try:
        runs = stored.runs
    except FinesweepError as error:
        runs = None
        reporter.notify(f"the report leaves out any replays, and is not attached to the sweep. {error}")
    verdict = verdict_of(stored) if ranked(stored.trials, stored.objectives) else None
    page = _page(stored, verdict, runs)
    try:
        write_whole(out.resolve(), page)
    except PermissionError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}") from error
    reporter.say(f"Wrote {out}")
    if runs is None:
        return
    try:
        if stored.source.is_local:
            announce_if_killed(stored.tracking, stored.store.info(stored.name))
        stored, verdict = _for_mlflow(stored, verdict)
        holder = _attach(stored, verdict)
        if not holder:
            reporter.notify("it is not attached to the sweep, which has no run in MLflow yet.")
            return
        reporter.say(f"In MLflow it is the artifact {REPORT} of trial {holder.number}")
        if verdict:
            _announce(stored, verdict)
    except FinesweepError as error:
        reporter.notify(f"the sweep in MLflow could not be brought up to date. {error}")


def _answers(stored: StoredSweep, winner: Trial) -> Sequence[Answer | Exchange]:
    if isinstance(stored, SharedSweep):
        return stored.answers(winner) if winner.shares_answers else []
    files = stored.files(winner)
    return stored.answers(winner) or (sample_answers(files) if files else [])


def _page(stored: StoredSweep, verdict: Verdict | None, runs: list[tuple[str, Trial]] | None) -> str:
    from orchestrator.report.page import Contents, render  # loads matplotlib, which takes a second

    return render(
        Contents(
            name=stored.name,
            objectives=stored.objectives,
            trials=stored.trials,
            curve=stored.curve,
            answers=_answers(stored, verdict.winner) if verdict else [],
            runs=runs,
            verdict=verdict,
            eval_results=stored.eval_results(verdict.winner) if verdict else [],
            status=stored.status,
        )
    )


def publish_verdict(stored: StoredSweep, reporter: Reporter) -> Verdict | None:
    """Return the verdict after new results, and send it to MLflow with the report."""
    if not any(stored.objectives[0].name in trial.metrics for trial in ranked(stored.trials, stored.objectives)):
        return None
    verdict = verdict_of(stored)
    try:
        published, published_verdict = _for_mlflow(stored, verdict)
        assert published_verdict
        try:
            _attach(published, published_verdict)
        finally:  # a server may take tags and no files
            _announce(published, published_verdict)
    except FinesweepError as error:
        reporter.notify(f"the sweep in MLflow could not be brought up to date. {error}")
    return verdict
