"""Whether a winner's lead over each rival survives the held-out sample and the seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median, stdev
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from engine.scores import Statistic
from orchestrator.metrics.bootstrap import FEWEST_RESAMPLES, resample
from orchestrator.metrics.table import Metric
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial

FEWEST_GROUPS = 5
Standing = Literal["clear", "tied", "unconfirmed"]


@dataclass(frozen=True)
class Lead:
    """How far the winner is ahead of one rival. A margin is the lead that this noise could explain."""

    rival: int
    size: float
    sample_margin: float | None
    seed_margin: float | None
    seeds: int
    """How many both ran under. With one, `seed_margin` is borrowed from other rivals."""

    @property
    def margin(self) -> float:
        return math.hypot(self.sample_margin or 0, self.seed_margin or 0)

    @property
    def explained_by(self) -> str | None:
        if self.sample_margin and self.size <= self.sample_margin:
            return "the held-out examples"
        if self.seeds == 1:
            if self.sample_margin == 0 == self.size:
                return "the held-out examples"
            return None
        if self.size <= (self.seed_margin or 0):
            return "the seeds"
        if self.size <= self.margin:
            return "the examples and the seeds"
        return None

    @property
    def standing(self) -> Standing:
        if self.explained_by:
            return "tied"
        tested = self.sample_margin is not None and self.seed_margin is not None
        return "clear" if tested and self.size > self.margin else "unconfirmed"

    def describe(self, metric: str, rival: str | None = None) -> str:
        """Say it in words. `rival` names the other, if it is not a trial of the same sweep."""
        who = rival or f"Trial {self.rival}"
        seeds = f", over {self.seeds} seeds" if self.seeds > 1 else ""
        if self.size < 0:
            return f"{who} is better by {-self.size:.3g} in {metric}{seeds}."
        gap = f"{who} is {self.size:.3g} behind in {metric}{seeds}"
        if self.size == 0:
            return f"{who} has the same {metric}{seeds}."
        if self.explained_by:
            return f"{gap}, but luck with {self.explained_by} alone could give a gap of up to {self.margin:.3g}."
        if self.standing == "clear":
            return f"{gap}. Luck would give a gap of at most {self.margin:.3g}."
        if self.sample_margin:
            return f"{gap}. That is more than luck with the held-out examples, but each was trained only once."
        if self.seeds > 1:
            return f"{gap}. That is more than luck with the seeds."
        return f"{gap}."


def standing_of(leads: Sequence[Lead]) -> Standing:
    found = {lead.standing for lead in leads}
    if "tied" in found:
        return "tied"
    return "clear" if found == {"clear"} else "unconfirmed"


@dataclass(frozen=True)
class Standings:
    """A sweep's winner, and its lead over each rival."""

    winner: Trial
    metric: str
    leads: Sequence[Lead] = ()
    """From the runner-up down."""

    @property
    def standing(self) -> Standing:
        return standing_of(self.leads)

    def rivals(self, standing: Standing) -> list[int]:
        return [lead.rival for lead in self.leads if lead.standing == standing]


# Under the promised 5%, since a bootstrap of few or skewed examples is a little too sure.
_RISK = 0.04


@dataclass(frozen=True, eq=False)
class Run:
    """One training of a setting."""

    score: float
    statistic: Statistic | None = None
    """The score on a resample of its rows. None if they were not kept."""
    groups: Sequence[str] = ()


@dataclass(frozen=True)
class Contender:
    """A setting's runs, by seed."""

    number: int
    searched: Mapping[int, Run]
    replayed: Mapping[int, Run] = field(default_factory=dict)

    @property
    def runs(self) -> list[Run]:
        return [*self.searched.values(), *self.replayed.values()]


def _pairs(winner: Contender, rival: Contender) -> list[tuple[Run, Run]]:
    """Return the pairs of runs under equal seeds.

    The search's only seed is left out: the winner was chosen for its luck with that one.
    """
    own = {**winner.replayed, **winner.searched}
    other = {**rival.replayed, **rival.searched}
    lucky = winner.searched.keys() if len(winner.searched) == 1 else ()
    return [(own[seed], other[seed]) for seed in own if seed in other and seed not in lucky]


def _draws(runs: Sequence[Run], timed: bool) -> dict[Run, np.ndarray]:
    """Return each run's score on the same resamples of the groups."""
    kept = [(run, run.statistic) for run in runs if run.statistic]
    # Runs from different releases name their groups differently, so each is known by its place among them.
    places: dict[int, np.ndarray] = {}
    for run, _ in kept:
        order = {group: at for at, group in enumerate(dict.fromkeys(run.groups))}
        places.setdefault(len(run.groups), np.array([order[group] for group in run.groups]))
    count = max((int(rows.max()) + 1 for rows in places.values()), default=0)
    if count < FEWEST_GROUPS:
        return {}

    def over_groups(run: Run, statistic: Statistic) -> Statistic:
        rows = places[len(run.groups)]
        return lambda weights: statistic(weights[rows])

    found = resample([over_groups(*one) for one in kept], range(count), timed)
    return {run: values for (run, _), values in zip(kept, found, strict=True)}


def _sample_margin(
    own: Sequence[Run], other: Sequence[Run], draws: Mapping[Run, np.ndarray], tried: int
) -> float | None:
    """Every setting that was tried had its chance to be lucky with this sample, so they share the risk."""
    if not all(run in draws for run in (*own, *other)):
        return None
    leads = np.mean([draws[run] for run in own], axis=0) - np.mean([draws[run] for run in other], axis=0)
    groups = len(set(own[0].groups))
    leads = leads[np.isfinite(leads)]
    if len(leads) < FEWEST_RESAMPLES or groups < FEWEST_GROUPS:
        return None
    error = float(leads.std(ddof=1)) * math.sqrt(groups / (groups - 1))
    return float(stdtrit(groups - 1, 1 - _RISK / max(tried, 2))) * error


def leads(winner: Contender, rivals: Sequence[Contender], objective: Objective, tried: int) -> list[Lead]:
    """Return the winner's lead over each rival. `tried` is how many configurations had a chance to be lucky."""
    if not rivals:
        return []
    draws = _draws([run for one in (winner, *rivals) for run in one.runs], timed=not objective.is_built_in)
    found = [_lead(winner, rival, objective.metric, draws, tried) for rival in rivals]
    # A rival that had one seed is held to the noise that the others showed, as it is for a single pair of runs.
    noise = [lead.seed_margin * math.sqrt(lead.seeds) for lead in found if lead.seed_margin is not None]
    if noise:
        return [replace(lead, seed_margin=median(noise)) if lead.seeds == 1 else lead for lead in found]
    return found


def _lead(winner: Contender, rival: Contender, metric: Metric, draws: Mapping[Run, np.ndarray], tried: int) -> Lead:
    pairs = _pairs(winner, rival)
    own = list(winner.searched.values())
    other = list((rival.searched or rival.replayed).values())
    # A mean over several seeds says nothing against one seed's luck.
    if len(pairs) > 1 or (pairs and len(own) > 1):
        own = [pair[0] for pair in pairs]
        other = [pair[1] for pair in pairs]
    seed_margin = None
    if len(pairs) > 1:
        error = stdev(ours.score - theirs.score for ours, theirs in pairs) / math.sqrt(len(pairs))
        seed_margin = float(stdtrit(len(pairs) - 1, 1 - _RISK / 2)) * error
    return Lead(
        rival=rival.number,
        size=metric.cost(fmean(run.score for run in other)) - metric.cost(fmean(run.score for run in own)),
        sample_margin=0.0 if metric.is_resource else _sample_margin(own, other, draws, tried),
        seed_margin=seed_margin,
        seeds=max(1, len(pairs)),
    )
