"""What is stored about a sweep and its trials."""

import math
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from engine.config import Precision, TrialConfig
from engine.data.wording import Wording
from engine.facts import Counts, Fingerprint
from engine.failures.modes import Failure
from engine.planning.plans import Attempt
from orchestrator.metrics.judge import JudgeConfig
from orchestrator.spec.hyperparameters import ENGINE_KEYS, Hyperparameter, key_of
from orchestrator.spec.objectives import Objective
from orchestrator.spec.schema import FinalOf, Origin
from orchestrator.store.older_formats import MadeInFormat
from orchestrator.store.states import FINISHED, State, Transition, next_state

CORE_METRICS = ("eval_loss", "base_eval_loss", "peak_memory_gib", "tokens_per_second", "steps")
_COUNTED_METRICS = ("steps", "best_step", "fp16_overflows", "unended_answers", "no_number", "judge_failures")
_FAR_ABOVE = 1.25
_LEAST_RISE = 0.1


class SweepInfo(BaseModel):
    """A sweep's identity, and the state of its latest run."""

    id: str
    name: str
    objectives: tuple[Objective, ...]
    settings: dict[str, Any]
    """The fixed settings that decide what is learned."""
    swept: list[str]
    """Every key that has ever been swept."""
    precision: Precision = "fp32"
    """A command whose spec names no model or data has the defaults of this and of what follows."""
    eval_cutoff_len: int = 0
    revisions: dict[str, str | None] = {}
    data_commits: dict[str, str] = {}
    """The commit of each Hub data set, by `ID@REVISION`."""
    contents: dict[str, str] = {}
    """The digest of each swept model or adapter folder and of each source in `data.mix`, by the spec's name for it."""
    data_digest: str = ""
    data_sample: int | None = None
    """The `max_train_examples` that `data_digest` is for."""
    held_out_digest: str | None = None
    reworded_digests: dict[str, str] = {}
    """Where prompts are swept: the held-out examples in each of the other wordings, by `Wording.key`."""
    split_wordings: tuple[Wording, ...] = ()
    """See `SplitRules.wordings`. Sweeps before format 4 have none."""
    held_out_overlap: int = 0
    """How many held-out examples are also trained on. This and the next are known from format 3."""
    held_out_is_capped: bool = False
    held_out_recalled: int = 0
    """How many held-out answers also occur in training, if most do."""
    retain_digest: str | None = None
    locations: dict[str, Any] = {}
    """Where the last run found the data. They identify nothing."""
    day: date | None = None
    """What its chat templates print as today."""
    made_in_format: MadeInFormat = 1
    execution: dict[str, Any] = {}
    """The one plan of a sweep whose objective is memory or speed."""
    metric_revisions: dict[str, str] = {}
    """The `Metric.revision` of each metric that has one."""
    judge: JudgeConfig = JudgeConfig()
    modules: Path | None = None
    """Where the last run looked for an objective's module."""
    origin: Origin = Origin()
    """The spec file and `--set` of the last run."""
    tracking_uri: str | None = None
    """The tracking server's address, without credentials."""
    experiment: str | None = None
    """The spec's `tracking.experiment`."""
    parent: str | None = None
    """The sweep that this one follows on from."""
    never_started: int = 0
    """The planned trials that the last run left out, since its time was up or it stopped early."""
    stop_reason: str = ""
    """Why a search with no `search.trials` ended, and what it did not try."""
    seconds: float = 0.0

    @property
    def final_of(self) -> FinalOf | None:
        return self.origin.final_of

    @property
    def aside(self) -> str:
        """The name that the sweep gets when it is set aside for a new one."""
        return f"{self.name[:150]}-{self.id[:6]}"


class Observed(BaseModel):
    """What a command's Trainer really got."""

    swept: dict[str, str] = {}
    """By swept key, where the Trainer has a setting of that name."""
    others: str = ""
    """A digest of all the rest."""
    trainers: int = 1
    """How many Trainers the program has run, one after another."""
    held_out_tokens: int = 0
    """How many tokens of the first held-out examples its loss is taken on. 0 if that is not known."""
    held_out: str = ""
    """A digest of the held-out examples, if they could be scored one by one."""


class Trial(BaseModel):
    number: int
    state: State = "running"
    params: dict[str, Any]
    config: TrialConfig
    config_digest: str
    withheld_digest: str | None = None
    """For a trial as a tracking server has it: a digest of the settings that were withheld, if any were."""
    data_digest: str
    fingerprint: Fingerprint | None = None
    """None until it has started, and before format 3."""
    metrics: dict[str, float] = {}
    failure: Failure | None = None
    hardware: str = ""
    versions: dict[str, str] = {}
    run_id: str | None = None
    start_with: bool = False
    added: bool = False
    """It came from `finesweep add`. It counts as `start_with`, and is beyond `search.trials`."""
    shares_answers: bool = False
    """The spec itself sets `generation.examples`, so a tracking server may have those answers."""
    retry_of: int | None = None
    """The failed trial whose settings this one tries again. It is beyond `search.trials`."""
    replay: dict[str, Any] | None = None
    """For a replay: the settings that it changes."""
    replay_of: str | None = None
    """For a replay: the original's `config_digest`."""

    runs_whole: bool = False
    """No rung stops it, since the search needs its final score."""
    draw: int | None = None
    """Which of the seeded random points this is."""
    total_steps: int = 0
    evaluations: dict[int, float] = {}
    """By step, what pruning follows. Lower is better: see `engine.scores.cost`."""
    rungs: dict[int, float] = {}
    """By the step of each rung that it came to, its lowest cost until then."""
    scores: dict[int, float] = {}
    """By step, the cost in an objective that not every evaluation measures."""
    rung_scores: dict[int, float] = {}
    """By the step of each rung at which such an objective judges it, the best of `scores` until then."""
    promoted_at: int = 0
    """The step of the last rung that it was let past."""
    pauses: bool = True
    """It can resume, and that would be worth the start-up. Otherwise a rung stops it for good, or lets it go on."""
    observed: Observed | None = None
    default_answers: int = 0
    """For a command: how many examples it answers unless the spec says. It is the same throughout a sweep."""
    hyperparameters: dict[Hyperparameter, float] = {}
    """What a program's config file or its Trainer showed of these. Read them through `value_of`."""
    counts: Counts | None = None
    attempts: list[Attempt] = Field(default_factory=list)
    losses_of_worker: int = 0
    trained: bool = False
    """Its adapter and answers are in the store, and only the scoring of those answers is left."""
    seconds: float = 0.0
    """Spent training and evaluating."""

    @property
    def config_as_asked(self) -> TrialConfig:
        """Its settings for a spec file, without a default `generation.examples`: stating that would share answers."""
        if self.shares_answers or not self.config.generation.examples:
            return self.config
        return self.config.with_values({"generation.examples": None})

    @property
    def had_trainer(self) -> bool:
        """Its program has shown the settings of a `transformers.Trainer`."""
        return bool(self.observed and self.observed.others)

    @property
    def is_beyond_budget(self) -> bool:
        return self.added or self.retry_of is not None

    @property
    def seed(self) -> int:
        return self.params.get("seed", self.config.seed)

    def key_of(self, hyperparameter: Hyperparameter) -> str | None:
        """Return the key under which the trial's spec sets this, if it does."""
        own = ENGINE_KEYS.get(hyperparameter)
        if own and self.config.has_effect(own):
            return own
        return key_of(hyperparameter, [*self.params, *(f"args.{name}" for name in self.config.args)])

    def value_of(self, hyperparameter: Hyperparameter) -> float | None:
        """Return what the trial trains with, or None if that is not known."""
        if hyperparameter in self.hyperparameters:
            return self.hyperparameters[hyperparameter]
        key = self.key_of(hyperparameter)
        if not key:
            return None
        section, _, name = key.partition(".")
        value = dict(getattr(self.config, section)).get(name)
        return value if type(value) in (int, float) else None

    @property
    def learning_rate(self) -> float | None:
        return self.value_of("learning_rate") or None

    @property
    def finished(self) -> bool:
        return self.state in FINISHED

    def move(self, transition: Transition, failure: Failure | None = None) -> None:
        """Change the state, as `TRANSITIONS` allows. Only `fail` takes a failure."""
        self.state = next_state(self.state, transition)
        self.failure = failure

    @property
    def at_rung(self) -> bool:
        """It has come to a rung, and has not been let past it."""
        return not self.finished and max(self.rungs, default=0) > self.promoted_at

    @property
    def share_done(self) -> float:
        return self.metrics.get("steps", 0) / (self.total_steps or 1)

    @property
    def warning(self) -> str | None:
        """A warning if it wins its pairs by making both answers unlikely. Such an adapter often writes badly."""
        own = self.metrics.get("eval_loss", 0)
        before = self.metrics.get("reference_eval_loss", math.inf)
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
        """Return it as `trials --json` prints it."""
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
