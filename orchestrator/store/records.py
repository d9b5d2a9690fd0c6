"""What is stored about a sweep and its trials, and how trials rank."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, Field

from engine.config import Precision, TrialConfig
from engine.facts import Counts
from engine.failures.modes import Failure
from engine.planning.plans import Attempt
from orchestrator.spec.schema import FinalOf, Objective, Origin

State = Literal["complete", "pruned", "failed", "running", "paused", "interrupted"]
CORE_METRICS = ("eval_loss", "base_eval_loss", "peak_memory_gib", "tokens_per_second", "steps")
_COUNTED_METRICS = ("steps", "best_step", "fp16_overflows")
_FAR_ABOVE, _LEAST_RISE = 1.25, 0.1


class SweepInfo(BaseModel):
    """What was settled when the sweep was created."""

    id: str
    name: str
    objectives: tuple[Objective, ...]
    settings: dict[str, Any]
    """The fixed settings that decide what is learned."""
    swept: list[str]
    """Every key that has ever been swept."""
    precision: Precision
    eval_cutoff_len: int
    revisions: dict[str, str | None]
    contents: dict[str, str] = {}
    """The digest of each swept model or adapter folder, by the name that the space gives it."""
    data_digest: str
    data_sample: int | None
    """The `max_train_examples` that `data_digest` is for."""
    held_out_digest: str | None
    retain_digest: str | None = None
    locations: dict[str, Any] = {}
    """Where the last run found the data. They identify nothing."""
    rendering: int = 1
    """The version of the rendering whose tokens all of its trials have."""
    day: date | None = None
    """What its chat templates print as today."""
    adapting: int = 1
    """The version of how its settings became adapted layers."""
    reading: int = 1
    """The version of the readers that gave these digests."""
    exact_split: bool = True
    """Its held-out share keeps only identical prompts together, as before format 3. See `prepare`."""
    execution: dict[str, Any] = {}
    """The one plan of a sweep whose objective is memory or speed."""
    modules: Path | None = None
    """Where the last run looked for an objective's module."""
    origin: Origin = Origin()
    """Of the last run."""
    tracking_uri: str | None = None
    """Without credentials."""
    seconds: float = 0.0

    @property
    def final_of(self) -> FinalOf | None:
        return self.origin.final_of

    @property
    def aside(self) -> str:
        """What it is called once it has given up its name."""
        return f"{self.name[:150]}-{self.id[:6]}"


class Trial(BaseModel):
    number: int
    state: State = "running"
    params: dict[str, Any]
    config: TrialConfig
    config_digest: str
    data_digest: str
    rendering: int = 1
    metrics: dict[str, float] = {}
    failure: Failure | None = None
    hardware: str = ""
    versions: dict[str, str] = {}
    run_id: str | None = None
    start_with: bool = False
    shares_answers: bool = False
    """The spec itself sets `generation.examples`, so a tracking server may have those answers."""
    retry_of: int | None = None
    """The failed trial whose settings this one tries again. It is beyond `search.trials`."""
    replay: dict[str, Any] | None = None
    """For a replay: the settings that it changes."""
    replay_of: str | None = None
    """For a replay: the original's `config_digest`."""

    draw: int | None = None
    """Which of the seeded random points this is."""
    total_steps: int = 0
    evaluations: dict[int, float] = {}
    """By step, what pruning follows. Lower is better: see `engine.scores.cost`."""
    rungs: dict[int, float] = {}
    """By the step of each rung that it came to, its lowest cost until then."""
    promoted_at: int = 0
    """The step of the last rung that it was let past."""
    counts: Counts | None = None
    attempts: list[Attempt] = Field(default_factory=list)
    losses_of_worker: int = 0
    trained: bool = False
    """Its adapter and answers are in the store, and only the scoring of those answers is left."""
    seconds: float = 0.0
    """Spent training and evaluating."""

    @property
    def config_as_asked(self) -> TrialConfig:
        """Its settings for a spec file. Running that must not send a server the answers that nobody asked it to."""
        if self.shares_answers or not self.config.generation.examples:
            return self.config
        return self.config.with_values({"generation.examples": None})

    @property
    def seed(self) -> int:
        return self.params.get("seed", self.config.seed)

    @property
    def finished(self) -> bool:
        return self.state in ("complete", "pruned", "failed")

    @property
    def waits(self) -> bool:
        """It has come to a rung, and has not been let past it."""
        return not self.finished and max(self.rungs, default=0) > self.promoted_at

    @property
    def share_done(self) -> float:
        return self.metrics.get("steps", 0) / (self.total_steps or 1)

    @property
    def warning(self) -> str | None:
        """A margin can be won by making both answers unlikely, and such an adapter often writes badly."""
        own, before = self.metrics.get("eval_loss", 0), self.metrics.get("reference_eval_loss", math.inf)
        if self.metrics.get("preference_accuracy", 0) <= 0.5 or own <= max(_FAR_ABOVE * before, before + _LEAST_RISE):
            return None
        return (
            f"it wins its pairs, but the loss on the chosen answers rose from the reference's {before:.3g} to "
            f"{own:.3g}, so it may write worse. Read its answers, or lower optimizer.lr"
        )

    def public_metrics(self) -> dict[str, float | None]:
        metrics = {
            name: int(v) if name in _COUNTED_METRICS else v for name, v in self.metrics.items() if math.isfinite(v)
        }
        return dict.fromkeys(CORE_METRICS) | metrics

    def public(self) -> dict[str, Any]:
        """As `trials --json` prints it."""
        return {
            "number": self.number,
            "state": self.state,
            "params": self.params,
            "metrics": self.public_metrics(),
            "failure": self.failure.model_dump() if self.failure else None,
            "hardware": self.hardware,
            "run_id": self.run_id,
            "start_with": self.start_with,
            "retry_of": self.retry_of,
            "warning": self.warning,
        }


Setting = list[Trial]
"""Trials that differ in nothing but their seed."""


def point(params: Mapping[str, Any], without: Sequence[str] = ()) -> str:
    return json.dumps({key: value for key, value in params.items() if key not in without}, sort_keys=True)


def settings_of(trials: Sequence[Trial]) -> list[Setting]:
    """In the order in which they were first tried."""
    found: dict[str, Setting] = {}
    for trial in trials:
        found.setdefault(point(trial.params, ["seed"]), []).append(trial)
    return list(found.values())


def costs(trial: Trial, objectives: Sequence[Objective]) -> list[float]:
    """The objectives' values, signed so that lower is better. An unscored trial's are infinite."""
    signs = {"minimize": 1, "maximize": -1}
    return [signs[o.direction] * trial.metrics[o.name] if o.name in trial.metrics else math.inf for o in objectives]


def _place(trial: Trial, objectives: Sequence[Objective]) -> list[float]:
    """The mean margin breaks a tie in preferences, and loss any other."""
    by_margin = any(objective.name == "preference_accuracy" for objective in objectives)
    margin = trial.metrics.get("reward_margin", 0) * by_margin
    return [*costs(trial, objectives), -margin, trial.metrics.get("eval_loss", math.inf), trial.number]


def _singly(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    return sorted((trial for trial in trials if trial.state == "complete"), key=lambda t: _place(t, objectives))


def compared_seeds(trials: Sequence[Trial]) -> set[int]:
    """Return the seeds that configurations are compared under: the set of several that covers most complete trials."""
    settings = settings_of([trial for trial in trials if trial.state == "complete"])
    completed = [{trial.seed for trial in setting} for setting in settings]

    def coverage(seeds: set[int]) -> tuple[int, int]:
        return len(seeds) * sum(seeds <= other for other in completed), len(seeds)

    return max((seeds for seeds in completed if len(seeds) > 1), key=coverage, default=set())


def under_seeds(setting: Setting, seeds: set[int]) -> list[Trial]:
    """Return the first trial under each of these seeds. Seeds that are drawn from a range are shared by no other."""
    by_seed = {trial.seed: trial for trial in reversed(setting)}
    return [trial for seed, trial in by_seed.items() if seed in seeds] or list(by_seed.values())


def lacks_seeds(setting: Setting, seeds: set[int]) -> bool:
    own = {trial.seed for trial in setting}
    is_from_a_range = len(own) == 1 and "seed" in setting[0].params and own.isdisjoint(seeds)
    return not (seeds <= own or is_from_a_range)


def ranked_settings(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Setting]:
    """Return the complete trials by configuration, in the order of their mean over the same seeds.

    One that has only some of those seeds comes after all that have them. Within each, the best trial is first.
    """
    seeds = compared_seeds(trials)

    def mean_place(setting: Setting) -> tuple[bool, list[float]]:
        places = [_place(trial, objectives) for trial in under_seeds(setting, seeds)]
        return lacks_seeds(setting, seeds), [fmean(column) for column in zip(*places, strict=True)]

    return sorted(settings_of(_singly(trials, objectives)), key=mean_place)


def ranked(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """The complete trials, best first. With `seed` in the space, the best setting's come first, not the luckiest."""
    if any("seed" in trial.params for trial in trials):
        return [trial for setting in ranked_settings(trials, objectives) for trial in setting]
    return _singly(trials, objectives)


def leaders(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """One trial of each setting: the complete ones in their order, then the pruned ones that came furthest."""

    def promise(trial: Trial) -> tuple[float, float]:
        followed = trial.rungs.values() or [trial.metrics.get("eval_loss", math.inf)]
        return -len(trial.rungs), min(followed)

    pruned = sorted((trial for trial in trials if trial.state == "pruned"), key=promise)
    return [setting[0] for setting in settings_of([*ranked(trials, objectives), *pruned])]


def pareto_front(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """With `seed` in the space, a configuration counts with its mean, and its best trial stands for it."""
    scored = [(trial, costs(trial, objectives)) for trial in ranked(trials, objectives)]
    if any("seed" in trial.params for trial in trials):
        seeds, scored = compared_seeds(trials), []
        for setting in ranked_settings(trials, objectives):
            if not lacks_seeds(setting, seeds):
                each = [costs(trial, objectives) for trial in under_seeds(setting, seeds)]
                scored.append((setting[0], [fmean(column) for column in zip(*each, strict=True)]))
    return [
        trial
        for trial, own in scored
        if not any(other != own and all(a <= b for a, b in zip(other, own, strict=True)) for _, other in scored)
    ]
