"""The winners of several sweeps, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.errors import InputError
from orchestrator.metrics.table import format_score
from orchestrator.results.evidence import Evidence
from orchestrator.results.ranking import costs
from orchestrator.results.significance import Lead, leads
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.space import distinct


@dataclass(frozen=True)
class Winners:
    sweeps: Sequence[StoredSweep]
    """From the best down, as far as they have an objective in common."""
    obstacle: str | None
    """Why their scores cannot be compared."""
    leads: Sequence[Lead] = ()
    """The first one's over each of the others."""

    @property
    def metric(self) -> str:
        return self.sweeps[0].objectives[0].name

    def sentences(self) -> list[str]:
        if self.obstacle:
            found = [f"These scores cannot be compared: {self.obstacle}. `finesweep evaluate` scores each on one file."]
        else:
            others = zip(self.sweeps[1:], self.leads, strict=True)
            found = [lead.describe(self.metric, rival=f"The sweep {other.name}") for other, lead in others]
        return found + distinct(notice for stored in self.sweeps for notice in stored.notices)

    def public(self) -> dict[str, Any]:
        """Return it as `compare --json` prints it for several sweeps."""
        winners = [(stored.name, stored.winner()) for stored in self.sweeps]
        return {
            "sweeps": [
                {"name": name, "trial": trial.number, "params": trial.params, "metrics": trial.public_metrics()}
                for name, trial in winners
            ],
            "comparable": not self.obstacle,
            "reasons": self.sentences(),
            "leads": [
                lead.public() | {"rival": other.name} for other, lead in zip(self.sweeps[1:], self.leads, strict=False)
            ],
        }


def _obstacle(first: StoredSweep, other: StoredSweep) -> str | None:
    objective = first.objectives[0]
    one, another = first.winner(), other.winner()
    for stored, trial in ((first, one), (other, another)):
        if objective.name not in trial.metrics:
            return f"{stored.name} has no {objective.name}"
    if objective != other.objectives[0]:
        return f"{first.name} and {other.name} have different objectives"
    if first.metric_revisions.get(objective.name) != other.metric_revisions.get(objective.name):
        return f"{first.name} and {other.name} were scored by different versions of {objective.name}"
    if objective.metric.needs == "judge" and first.judge != other.judge:
        return f"{first.name} and {other.name} have different judges"
    if objective.metric.is_resource:
        return None if one.hardware == another.hardware else f"{first.name} and {other.name} ran on different hardware"
    if one.observed or another.observed:
        return _programs_obstacle(first, other)
    if objective.metric.source == "retain":
        digests = {first.retain_digest, other.retain_digest}
    else:
        digests = {first.held_out_digest, other.held_out_digest}
    if None in digests or objective.metric.source == "reported":
        return f"it is not known that {first.name} and {other.name} were scored on the same examples"
    if len(digests) > 1:
        return f"{first.name} and {other.name} were scored on different examples"
    if objective.metric.is_generated:
        if one.config.generation.examples != another.config.generation.examples:
            return f"{first.name} and {other.name} answered different numbers of examples"
    elif objective.name != "eval_bits_per_byte" and not _have_the_same_tokens(first, other):
        return f"{first.name} and {other.name} tokenize or cut the examples differently"
    return None


def _programs_obstacle(first: StoredSweep, other: StoredSweep) -> str | None:
    """A program chooses its own held-out examples, so only its Trainer can show which they are."""
    winners = [first.winner(), other.winner()]
    digests = {trial.observed.held_out if trial.observed else "" for trial in winners}
    if "" in digests:
        return f"it is not known that {first.name} and {other.name} were scored on the same examples"
    if len(digests) > 1:
        return f"{first.name} and {other.name} were scored on different examples, or tokenize them differently"
    if winners[0].config.generation.examples != winners[1].config.generation.examples:
        return f"{first.name} and {other.name} answered different numbers of examples"
    return None


def _have_the_same_tokens(first: StoredSweep, other: StoredSweep) -> bool:
    one, another = first.winner(), other.winner()
    if one.config.data.eval_cutoff != another.config.data.eval_cutoff:
        return False
    if one.fingerprint and another.fingerprint:
        return one.fingerprint.held_out == another.fingerprint.held_out
    return one.config.model.name == another.config.model.name and first.made_in_format == other.made_in_format


def compare_winners(sweeps: Sequence[StoredSweep]) -> Winners:
    if len({stored.name for stored in sweeps}) < len(sweeps):
        raise InputError("name each sweep once")
    objective = sweeps[0].objectives[0]
    ordered = sorted(sweeps, key=lambda stored: costs(stored.winner(), [objective]))
    obstacle = next(filter(None, (_obstacle(sweeps[0], other) for other in sweeps[1:])), None)
    if obstacle:
        return Winners(ordered, obstacle)
    evidence = [Evidence(stored) for stored in ordered]
    first, *rivals = (each.winner() for each in evidence)
    tried = sum(each.tried for each in evidence)
    return Winners(ordered, None, [leads(first, [rival], objective, tried)[0] for rival in rivals])


@dataclass(frozen=True)
class Gain:
    """How a sweep did against the one that it follows on from."""

    text: str
    is_worthwhile: bool
    """It is ahead by more than luck with the held-out examples, or that cannot be tested."""


def gain_over_parent(stored: StoredSweep) -> Gain | None:
    parent = stored.parent()
    if not parent or not any(trial.state == "complete" for trial in parent.trials):
        return None
    found = compare_winners([parent, stored])
    if found.obstacle:
        return Gain(f"It cannot be compared with {parent.name}, since {found.obstacle}.", is_worthwhile=True)
    name = found.metric
    before, now = (format_score(name, each.winner().metrics[name]) for each in (parent, stored))
    change = f"Against the sweep {parent.name}, {name} went from {before} to {now}"
    if found.leads[0].standing == "tied":
        return Gain(f"{change}, which may be luck.", is_worthwhile=False)
    if found.leads[0].sample_margin is None:
        return Gain(f"{change}, which could not be tested against luck.", is_worthwhile=found.sweeps[0] is stored)
    if found.sweeps[0] is parent:
        return Gain(f"{change}, which is worse. Keep the adapter of {parent.name}.", is_worthwhile=False)
    return Gain(f"{change}, which is better.", is_worthwhile=True)
