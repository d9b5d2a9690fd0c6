"""A spec: one trial's settings, plus what to vary and how to search."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
)
from pydantic.json_schema import SkipJsonSchema

from engine.command.rendering import config_values
from engine.config import Duration, LossName, Section, TrainConfig, TrialConfig
from orchestrator.metrics.judge import JudgeConfig
from orchestrator.spec.hyperparameters import key_of
from orchestrator.spec.objectives import Objective, Objectives
from orchestrator.spec.paths import absolute
from orchestrator.spec.problems import shortened
from orchestrator.spec.space import Space

DEFAULT_TRIALS = 20


def _value_in(tree: Any, path: list[str]) -> Any:
    """Return the value at this path of a program's config, which is read as text, with numbers and booleans parsed."""
    for name in path:
        tree = tree.get(name) if isinstance(tree, dict) else None
    try:
        return json.loads(tree)
    except (TypeError, ValueError):
        return tree


def _folder_name(name: str) -> str:
    if name in ("", ".", "..") or name != name.strip() or re.search(r"[/\\\x00-\x1f\x7f\ud800-\udfff]", name):
        raise ValueError(f"{shortened(name)!r} cannot name a folder; leave out slashes, and spaces at either end")
    if len(name.encode()) > 200:
        raise ValueError("longer than the limit of 200 bytes")
    return name


class SearchConfig(Section):
    trials: PositiveInt | None = None
    """The total, across resumes. Without it `tpe` stops by itself, `grid` runs every point, and `random` runs 20."""
    time: Duration | None = None
    """A ceiling on the sweep's time, such as `2h`."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """`tpe` brackets the learning rate, screens the other settings, and then uses TPE."""
    pruner: Literal["auto", "none", "median", "halving", "hyperband"] = "auto"
    """`auto` screens all but the learning rate in short runs. There is no pruning with several objectives."""
    objective: Objectives = "eval_loss"
    """What ranks the trials: by default `preference_accuracy` under a preference loss. A list gives a Pareto front."""
    modules: str | None = None
    """The folder in which a `module:function` objective is looked for. The default is the spec's."""
    start_with: tuple[dict[str, Any], ...] = ()
    """Configurations that are tried first, never pruned, and marked in the ranking."""
    learn_from: tuple[str, ...] = ()
    """Earlier sweeps in the store that guide `tpe`, whatever their data. Their trials never rank here."""
    confirm: NonNegativeInt = 0
    """End by training the two leaders under this many new seeds (0, or 2 or more), unless they are already tied."""

    @property
    def objectives(self) -> tuple[Objective, ...]:
        given = self.objective if isinstance(self.objective, tuple) else (self.objective,)
        return tuple(Objective(name=item) if isinstance(item, str) else item for item in given)


class BaselineConfig(Section):
    examples: NonNegativeInt | None = None
    """Training examples in the few-shot baseline's prompt: by default 4, or one of each class. 0 leaves it out."""


class TrackingConfig(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    uri: str | None = Field(None, repr=False)
    """An MLflow server or database. The default is `MLFLOW_TRACKING_URI`, else SQLite in the store."""
    experiment: str | None = Field(None, min_length=1, max_length=400)
    """The MLflow experiment, which holds this one sweep. The default is `name`. On Databricks it is a path."""


def _losses(train: TrainConfig, space: Space) -> list[LossName]:
    return space.extremes("train.loss") if space.settings else [train.loss]


@dataclass(frozen=True)
class FinalOf:
    """The sweep whose winner `final` trained, and that trial's params."""

    sweep: str
    params: dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """The file and the `--set` that gave a spec, for commands that run it again. It does not tell specs apart."""

    file: Path | None = field(default=None, compare=False)
    overrides: tuple[str, ...] = field(default=(), compare=False)
    final_of: FinalOf | None = field(default=None, compare=False)


class Spec(TrialConfig):
    model_config = ConfigDict(hide_input_in_errors=True)

    name: Annotated[str, AfterValidator(_folder_name)] = "sweep"
    """Names the study and the MLflow experiment. The default is the file's stem."""
    space: SkipJsonSchema[Space] = Space()
    """The settings to vary: choices, a range, or a list of cases."""
    search: SearchConfig = Field(SearchConfig(), validate_default=True)
    baseline: BaselineConfig = BaselineConfig()
    judge: JudgeConfig = JudgeConfig()
    tracking: TrackingConfig = TrackingConfig()
    folder: SkipJsonSchema[Path] = Field(default_factory=Path.cwd)
    notices: SkipJsonSchema[tuple[str, ...]] = ()
    origin: SkipJsonSchema[Origin] = Origin()

    @field_validator("folder")
    @classmethod
    def _absolute_folder(cls, folder: Path) -> Path:
        return folder.absolute()

    @field_validator("search")
    @classmethod
    def _default_objective(cls, search: SearchConfig, info: ValidationInfo) -> SearchConfig:
        if "objective" in search.model_fields_set or not {"train", "space"} <= info.data.keys():
            return search
        supervised = _losses(info.data["train"], info.data["space"]) == ["sft"]
        if supervised:
            return search
        return search.model_copy(update={"objective": "preference_accuracy"})

    @property
    def losses(self) -> list[LossName]:
        """Each loss that a trial can have."""
        return _losses(self.train, self.space)

    @property
    def prefers(self) -> bool:
        """Whether it trains or scores on bad answers, which must then be read."""
        return self.losses != ["sft"] or any(o.name == "preference_accuracy" for o in self.search.objectives)

    @property
    def learning_rate_key(self) -> str:
        """The key that holds the learning rate, or else the one that a command would most likely take it by."""
        return key_of("learning_rate", filter(self.has_effect, self.space.settings)) or "args.learning_rate"

    def present_values(self) -> dict[str, Any]:
        """Return the settings as they would be with no sweep. A command's are also in its own config file."""
        values = dict(self.space.settings)
        in_file = config_values(self.command.config)
        for key in self.space.keys:
            if key.startswith("args.") and values.get(key) is None:
                values[key] = _value_in(in_file, key.split(".")[1:])
        return values

    @property
    def modules(self) -> Path:
        return self.folder / (self.search.modules or "")

    def trial(self, params: Mapping[str, Any]) -> TrialConfig:
        return self.with_values({key: absolute(key, value, self.folder) for key, value in params.items()})

    @property
    def _points(self) -> int:
        return (self.space.size or 0) + sum(not self.space.on_grid(entry) for entry in self.search.start_with)

    @property
    def stops_by_itself(self) -> bool:
        """Whether the search decides how many trials there are."""
        return self.search.sampler == "tpe" and not self.search.trials and bool(set(self.space.keys) - {"seed"})

    @property
    def trial_count(self) -> int:
        """The most trials that the search may start, unless it stops by itself."""
        if self.space and self.search.sampler != "grid":
            return self.search.trials or DEFAULT_TRIALS
        return min(self.search.trials or self._points, self._points)

    @property
    def expected_trials(self) -> int:
        """The trials of a new sweep, which never runs a point twice. If it stops by itself, this is an estimate."""
        count = self.trial_count
        if self.stops_by_itself:
            screened = (case for case in self.space.dimensions if case.key not in ("seed", self.learning_rate_key))
            screens = sum(case.size - 1 if case.size and case.size <= 4 else 3 for case in screened)
            bracket = 4 if self.learning_rate_key in self.space.keys else 1
            count = (len(self.search.start_with) + bracket + screens) * self.seed_count
        return count if self.space.size is None else min(count, self._points)

    @property
    def seed_count(self) -> int:
        """How many seeds each configuration runs under."""
        return max((len(case.choices or ()) for case in self.space.cases("seed")), default=0) or 1
