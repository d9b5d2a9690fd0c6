"""Whether the scores of a command's trials measure the same thing."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.errors import InputError
from orchestrator.runners.command.effect import LENGTH_NAME, differing_keys, name_of
from orchestrator.runners.command.inputs import RecordedInputs
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import TrialFiles

_LOSS = re.compile(r"(?i)(.*[_/ -])?(loss|perplexity|ppl)")
# These are part of the loss's formula, under the names of transformers, TRL, LLaMA-Factory, Axolotl and ms-swift.
_SCALE_NAME = re.compile(
    r"(dpo_)?label_smoothing(_factor)?|(dpo|pref|rl|kto|orpo|cpo|simpo)_(beta|gamma|alpha)|rpo_alpha|pref_(loss|ftx)"
    r"|(dpo_)?loss_type|(kto_)?(desirable|undesirable|chosen|rejected)_weight|router_aux_loss_coef|focal_(gamma|alpha)"
)
_OTHER_OBJECTIVE = (
    "Rank by a metric that does not depend on it, such as an accuracy, or give it one value. If your program's "
    "score does not depend on it, pass --set command.check_comparable=false"
)
_MOST_CHANGES_NAMED = 5


def _loss_objective(spec: Spec) -> str | None:
    if not spec.command.check_comparable:
        return None
    return next((one.name for one in spec.search.objectives if _LOSS.fullmatch(one.name)), None)


def check_space(spec: Spec) -> list[str]:
    """Refuse a swept key that is known to change the scale of the objective. Return notices for those that may."""
    loss = _loss_objective(spec)
    notices = []
    for key in spec.space.keys if loss else ():
        name = name_of(key)
        if _SCALE_NAME.fullmatch(name):
            raise InputError(
                f"space.{key}: {loss} does not compare across {name}, which is part of the loss. {_OTHER_OBJECTIVE}"
            )
        if name == "beta":
            notices.append(f"{loss} does not compare across {name}, if that is a preference loss's beta")
        elif LENGTH_NAME.fullmatch(name):
            notices.append(f"{loss} does not compare across {name}, if that also cuts or drops held-out examples")
    return notices


def check_trainer(spec: Spec, trial: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    """Refuse a trial whose Trainer shows that its loss would not compare. Yield a notice where it may not."""
    loss = _loss_objective(spec)
    ours = trial.observed
    if not ours or not spec.command.check_comparable:
        return
    first = spec.search.objectives[0]
    is_held_out = first.name.startswith("eval") or first.scored_as.is_generated
    for other in trials:
        theirs = other.observed
        if not theirs or other.failure:
            continue
        keys = [key for key in differing_keys(trial, other) if key in spec.space.keys]
        for key in keys:
            if loss and name_of(key) == "beta" and ours.swept.get(key) != theirs.swept.get(key):
                raise InputError(
                    f"the sweep has stopped, since {loss} does not compare across beta, which is part of the "
                    f"Trainer's loss. {_OTHER_OBJECTIVE}"
                )
        counts = (theirs.held_out_tokens, ours.held_out_tokens)
        if ours.held_out and theirs.held_out:
            is_same = ours.held_out == theirs.held_out
        else:
            is_same = 0 in counts or counts[0] == counts[1]
        if not is_held_out or is_same:
            continue
        lengths = [name_of(key) for key in keys if LENGTH_NAME.fullmatch(name_of(key))]
        if lengths and loss:
            raise InputError(
                f"the sweep has stopped, since {loss} does not compare across {lengths[0]}: it changes the held-out "
                f"tokens that trials {other.number} and {trial.number} are scored on. {_OTHER_OBJECTIVE}"
            )
        if not lengths:
            yield (
                f"The trials are not all scored on the same held-out tokens, so their {first.name} may differ for "
                "that reason alone. Seed the program's split, and sweep nothing that changes its held-out data"
            )


def has_results(trial: Trial) -> bool:
    return bool(trial.rungs) or trial.state in ("complete", "pruned")


def edits_since(spec: Spec, trials: Sequence[Trial], trials_folder: Path) -> str | None:
    """Say which of the files and variables that these trials ran with have changed since, if any have."""
    if not spec.command.check_comparable:
        return None
    for trial in trials:
        recorded = RecordedInputs.read(TrialFiles(trials_folder / str(trial.number)))
        changes = recorded.changes(spec.command) if recorded else []
        if changes:
            named = ", ".join(changes[:_MOST_CHANGES_NAMED])
            if len(changes) > _MOST_CHANGES_NAMED:
                named += f" and {len(changes) - _MOST_CHANGES_NAMED} more"
            return (
                f"{named} {'has' if len(changes) == 1 else 'have'} changed since trial {trial.number} ran. If that "
                "changes no score, pass --set command.check_comparable=false"
            )
    return None
