"""Whether luck explains what the trials show: a lead, a trend, or a setting's effect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median, stdev
from typing import Any, Literal

import numpy as np
from scipy.special import chdtrc, stdtrit

from engine.scores import Statistic
from orchestrator.metrics.bootstrap import FEWEST_RESAMPLES, Interval, interval, resample
from orchestrator.metrics.table import Metric
from orchestrator.results.ranking import negligible, noise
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
    """How many seeds both ran under. With one, `seed_margin` is borrowed from other rivals."""
    ignored_seeds: int = 0
    """How many seeds gave each of them the very same result. Those count as one."""
    is_reported: bool = False
    """A program reported the scores, with none for single examples. So the seeds are all that can be tested."""
    unseen: float = 0.0
    """A gap that a sample of this size may hide entirely, where examples are either right or wrong."""
    noise: float = 0.0
    """How far a measurement of memory or speed may be off, under any seed."""
    ahead_of_tied: int | None = None
    """A rival that is further behind and still tied with the winner, which makes this one tied too."""

    @property
    def _luck(self) -> float:
        return math.hypot(self.sample_margin or 0, self.seed_margin or 0)

    @property
    def margin(self) -> float:
        return max(self._luck, self.noise)

    @property
    def at_most(self) -> float:
        """The largest true lead that the evidence allows. Without single examples' scores, it is infinite."""
        if self.sample_margin is None:
            return math.inf
        return self.size + self._luck + self.unseen

    @property
    def explained_by(self) -> str | None:
        if self.noise and self.size <= self.noise:
            return "the measurement"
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
        if self.explained_by or self.ahead_of_tied is not None:
            return "tied"
        tested = self.seed_margin is not None and (self.sample_margin is not None or self.is_reported)
        return "clear" if tested and self.size > self.margin else "unconfirmed"

    def describe(self, metric: str, rival: str | None = None) -> str:
        """Say it in words. `rival` names the other, if it is not a trial of the same sweep."""
        who = rival or f"Trial {self.rival}"
        seeds = f", over {self.seeds} seeds" if self.seeds > 1 else ""
        if self.size < 0:
            if self.seeds > 1 and -self.size > self.margin:
                return f"{who} is better by {-self.size:.3g} in {metric}{seeds}."
            return f"{who} is {-self.size:.3g} ahead in {metric}{seeds}, which may be luck."
        gap = f"{who} is {self.size:.3g} behind in {metric}{seeds}"
        if self.size == 0:
            return f"{who} has the same {metric}{seeds}."
        if self.explained_by:
            return f"{gap}, but luck with {self.explained_by} alone could give a gap of up to {self.margin:.3g}."
        if self.ahead_of_tied is not None:
            return f"{gap}, which is no further than trial {self.ahead_of_tied}, whose gap may be luck."
        if self.standing == "clear":
            luck = "Luck with the seeds" if self.sample_margin is None else "Luck"
            return f"{gap}. {luck} would give a gap of at most {self.margin:.3g}."
        if self.sample_margin and self.seeds == 1 and not self.ignored_seeds:
            return f"{gap}. That is more than luck with the held-out examples, but each was trained only once."
        if self.seeds > 1:
            return f"{gap}. That is more than luck with the seeds."
        return f"{gap}."

    def public(self) -> dict[str, Any]:
        """Return it as `best --json` prints it."""
        names = ("rival", "size", "sample_margin", "seed_margin", "seeds")
        return {name: getattr(self, name) for name in names} | {"verdict": self.standing}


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
    """The lead over each rival, from the runner-up down."""

    @property
    def standing(self) -> Standing:
        return standing_of(self.leads)

    def rivals(self, standing: Standing) -> list[int]:
        return [lead.rival for lead in self.leads if lead.standing == standing]

    def as_good(self, metric: Metric) -> list[int]:
        """Return the rivals that are shown to be at most negligibly worse. A tie alone does not show that."""
        return [lead.rival for lead in self.leads if lead.at_most < negligible(metric, self.winner)]


# Under the promised 5%, since a bootstrap of few or skewed examples is a little too sure.
_RISK = 0.04
# Results that agree this closely differ only by the order in which numbers were added up.
_ROUNDING = 1e-6
# A seed moves a real training's score by more than this share. A program that fixes its own seed may still jitter.
_LEAST_SEED_EFFECT = 0.001
_PERMUTATIONS = 500


@dataclass(frozen=True, eq=False)
class Run:
    """One training of a configuration."""

    score: float
    statistic: Statistic | None = None
    """The score on a resample of its rows. None if they were not kept."""
    groups: Sequence[str] = ()
    losses: Sequence[float] = ()
    """The run's losses, which show that a seed had an effect even where the score is too coarse to."""


@dataclass(frozen=True)
class Contender:
    """A configuration's runs, by seed."""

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
    """Return the lead that luck with the held-out sample could explain, or None if that cannot be tested.

    Every configuration that was `tried` had its chance to be lucky, so the risk is divided among them (Bonferroni).
    """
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
    if any(lead.ignored_seeds for lead in found):
        return found
    # A rival that had one seed is held to the noise that the others showed, as it is for a single pair of runs.
    margins = [lead.seed_margin * math.sqrt(lead.seeds) for lead in found if lead.seed_margin is not None]
    if margins:
        return [replace(lead, seed_margin=median(margins)) if lead.seeds == 1 else lead for lead in found]
    return found


def leads_on_rows(runs: Sequence[Run], metric: Metric, tried: int) -> tuple[list[Lead], list[Interval | None]]:
    """Return the first run's lead over each of the others, and every run's interval. All have the same rows."""
    draws = _draws(runs, timed=metric.function is not None)
    first, *rivals = (Contender(place, {0: run}) for place, run in enumerate(runs))
    intervals = [interval(draws[run]) if run in draws else None for run in runs]
    return [_lead(first, rival, metric, draws, tried) for rival in rivals], intervals


def mean_cost(runs: Sequence[Run], metric: Metric) -> float:
    return metric.cost(fmean(run.score for run in runs))


def _lead(winner: Contender, rival: Contender, metric: Metric, draws: Mapping[Run, np.ndarray], tried: int) -> Lead:
    pairs = _pairs(winner, rival)
    own = list((winner.searched or winner.replayed).values())
    other = list((rival.searched or rival.replayed).values())
    # A mean over several seeds says nothing against one seed's luck.
    if len(pairs) > 1 or (pairs and len(own) > 1):
        own = [pair[0] for pair in pairs]
        other = [pair[1] for pair in pairs]
    elif mean_cost(other, metric) < mean_cost(own, metric):  # new seeds have overturned the search's order
        own, other = winner.runs, rival.runs
    lead = Lead(
        rival=rival.number,
        size=mean_cost(other, metric) - mean_cost(own, metric),
        sample_margin=0.0 if metric.is_resource else _sample_margin(own, other, draws, tried),
        seed_margin=None,
        seeds=1,
        is_reported=metric.source == "reported" and not all(run.statistic for run in (*own, *other)),
        unseen=_unseen(own[0], metric),
        noise=noise(metric, own[0].score),
    )
    if len(pairs) < 2:
        return lead
    if not metric.is_resource and _are_identical(own) and _are_identical(other):
        return replace(lead, ignored_seeds=len(pairs))
    return replace(lead, seeds=len(pairs), seed_margin=_seed_margin(own, other, is_alone=lead.is_reported))


def _are_identical(runs: Sequence[Run]) -> bool:
    first, *others = ([run.score, *run.losses] for run in runs)
    return all(len(one) == len(first) and np.allclose(one, first, rtol=_ROUNDING, atol=0) for one in others)


def _seed_margin(own: Sequence[Run], other: Sequence[Run], is_alone: bool) -> float:
    """Return the margin of a paired t-test.

    Where it `is_alone`, with no test of the sample beside it, the lead also has to pass an unpaired one. Otherwise a
    gap that is far smaller than what a seed does to the score would be clear, and so would gaps that agree by chance.
    """

    def margin(spread: float, degrees_of_freedom: int) -> float:
        return float(stdtrit(degrees_of_freedom, 1 - _RISK / 2)) * spread / math.sqrt(len(own))

    paired = margin(stdev(ours.score - theirs.score for ours, theirs in zip(own, other, strict=True)), len(own) - 1)
    if not is_alone:
        return paired
    spreads = (stdev(run.score for run in runs) for runs in (own, other))
    return max(paired, margin(math.hypot(*spreads), 2 * len(own) - 2), _LEAST_SEED_EFFECT * abs(own[0].score))


def _unseen(run: Run, metric: Metric) -> float:
    """Apply the rule of three: what never happens in n examples may still happen to 3/n of all."""
    if metric.is_loss or not run.groups:
        return 0.0
    return 3 / len(set(run.groups)) * max(1.0, abs(run.score))


def curve_margin(run: Run, objective: Objective) -> float:
    """Return how far luck may move a score between two evaluations of one training. It is infinite if not known.

    Only the best step's examples are kept, so the two count as independent samples.
    """
    scores = _draws([run], timed=not objective.is_built_in).get(run, np.empty(0))
    scores = scores[np.isfinite(scores)]
    if len(scores) < FEWEST_RESAMPLES:
        return math.inf
    # Each of a training's evaluations, up to eight, has a chance to be lucky.
    quantile = float(stdtrit(len(set(run.groups)) - 1, 1 - _RISK / 8))
    return quantile * math.sqrt(2) * float(scores.std(ddof=1)) + _unseen(run, objective.metric)


def overtakes(rival: Contender, leader: Contender, metric: Metric) -> bool:
    """Return whether a rival is the better choice, once both have run under at least two new seeds.

    The mean over all the seeds that they share decides, unless the new ones alone show more than luck. The search's
    seed was then a fluke, however large.
    """
    if len(_pairs(leader, rival)) < 2:
        return False
    lead = _lead(leader, rival, metric, draws={}, tried=2)
    if lead.seed_margin is not None and abs(lead.size) > lead.seed_margin:
        return lead.size < 0
    own = {**leader.replayed, **leader.searched}
    other = {**rival.replayed, **rival.searched}
    return sum(metric.cost(other[seed].score) - metric.cost(own[seed].score) for seed in own if seed in other) < 0


def trend(values: Sequence[float], costs: Sequence[float]) -> Literal["rises", "falls"] | None:
    """Return what the cost does as the value grows, if Kendall's test finds more than luck."""
    if len(set(values)) < 2 or len(set(costs)) < 2:
        return None
    from scipy.stats import kendalltau  # it takes a second to import

    found = kendalltau(values, costs)
    if found.pvalue > _RISK:
        return None
    return "rises" if found.statistic > 0 else "falls"


def any_setting_matters(levels: Sequence[Sequence[int]], ranks: Sequence[float]) -> bool:
    """Return whether the trials' ranks depend on some setting by more than luck. `levels` has a row for each setting.

    The strongest of the settings' Kruskal-Wallis tests is set against the same for shuffled ranks.
    """
    centred = np.array(ranks) - np.mean(ranks)
    if not centred.any():
        return False
    shuffled = np.random.default_rng(0).permuted(np.tile(centred, (_PERMUTATIONS, 1)), axis=1)
    orders = np.vstack([centred, shuffled])
    chances = np.ones(len(orders))
    for row in levels:
        members = np.array(row)[:, None] == np.unique(row)
        if members.shape[1] > 1:
            statistic = ((orders @ members) ** 2 / members.sum(axis=0)).sum(axis=1) / centred.var(ddof=1)
            chances = np.minimum(chances, chdtrc(members.shape[1] - 1, statistic))
    return bool(np.mean(chances <= chances[0] * (1 + _ROUNDING)) <= _RISK)
