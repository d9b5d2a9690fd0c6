"""Would more data help? The winner beside its replays on a part of its training examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.errors import FinesweepError, InputError
from orchestrator.metrics.bootstrap import Interval, interval, resample
from orchestrator.metrics.table import format_score
from orchestrator.results.baselines import Difference, difference
from orchestrator.results.evidence import Evidence
from orchestrator.results.replays import may_have_replays
from orchestrator.results.significance import Run
from orchestrator.results.stored import StoredSweep
from orchestrator.store.identity import may_change
from orchestrator.store.records import Trial

_SAMPLE_KEY = "data.max_train_examples"
_DIVISORS = (4, 2)


@dataclass(frozen=True)
class Point:
    examples: int
    trial: Trial
    score: float
    interval: Interval | None


@dataclass(frozen=True)
class DataCurve:
    points: Sequence[Point]
    """From the smallest subset up to the winner."""
    last_gain: Difference

    def sentence(self) -> str:
        *_, before, after = self.points
        gain = self.last_gain
        name = gain.metric.name
        if gain.margin is None:
            outcome = "which could not be tested against luck"
        elif not gain.is_beyond_luck:
            outcome = f"which is no more than luck could do ({gain.interval_text})"
        elif gain.size > 0:
            outcome = f"which gained more than luck with the held-out examples could ({gain.interval_text})"
        else:
            outcome = f"which is worse by more than luck with the held-out examples ({gain.interval_text})"
        return (
            f"Going from {before.examples:,} to {after.examples:,} training examples took {name} from "
            f"{format_score(name, before.score)} to {format_score(name, after.score)}, {outcome}."
        )

    def public(self) -> list[dict[str, Any]]:
        """Return it as `best --json` prints it."""
        return [
            {
                "examples": point.examples,
                "metrics": point.trial.public_metrics(),
                "interval": list(point.interval) if point.interval else None,
            }
            for point in self.points
        ]


def subset_changes(winner: Trial, examples: int) -> list[dict[str, Any]]:
    """Return the changes that train the winner on a quarter and a half of its `examples`, for as many steps.

    A smaller sample is always part of a larger one, since both are the start of the same shuffle.
    """
    if examples < max(_DIVISORS):
        raise InputError(f"--data-curve: the winner has {examples} training examples, too few to take a quarter")
    same = {"train.steps": int(winner.metrics["steps"]), "seed": winner.config.seed}
    return [{_SAMPLE_KEY: examples // divisor, **same} for divisor in _DIVISORS]


def _is_on_a_subset(run: Trial, winner: Trial) -> bool:
    changed = {key for key in run.replay or () if not may_change(key)}
    return (
        run.state == "complete"
        and run.replay_of == (winner.replay_of or winner.config_digest)
        and changed - {"train.steps", "seed"} == {_SAMPLE_KEY}
        and (run.metrics.get("steps"), run.config.seed) == (winner.metrics.get("steps"), winner.config.seed)
    )


def _interval(run: Run, timed: bool) -> Interval | None:
    if not run.statistic:
        return None
    return interval(resample([run.statistic], run.groups, timed)[0])


def data_curve_of(stored: StoredSweep, evidence: Evidence, winner: Trial) -> DataCurve | None:
    """Return the curve of today's winner, if it has been replayed on less data."""
    objective = evidence.objective
    if not winner.counts or stored.seed_replays.notice or not may_have_replays(stored.tracking):
        return None
    try:
        replays = [run for sweep, run in stored.runs if sweep == stored.id and _is_on_a_subset(run, winner)]
    except FinesweepError:
        return None
    newest = {run.counts.examples: run for run in replays if run.counts and objective.name in run.metrics}
    trials = {count: newest[count] for count in sorted(newest) if count < winner.counts.examples}
    if not trials:
        return None
    trials[winner.counts.examples] = winner
    runs = [evidence.run(trial) for trial in trials.values()]
    points = [
        Point(count, trial, run.score, _interval(run, timed=not objective.is_built_in))
        for (count, trial), run in zip(trials.items(), runs, strict=True)
    ]
    return DataCurve(points, difference(runs[-1], runs[-2], objective, evidence.tried))
