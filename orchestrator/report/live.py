"""What MLflow shows of a sweep until it has a verdict: how far it is, and what is running, waiting and leading."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from engine.errors import FinesweepError
from orchestrator.base.reporter import Reporter
from orchestrator.report.progress import SweepProgress
from orchestrator.results.commands import command_line, near
from orchestrator.results.ranking import in_rank_order
from orchestrator.store.ledger import read_trials
from orchestrator.store.recorder import markdown
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.status import SILENCE_MINUTES, SweepStatus, read_status
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles
from orchestrator.tracking.connection import Tracking
from orchestrator.tracking.experiments import Announcement, announce, close_abandoned_runs, status_of
from orchestrator.tracking.server import DEFAULT_ADDRESS
from orchestrator.tracking.views import USUAL_METRICS, page_of, place_tags, view_tags

# Only this many complete trials, and this many others, are given a place. So the running ones stay on the first
# screen, and a new leader costs a few requests however many trials there are.
_PLACES = 10


def mark_of(trial: Trial) -> str | None:
    """Return how a trial stands that has no result."""
    if trial.state in ("pruned", "paused"):
        return f"{trial.state} at step {trial.metrics.get('steps', 0):.0f}"
    return trial.state if trial.state in ("failed", "interrupted") else None


def _plain_markdown(text: str) -> str:
    """Escape all but the underscores of a metric's name, since MLflow's list of experiments shows the source."""
    return markdown(text).replace("\\_", "_")


def _live_mark(trial: Trial, status: SweepStatus) -> str | None:
    mark = mark_of(trial)
    if trial.number in status.running:
        mark = f"running, {status.running[trial.number]}"
    elif trial.number in status.waiting:
        mark = "waiting"
    elif trial.state == "running" and not status.is_running:
        mark = "interrupted"
    if status.leader and status.leader.number == trial.number:
        return f"★ leading, {mark}" if mark else "★ leading"
    return mark


def _description(status: SweepStatus) -> tuple[str, str]:
    """Return its first line, which is all that shows until it is unfolded, and the rest."""
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(status.time))
    if status.is_running:
        opening = f"Running as of {when}"
        remark = (
            "The share and the time are estimates. A running sweep renews this text at least once a minute. If it is "
            f"over {SILENCE_MINUTES} minutes old, the sweep has been killed or has lost this server. Press "
            "**Override saved view** before you reload this page, or MLflow drops the columns."
        )
    elif status.state == "interrupted":
        opening = f"Interrupted on {when}"
        remark = "`finesweep run` resumes it."
    else:
        opening = f"Ended on {when}"
        remark = "" if status.leader else "No trial has a score to rank by."
    headline = ": ".join(filter(None, [opening, _plain_markdown(status.summary())]))
    return headline, f"{status.counts()}. {remark}".strip()


def _announcement(store: Store, info: SweepInfo, trials: Sequence[Trial], status: SweepStatus) -> Announcement:
    leader = next((trial for trial in trials if status.leader and trial.number == status.leader.number), None)
    ordered = in_rank_order(trials, info.objectives, leader)
    complete = [trial for trial in ordered if trial.state == "complete"]
    others = [trial for trial in ordered if trial.state != "complete"]
    placed = {trial.number for trial in (*complete[:_PLACES], *others[:_PLACES])}
    run_tags = {}
    for place, trial in enumerate(ordered, 1):
        run_id = TrialFiles(store.trial(info.name, trial.number)).cursor().run_id
        shown = place if trial.number in placed or trial.number in status.running else None
        run_tags[run_id] = place_tags(
            trial.number, place=shown, of=len(ordered), mark=_live_mark(trial, status), is_first=trial is leader
        )

    measured = {name for trial in trials for name in list(trial.metrics)}
    if info.data_digest:
        measured |= USUAL_METRICS
    elif status.is_running:  # a page that is opened now keeps its charts, and nearly every program logs this
        measured.add("train_loss")
    headline, details = _description(status)
    return Announcement(
        run_tags=run_tags,
        views=view_tags(info.objectives, info.swept, measured),
        headline=headline,
        details=details,
        status=status,
    )


class LiveSweep:
    """The `Announcer` of a sweep's writer."""

    def __init__(self, tracking: Tracking, info: SweepInfo, progress: SweepProgress, reporter: Reporter) -> None:
        self.sweep_id = info.id
        self._tracking = tracking
        self._info = info
        self._progress = progress
        self._reporter = reporter

    def announcement(self) -> Announcement:
        status = self._progress.status()
        return _announcement(self._tracking.store, self._info, list(self._progress.trials), status)

    def on_experiment(self, experiment: Any) -> None:
        self._reporter.say(_directions(self._tracking, experiment))


def _directions(tracking: Tracking, experiment: Any) -> str:
    if tracking.backend == "server":
        return f"Follow it in MLflow: {tracking.address}{page_of(experiment)}"
    if tracking.backend != "database":  # such a service has its pages at another address
        return f"Follow it in MLflow: the experiment {experiment.name!r} at {tracking.address}"
    command = command_line("ui", "", near(tracking.store.root))
    if tracking.address:
        command = shlex.join(["mlflow", "server", "--backend-store-uri", tracking.address])
    return f"To follow it in MLflow, run `{command}` and open {DEFAULT_ADDRESS}{page_of(experiment)}"


@contextmanager
def until_the_end(progress: SweepProgress) -> Iterator[None]:
    """Settle the status on the way out, so that the writer's last pass sends it."""
    try:
        yield
    except BaseException:
        progress.close("interrupted")
        raise
    progress.close("ended")


def announce_if_killed(tracking: Tracking, info: SweepInfo) -> None:
    """Tell MLflow that a sweep of this store no longer runs, if its owner could not."""
    status = read_status(tracking.store, info.name)
    if not status or status.is_running:
        return
    shown = status_of(tracking, info.name, info.id)
    # If MLflow has later news, this store is a copy, and the sweep runs on in the original.
    if not shown or not shown.is_running or shown.time > status.time:
        return
    close_abandoned_runs(tracking, info.name, info.id)
    trials = read_trials(tracking.store, info.name)
    announce(tracking, info.name, info.id, _announcement(tracking.store, info, trials, status))


def announce_killed_sweeps(store: Store) -> None:
    """Do so for each sweep in the store's own MLflow database."""
    for name in store.names():
        with suppress(FinesweepError):  # the store may be read-only, or the sweep just removed
            info = store.info(name)
            status = read_status(store, name)
            if not info.tracking_uri and status and status.state == "interrupted":
                announce_if_killed(Tracking(store, None, info.experiment), info)
