"""What ranks a sweep's trials: a metric, with the options that the spec gives it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from engine.config import LossName, Section
from engine.errors import InputError
from engine.scores import MonitorMetric
from orchestrator.base.functions import ImportedFunction, source_digest
from orchestrator.base.hosting import callers_function
from orchestrator.metrics.fitting import why_not_pattern
from orchestrator.metrics.judge import Judge, JudgeConfig
from orchestrator.metrics.table import METRICS, OBJECTIVES, Direction, Metric, MetricFunction, metric_named
from orchestrator.metrics.text import exact_match_values
from orchestrator.spec.problems import shortened, suggestion

SHARED_NAMES = ("accuracy", "f1", "exact_match", "bleu")
"""Generated metrics that a program may well report by itself."""
_DIRECTIONS: dict[Direction, str] = {
    "minimize": "loss|perplexity|ppl|error|wer|cer|mse|rmse|mae",
    "maximize": (
        r"accuracy|accuracies|acc|f1|reward|precision|recall|auc|exact_match|bleu.*|rouge.*"
        r"|n?dcg|mrr|map|hit_rate|(hits?|pass)(?=@|_at_)"
    ),
}
# As in ndcg@10, map@0.5, recall_at_5, ndcg_cut_10 and map_50
_CUTOFF = r"(@|_at_|_cut_|_)(k|\d[\d.:-]*)"


def direction_of(name: str) -> Direction | None:
    """Return the direction of a reported metric, where the end of its name makes that plain."""
    for direction, endings in _DIRECTIONS.items():
        if re.fullmatch(rf"(?i)(.*[_/ -])?({endings})({_CUTOFF})?", name):
            return direction
    return None


def _is_function(name: str) -> bool:
    module, _, function = name.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), function))


def is_scored_only_by_us(name: str) -> bool:
    """Return whether this objective is scored on generated answers, even when a program trains."""
    return _is_function(name) or (name in OBJECTIVES and METRICS[name].is_generated and name not in SHARED_NAMES)


def _objective_name(name: str) -> str:
    if name in OBJECTIVES or _is_function(name):
        return name
    raise ValueError(f"{shortened(name)!r} is not an objective, nor a module:function; {suggestion(name, OBJECTIVES)}")


ObjectiveName = Annotated[str, AfterValidator(_objective_name), Field(examples=OBJECTIVES)]


class Objective(Section):
    name: str = Field(min_length=1, examples=OBJECTIVES)
    """A built-in objective, or your own `module:function`."""
    direction: Literal["minimize", "maximize"] = "maximize"
    """Built-in objectives know theirs."""
    pattern: str | None = None
    """For `exact_match`: a regular expression that extracts the answer."""
    reported: bool | None = None
    """The program in `command` reports it. That is implied there, except for the names that only finesweep has."""

    @model_validator(mode="before")
    @classmethod
    def _own_direction(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("direction") is None:
            return given | {"direction": metric_named(str(given.get("name"))).direction}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.reported:
            if self.pattern is not None:
                raise ValueError("a command's metric takes no pattern")
            return self
        _objective_name(self.name)
        if self.name in METRICS and METRICS[self.name].direction != self.direction:
            raise ValueError(f"the direction of {self.name} is {METRICS[self.name].direction}")
        if self.pattern is not None and self.name != "exact_match":
            raise ValueError(f"only exact_match takes a pattern, and this is {self.name}")
        try:
            re.compile(self.pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"the pattern is not a regular expression: {error}") from None
        return self

    @property
    def is_built_in(self) -> bool:
        """Whether it needs none of the user's Python modules."""
        return self.name in METRICS or bool(self.reported)

    @property
    def metric(self) -> Metric:
        """Its entry in the table, with its pattern. A user's own has no function until `load_metrics` finds that."""
        if self.reported:
            return Metric(self.name, self.direction, source="reported")
        if self.pattern is not None:
            return replace(
                METRICS[self.name],
                of_answers=partial(exact_match_values, pattern=self.pattern),
                why_unfit=partial(why_not_pattern, self.pattern),
            )
        return METRICS.get(self.name) or Metric(self.name, self.direction)

    @property
    def scored_as(self) -> Metric:
        """The metric that scores single examples for it. A program that reports it may leave that to us."""
        ours = METRICS.get(self.name)
        if self.reported and ours and self.name in ("eval_loss", *SHARED_NAMES) and ours.direction == self.direction:
            return ours
        return self.metric


Objectives = ObjectiveName | Objective | Annotated[tuple[ObjectiveName | Objective, ...], Field(min_length=1)]


def monitor_metric(objectives: Sequence[Objective], losses: Sequence[LossName]) -> MonitorMetric:
    """Return the curve that follows a trial: the first objective that each evaluation measures.

    Failing that, it is `eval_loss`, or `preference_accuracy` if any loss is a preference loss. Those often raise
    `eval_loss`, so the first step would win.
    """
    for objective in objectives:
        for name in get_args(MonitorMetric):
            if name == objective.name:
                return name
    return "eval_loss" if set(losses) == {"sft"} else "preference_accuracy"


def checkpoint_metric(objectives: Sequence[Objective]) -> Metric | None:
    """Return the generated metric that picks a trial's best step, unless an earlier objective does that."""
    for objective in objectives:
        if objective.metric.is_generated:
            return objective.metric
        if objective.name in get_args(MonitorMetric):
            break
    return None


def loss_metric(objectives: Sequence[Objective]) -> str:
    """Return the held-out loss that compares across the sweep's models."""
    if any(objective.name == "eval_bits_per_byte" for objective in objectives):
        return "eval_bits_per_byte"
    return "eval_loss"


def load_metrics(objectives: Sequence[Objective], folder: Path, judge: JudgeConfig, cache: Path) -> list[Metric]:
    """Return the metrics that these objectives score on generated answers. A user's module is sought in `folder`."""
    metrics: dict[str, Metric] = {}
    for objective in objectives:
        metric = objective.scored_as
        if not objective.is_built_in:
            function = _users_function(objective.name, folder)
            metric = replace(metric, function=function, revision=source_digest(function))
        if metric.is_generated:
            metrics[metric.name] = metric
    for metric in list(metrics.values()):
        for name in metric.beside:
            metrics.setdefault(name, METRICS[name])
    if "judge_score" in metrics:
        grader = Judge(judge, cache)
        metrics["judge_score"] = replace(metrics["judge_score"], of_answers=grader.values, explain=grader.reason)
        metrics["judge_failures"] = replace(metrics["judge_failures"], of_answers=grader.failure_values)
    return list(metrics.values())


def with_minimized(metrics: Sequence[Metric], names: Sequence[str]) -> list[Metric]:
    """Return the metrics, of which the user's own with these names are better when lower."""
    own = [metric.name for metric in metrics if metric.function]
    for name in names:
        if name not in own:
            raise InputError(f"--minimize is for your own metrics, and {name} is not among those that are scored")
    return [replace(metric, direction="minimize") if metric.name in names else metric for metric in metrics]


def _users_function(name: str, folder: Path) -> MetricFunction:
    """Find a `module:function`: beside the spec first, and then in a module that the calling program has imported."""
    module_name, _, function_name = name.partition(":")
    file = folder.joinpath(*module_name.split(".")).with_suffix(".py")
    if module_name == "__main__" or not file.is_file():
        function = callers_function(module_name, function_name)
        if function:
            return function
    if module_name == "__main__":
        raise InputError(f"search.objective: {name} is a function of the program that ran the sweep")
    try:
        return ImportedFunction(name, folder)
    except Exception as error:
        raise InputError(
            f"search.objective: cannot load {name} from {folder}: {type(error).__name__}: {error}"
        ) from None
