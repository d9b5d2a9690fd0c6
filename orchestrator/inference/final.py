"""`final`: the spec that trains a sweep's winning settings once more, as a sweep of one trial."""

from engine.errors import InputError
from orchestrator.base.reporter import Reporter
from orchestrator.results.stored import FINAL_SUFFIX, StoredSweep
from orchestrator.runners.interface import Finalizing
from orchestrator.runners.kinds import kind_of
from orchestrator.spec.loading import read_changes
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.schema import FinalOf, Origin, Spec


def final_spec(stored: StoredSweep, number: int | None, overrides: Overrides, device: str, reporter: Reporter) -> Spec:
    trial = stored.chosen(number)
    for notice in stored.notices:
        reporter.notify(notice)
    refusal = "`final` trains once, and searches nothing"
    given = read_changes(overrides, lambda key: refusal if key.startswith(("space.", "search.")) else None)
    if trial.state == "failed":
        raise InputError(f"trial {trial.number} failed, so there is nothing to train on more data")
    stored.refuse_unasked_code(trial, given)
    tracking = {}
    if stored.tracking.address:
        tracking["tracking.uri"] = stored.tracking.uri
    experiment = stored.experiment_name()
    if experiment != stored.name:
        tracking["tracking.experiment"] = experiment + FINAL_SUFFIX
    name = stored.name.encode()[: 200 - len(FINAL_SUFFIX)].decode(errors="ignore") + FINAL_SUFFIX
    finalizing = Finalizing(
        stored=stored, trial=trial, name=name, given=given, tracking=tracking, device=device, reporter=reporter
    )
    spec = kind_of(trial.config).final(finalizing)
    return spec.model_copy(update={"origin": Origin(final_of=FinalOf(stored.name, trial.params))})
