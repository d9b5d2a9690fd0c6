"""What replays under several seeds say: each trial's mean and spread, and whether the winner's lead is real."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from orchestrator.report.comparison import loss_metric
from orchestrator.report.text import figure
from orchestrator.spec.schema import Objective
from orchestrator.store.records import Trial

_CONFIDENCE = 0.95
_FEW_SEEDS = 5


@dataclass(frozen=True)
class Lead:
    """How much better one trial is than another, and that figure's confidence interval."""

    mean: float
    low: float
    high: float


def paired_lead(differences: Sequence[float]) -> Lead:
    """Student's t on the differences under each seed, which a seed's luck for both trials drops out of."""
    mean, pairs = fmean(differences), len(differences)
    margin = float(stdtrit(pairs - 1, (1 + _CONFIDENCE) / 2)) * stdev(differences) / math.sqrt(pairs)
    return Lead(mean, mean - margin, mean + margin)


def judged_on(replays: Sequence[Trial], objectives: Sequence[Objective]) -> Objective:
    """The first objective, or the loss where these replays were not scored on it."""
    scored = any(objectives[0].name in replay.metrics for replay in replays)
    return objectives[0] if scored else Objective(name=loss_metric(objectives))


def _scores(replays: Sequence[Trial], metric: str) -> dict[int, dict[int, float]]:
    """By trial, then by seed."""
    scores: dict[int, dict[int, float]] = {replay.number: {} for replay in replays}
    for replay in replays:
        if replay.state == "complete" and metric in replay.metrics:
            scores[replay.number][replay.config.seed] = replay.metrics[metric]
    return scores


def table(replays: Sequence[Trial], objective: Objective) -> tuple[list[str], list[list[str]]]:
    name, rows = objective.name, []
    for number, by_seed in _scores(replays, name).items():
        values, own = list(by_seed.values()), [replay for replay in replays if replay.number == number]
        spread = stdev(values) if len(values) > 1 else None
        figures = (fmean(values), spread, min(values), max(values)) if values else (None,) * 4
        completed = sum(replay.state == "complete" for replay in own)
        rows.append([str(number), f"{completed} of {len(own)}", *(figure(name, value) for value in figures)])
    return ["trial", "seeds complete", f"mean {name}", "standard deviation", "lowest", "highest"], rows


def verdicts(replays: Sequence[Trial], objective: Objective) -> Iterator[str]:
    """The first trial, which is the best of them in the sweep, against each of the others."""
    scores, sign = _scores(replays, objective.name), 1 if objective.direction == "maximize" else -1
    winner, *rivals = scores
    if not rivals:
        yield "To tell a lead from seed noise, replay a second trial too: --top 2."
    for rival in rivals:
        differences = [sign * (own - scores[rival][s]) for s, own in scores[winner].items() if s in scores[rival]]
        if len(differences) < 2:
            yield f"Trials {winner} and {rival} cannot be told from seed noise: fewer than two seeds scored both."
            continue
        lead = paired_lead(differences)
        if lead.low > 0:
            verdict = f"Trial {winner}'s lead over trial {rival} is more than seed noise"
        elif lead.high < 0:
            verdict = f"Trial {winner} has no lead: trial {rival} is better, by more than seed noise"
        else:
            verdict = f"Trial {winner}'s lead over trial {rival} is within seed noise"
        advice = " More seeds would narrow that." * (lead.low < 0 < lead.high and len(differences) < _FEW_SEEDS)
        yield (
            f"{verdict}. The lead in {objective.name} is {lead.mean:z.4g} over {len(differences)} paired seeds, with a "
            f"{_CONFIDENCE:.0%} interval of {lead.low:z.4g} to {lead.high:z.4g}.{advice}"
        )
