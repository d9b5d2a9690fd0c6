"""Candidates side by side, and the comparison of trials by the rows that their sweeps have stored."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from engine.data.wording import Wording
from engine.errors import FinesweepError, InputError
from engine.units import counted
from orchestrator.metrics.bootstrap import Interval
from orchestrator.metrics.table import format_score
from orchestrator.results.changes import Changes, find_changes
from orchestrator.results.evidence import Evidence
from orchestrator.results.ranking import costs
from orchestrator.results.significance import Lead, leads
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.space import distinct
from orchestrator.store.records import Trial

Kind = Literal["sweep", "trial", "adapter", "model", "answers"]


@dataclass(frozen=True, eq=False)
class SweepTrial:
    """A sweep's winner, or its trial with this number."""

    stored: StoredSweep
    number: int | None = None

    @property
    def name(self) -> str:
        return self.stored.name if self.number is None else f"{self.stored.name}:{self.number}"

    @property
    def kind(self) -> Kind:
        return "sweep" if self.number is None else "trial"

    @cached_property
    def trial(self) -> Trial:
        return self.stored.chosen(self.number)


@dataclass(frozen=True)
class Entry:
    """How one candidate did."""

    name: str
    kind: Kind
    metrics: Mapping[str, float | None]
    trial: Trial | None = None
    interval: Interval | None = None
    """The interval of the metric that ranks."""
    trained_on: int | None = None
    """How many of the rows it is known to have trained on. None where finding none proves nothing."""
    unanswered: int = 0
    """How many of the other rows it has no answer or score for."""

    def public(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "trial": self.trial.number if self.trial else None,
            "params": self.trial.params if self.trial else {},
            "metrics": dict(self.metrics),
            "interval": list(self.interval) if self.interval else None,
            "trained_on": self.trained_on,
            "unanswered": self.unanswered,
        }


@dataclass(frozen=True)
class Comparison:
    entries: Sequence[Entry]
    """From the best down, as far as they have a metric in common."""
    shown: Sequence[str]
    """The metrics to show. The first ranks."""
    source: str
    """What the rows are from."""
    obstacle: str | None = None
    """Why the scores cannot be compared."""
    leads: Sequence[Lead] = ()
    """The best candidate's lead over each of the others."""
    changes: Sequence[Changes] = ()
    """What the candidate that was named first does differently from each of the others."""
    rows: int | None = None
    left_out: Mapping[str, int] = field(default_factory=lambda: {"trained_on": 0, "unanswered": 0})
    notices: Sequence[str] = ()

    @property
    def metric(self) -> str:
        return self.shown[0]

    @property
    def headline(self) -> str:
        best, *others = self.entries
        if self.obstacle:
            return "These scores cannot be compared"
        if not others:
            return f"{best.name} has {self.metric} {format_score(self.metric, best.metrics[self.metric])}"
        tied = [other.name for other, lead in zip(others, self.leads, strict=True) if lead.standing == "tied"]
        if tied:
            return f"{best.name} cannot be told from {' or '.join(tied)}"
        if any(lead.sample_margin is None for lead in self.leads):
            return f"{best.name} is ahead, which could not be tested against luck"
        return f"{best.name} is ahead by more than luck with the rows"

    @property
    def scope(self) -> str:
        if self.rows is None:
            return f"Scored on {self.source}."
        return f"Scored on {counted(self.rows, 'row')} of {self.source}."

    def sentences(self) -> list[str]:
        if self.obstacle:
            found = [f"These scores cannot be compared: {self.obstacle}. --data FILE scores all of them on one file."]
        else:
            others = zip(self.entries[1:], self.leads, strict=True)
            found = [lead.describe(self.metric, rival=_called(other)) for other, lead in others]
        return [*found, *self.notices]

    def scores_of(self, name: str) -> dict[str, float]:
        """Return what `--require` can ask of a candidate. `lead_low` is its lead less what luck could give."""
        place = [entry.name for entry in self.entries].index(name)
        scores = {metric: value for metric, value in self.entries[place].metrics.items() if value is not None}
        over_rivals = list(self.leads)
        if place and self.leads:
            over_rivals = [replace(self.leads[place - 1], size=-self.leads[place - 1].size)]
        scores["lead"] = min((lead.size for lead in over_rivals), default=math.nan)
        scores["lead_low"] = math.nan
        if over_rivals and all(lead.sample_margin is not None or lead.standing == "clear" for lead in over_rivals):
            scores["lead_low"] = min(lead.size - lead.margin for lead in over_rivals)
        return scores

    def public(self) -> dict[str, Any]:
        """Return it as `compare --json` prints it for several candidates."""
        others = zip(self.entries[1:], self.leads, strict=False)
        return {
            "sweeps": [entry.public() for entry in self.entries],
            "comparable": not self.obstacle,
            "reasons": self.sentences(),
            "leads": [lead.public() | {"rival": other.name} for other, lead in others],
            "metric": self.metric,
            "source": self.source,
            "rows": self.rows,
            "left_out": dict(self.left_out),
            "changes": [one.public() for one in self.changes],
        }


def _called(entry: Entry) -> str:
    return f"The sweep {entry.name}" if entry.kind == "sweep" else entry.name


def _held_out_digests(stored: StoredSweep) -> set[str | None]:
    """Return the held-out digest under each of the sweep's prompts. All of them stand for the same records."""
    return {stored.held_out_digest, *stored.source.identity.reworded_digests.values()}


def _obstacle(first: SweepTrial, other: SweepTrial) -> str | None:
    objective = first.stored.objectives[0]
    both = f"{first.name} and {other.name}"
    one, another = first.trial, other.trial
    for each in (first, other):
        if objective.name not in each.trial.metrics:
            return f"{each.name} has no {objective.name}"
    if objective != other.stored.objectives[0]:
        return f"{both} have different objectives"
    if first.stored.metric_revisions.get(objective.name) != other.stored.metric_revisions.get(objective.name):
        return f"{both} were scored by different versions of {objective.name}"
    if objective.metric.needs == "judge" and first.stored.judge != other.stored.judge:
        return f"{both} have different judges"
    if objective.metric.is_resource:
        return None if one.hardware == another.hardware else f"{both} ran on different hardware"
    if one.observed or another.observed:
        return _programs_obstacle(one, another, both)
    if objective.metric.source == "retain":
        own, theirs = {first.stored.retain_digest}, {other.stored.retain_digest}
    else:
        own, theirs = _held_out_digests(first.stored), _held_out_digests(other.stored)
    if None in own | theirs or objective.metric.source == "reported":
        return f"it is not known that {both} were scored on the same examples"
    if own.isdisjoint(theirs):
        return f"{both} were scored on different examples"
    if objective.metric.is_generated:
        if one.config.generation.examples != another.config.generation.examples:
            return f"{both} answered different numbers of examples"
    elif objective.name != "eval_bits_per_byte" and not _have_the_same_tokens(first, other):
        return f"{both} tokenize or cut the examples differently"
    return None


def _programs_obstacle(one: Trial, another: Trial, both: str) -> str | None:
    """Return why two commands' scores cannot be compared. Only a Trainer shows which examples a program held out."""
    digests = {trial.observed.held_out if trial.observed else "" for trial in (one, another)}
    if "" in digests:
        return f"it is not known that {both} were scored on the same examples"
    if len(digests) > 1:
        return f"{both} were scored on different examples, or tokenize them differently"
    answered = {trial.config.generation.examples or trial.default_answers for trial in (one, another) if trial.trained}
    if len(answered) > 1:
        return f"{both} answered different numbers of examples"
    return None


def _have_the_same_tokens(first: SweepTrial, other: SweepTrial) -> bool:
    one, another = first.trial, other.trial
    if one.config.data.eval_cutoff != another.config.data.eval_cutoff:
        return False
    if one.fingerprint and another.fingerprint and Wording.of(one.config.data) == Wording.of(another.config.data):
        return one.fingerprint.held_out == another.fingerprint.held_out
    # Under two prompts only the answers' tokens are the same, which no fingerprint shows.
    models = [(trial.config.model.name, trial.config.model.chat_template) for trial in (one, another)]
    return models[0] == models[1] and first.stored.made_in_format == other.stored.made_in_format


def compare_stored(candidates: Sequence[SweepTrial]) -> Comparison:
    """Compare trials by the first one's objective, as their sweeps scored it. No model is loaded."""
    for one in candidates:
        if one.trial.state != "complete":
            raise InputError(f"{one.name} is {one.trial.state}, so it has no result")
    objective = candidates[0].stored.objectives[0]
    ordered = sorted(candidates, key=lambda one: costs(one.trial, [objective]))
    objectives = (other.name for one in candidates for other in one.stored.objectives)
    found = Comparison(
        entries=[Entry(one.name, one.kind, one.trial.public_metrics(), one.trial) for one in ordered],
        shown=distinct([*objectives, "eval_loss", "steps"]),
        source="the held-out data",
        obstacle=next(filter(None, (_obstacle(candidates[0], other) for other in candidates[1:])), None),
        notices=distinct(notice for one in candidates for notice in one.stored.notices),
    )
    if found.obstacle:
        return found
    evidence = {one.stored.id: Evidence(one.stored) for one in ordered}
    first, *rivals = (
        evidence[one.stored.id].winner() if one.number is None else evidence[one.stored.id].alone(one.trial)
        for one in ordered
    )
    tried = sum(each.tried for each in evidence.values())
    return replace(found, leads=[leads(first, [rival], objective, tried)[0] for rival in rivals])


def with_stored_changes(found: Comparison, candidates: Sequence[SweepTrial]) -> Comparison:
    """Add the rows that were fixed and broken, where the sweeps have kept the answers that ranked them."""
    first, *others = candidates
    if found.obstacle:
        return found
    with suppress(FinesweepError):  # a server's files may be out of reach
        metric = next((one for one in first.stored.trusted_metrics(lambda _: None) if one.name == found.metric), None)
        own, *theirs = (one.stored.answers(one.trial) if metric else [] for one in candidates)
        if metric and own and all(len(answers) == len(own) for answers in theirs):
            rivals = zip(others, theirs, strict=True)
            changes = [find_changes(metric, first.name, own, other.name, answers) for other, answers in rivals]
            return replace(found, changes=changes, rows=len({one.conversation or one.prompt for one in own}))
    return found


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
    found = compare_stored([SweepTrial(parent), SweepTrial(stored)])
    if found.obstacle:
        return Gain(f"It cannot be compared with {parent.name}, since {found.obstacle}.", is_worthwhile=True)
    name = found.metric
    is_ahead = found.entries[0].name == stored.name
    before, now = (format_score(name, each.winner().metrics[name]) for each in (parent, stored))
    change = f"Against the sweep {parent.name}, {name} went from {before} to {now}"
    if found.leads[0].standing == "tied":
        return Gain(f"{change}, which may be luck.", is_worthwhile=False)
    if found.leads[0].sample_margin is None:
        return Gain(f"{change}, which could not be tested against luck.", is_worthwhile=is_ahead)
    if not is_ahead:
        return Gain(f"{change}, which is worse. Keep the adapter of {parent.name}.", is_worthwhile=False)
    return Gain(f"{change}, which is better.", is_worthwhile=True)
