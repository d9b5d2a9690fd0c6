"""Putting a sweep's ranking and verdict where MLflow's UI shows them."""

import hashlib
from typing import Any

from orchestrator.report.ranking import in_rank_order
from orchestrator.report.summary import summary
from orchestrator.report.text import describe_params
from orchestrator.report.verdict import Verdict
from orchestrator.spec.space import distinct
from orchestrator.sweep.events import markdown
from orchestrator.sweep.stored import StoredSweep
from orchestrator.tracking.runs import SWEEP_TAG, active_runs
from orchestrator.tracking.views import RANK_TAG, VERDICT_TAG, page_of, view_tags

_DESCRIPTION, _OUR_DESCRIPTION = "mlflow.note.content", "finesweep.description"
_MOST_CHARACTERS = 1000


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _description(stored: StoredSweep, verdict: Verdict, experiment: Any) -> str:
    """The list of experiments shows its start as plain text, so that has no markup."""
    facts = filter(None, [summary(verdict.winner, stored.objectives), describe_params(verdict.winner.params)])
    details = markdown(" ".join([*(f"{fact}." for fact in facts), *verdict.reasons()])[:_MOST_CHARACTERS])
    return f"{verdict.headline}. [Open the ranking]({page_of(experiment).removeprefix('/')})\n\n{details}"


def announce(stored: StoredSweep, verdict: Verdict) -> None:
    """Leaves alone a description that someone has edited, and an experiment that a newer sweep has taken over."""
    ordered = in_rank_order(stored.trials, stored.objectives)
    marks = dict.fromkeys(verdict.rivals("tied"), "tied") | {verdict.winner.number: f"★ winner, {verdict.standing}"}
    wanted = {
        trial.run_id: {RANK_TAG: f"{place:0{len(str(len(ordered)))}}", VERDICT_TAG: marks.get(trial.number)}
        for place, trial in enumerate(ordered, 1)
    }
    with stored.tracking.errors():
        client = stored.tracking.client
        experiment = client.get_experiment_by_name(stored.name)
        if (
            not experiment
            or experiment.lifecycle_stage != "active"
            or stored.id not in experiment.tags.get(SWEEP_TAG, "")
        ):
            return
        for run in list(active_runs(stored.tracking, stored.name)):
            for key in (RANK_TAG, VERDICT_TAG):
                value = wanted.get(run.info.run_id, {}).get(key)
                if value and value != run.data.tags.get(key):
                    client.set_tag(run.info.run_id, key, value)
                elif not value and key in run.data.tags and "sweep.id" in run.data.tags:
                    client.delete_tag(run.info.run_id, key)
        swept = distinct(key for trial in stored.trials for key in trial.params)
        tags = view_tags(stored.objectives, swept, ranked=all(trial.finished for trial in ordered))
        before = experiment.tags.get(_DESCRIPTION)
        if not before or _digest(before) == experiment.tags.get(_OUR_DESCRIPTION):
            text = _description(stored, verdict, experiment)
            tags |= {_DESCRIPTION: text, _OUR_DESCRIPTION: _digest(text)}
        for key, text in tags.items():
            if text != experiment.tags.get(key):
                client.set_experiment_tag(experiment.experiment_id, key, text)
