"""Trials that the ledger has lost, or that a restored copy of it is too old to know, from their journals."""

from collections.abc import Sequence

from engine.facts import Counts
from engine.scores import cost
from orchestrator.spec.schema import Objective, followed
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from orchestrator.store.tags import trial_of
from orchestrator.store.trial_files import TrialFiles


def with_journals(known: list[Trial], store: Store, name: str) -> list[Trial]:
    """In trial order. A journal ends after the ledger has been told, so one that is ahead of it is right."""
    trials, info = {trial.number: trial for trial in known}, store.find(name)
    for folder in store.sweep(name).glob("trials/[0-9]*"):
        own = trials.get(int(folder.name)) if folder.name.isdigit() else None
        if own and own.finished:
            continue
        found = _from_journal(TrialFiles(folder), info.objectives if info else ())
        if found and (found.finished or not own or len(found.rungs) > len(own.rungs)):
            trials[found.number] = found
    return [trials[number] for number in sorted(trials)]


def _from_journal(files: TrialFiles, objectives: Sequence[Objective]) -> Trial | None:
    events = [event for event, _ in files.journal.events()]
    if not (tags := {key: value for event in events for key, value in event.tags.items()}):
        return None
    trial = trial_of(tags)
    curve = followed(objectives, [trial.config.train.loss])
    trial.evaluations = {e.step: cost(e.metrics, curve) for e in events if curve in e.metrics and not e.status}
    if "data.examples" in tags:
        trial.counts = Counts.model_validate({k.removeprefix("data."): v for k, v in tags.items() if "data." in k})
        trial.total_steps = trial.config.train.total_steps(trial.counts.examples)
    return trial
