"""Whether a winner's lead over each rival survives the held-out sample and the seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median, stdev

import numpy as np
from scipy.special import stdtrit

from orchestrator.judge.intervals import FEWEST_RESAMPLES, Statistic, resample
from orchestrator.report.verdict import FEWEST_GROUPS, Lead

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
    """Under equal seeds. The search's only seed is left out: the winner was chosen for its luck with that one."""
    own, other = {**winner.replayed, **winner.searched}, {**rival.replayed, **rival.searched}
    lucky = winner.searched.keys() if len(winner.searched) == 1 else ()
    return [(own[seed], other[seed]) for seed in own if seed in other and seed not in lucky]


def _draws(runs: Sequence[Run], timed: bool) -> dict[Run, np.ndarray]:
    """Each run's score on the same resamples of the groups."""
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
    if len(leads := leads[np.isfinite(leads)]) < FEWEST_RESAMPLES or groups < FEWEST_GROUPS:
        return None
    error = float(leads.std(ddof=1)) * math.sqrt(groups / (groups - 1))
    return float(stdtrit(groups - 1, 1 - _RISK / max(tried, 2))) * error


def leads(
    winner: Contender, rivals: Sequence[Contender], sign: int, tried: int, sampled: bool = True, timed: bool = False
) -> list[Lead]:
    """`sign` is 1 where higher is better. Memory and speed are not `sampled`, and a user's metric is `timed`."""
    draws = _draws([run for one in (winner, *rivals) for run in one.runs], timed) if rivals else {}
    found = []
    for rival in rivals:
        pairs = _pairs(winner, rival)
        own, other = list(winner.searched.values()), list((rival.searched or rival.replayed).values())
        seed_margin = None
        if len(pairs) == 1 and len(own) > 1:  # a mean over several seeds says nothing against one seed's luck
            own, other = [pairs[0][0]], [pairs[0][1]]
        if len(pairs) > 1:
            own, other = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            error = stdev(a.score - b.score for a, b in pairs) / math.sqrt(len(pairs))
            seed_margin = float(stdtrit(len(pairs) - 1, 1 - _RISK / 2)) * error
        size = sign * (fmean(run.score for run in own) - fmean(run.score for run in other))
        sample_margin = _sample_margin(own, other, draws, tried) if sampled else 0.0
        found.append(Lead(rival.number, size, sample_margin, seed_margin, len(pairs) if len(pairs) > 1 else 1))
    # A rival that had one seed is held to the noise that the others showed, as it is for a single pair of runs.
    if noise := [lead.seed_margin * math.sqrt(lead.seeds) for lead in found if lead.seed_margin is not None]:
        return [replace(lead, seed_margin=median(noise)) if lead.seeds == 1 else lead for lead in found]
    return found
