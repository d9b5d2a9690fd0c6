"""The metrics that `evaluate` and `compare` score: those that were asked for, or else a sweep's objectives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.config import nest
from engine.data.split import PreparedData
from engine.errors import InputError
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.results import MetricSet
from orchestrator.evaluation.samples import Sample, some_training_answers
from orchestrator.metrics.judge import JudgeConfig
from orchestrator.metrics.scoring import refuse_unfit_metrics
from orchestrator.metrics.table import OBJECTIVES, Metric, MetricFunction, metric_named
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.objectives import Objective, load_metrics, with_minimized
from orchestrator.spec.values import own_reasons
from orchestrator.store.store import Store

Metrics = str | MetricFunction | Sequence[str | MetricFunction] | Mapping[str, MetricFunction]


def choose_metrics(
    stored: StoredSweep | None,
    store: Store,
    reporter: Reporter,
    given: Metrics,
    minimized: Sequence[str],
    required: Sequence[str],
    changes: Mapping[str, Any],
) -> MetricSet:
    """Return the metrics to score. `required` are the names in `--require`, and `changes` may change the judge."""
    known = stored.judge if stored else JudgeConfig()
    judge = JudgeConfig.model_validate(known.model_dump() | nest(changes).get("judge", {}))
    loader = _Loader(stored, judge, store.cache)
    if given:
        wanted = _asked_for(given, loader)
    elif stored:
        wanted = MetricSet.of(stored.objectives, stored.trusted_metrics(reporter.notify, judge))
    else:
        wanted = MetricSet()
    on_answers = {metric.name: metric for metric in wanted.on_answers}
    for name in required:
        if name in OBJECTIVES and metric_named(name).is_generated and name not in on_answers:
            on_answers |= loader.load(loader.objective(name))
    return replace(wanted, on_answers=with_minimized(list(on_answers.values()), minimized))


@dataclass(frozen=True)
class _Loader:
    stored: StoredSweep | None
    judge: JudgeConfig
    cache: Path

    def objective(self, name: str) -> Objective:
        """Return the objective of this name. The sweep's own is preferred, since it has a pattern and a direction."""
        own = self.stored.objectives if self.stored else ()
        try:
            objective = next((one for one in own if one.name == name), None) or Objective(name=name)
        except ValidationError as error:
            raise InputError(f"--metric: {'; '.join(own_reasons(error))}") from None
        if name == "retain_loss":
            raise InputError("--metric: retain_loss is the eval_loss of the file in data.retain; evaluate that file")
        if objective.metric.is_resource:
            raise InputError(f"--metric: {name} is measured in training, and not on a file")
        return objective

    def load(self, objective: Objective) -> dict[str, Metric]:
        folder = self.stored.folder if self.stored and objective in self.stored.objectives else Path.cwd()
        return {metric.name: metric for metric in load_metrics([objective], folder, self.judge, self.cache)}


def _asked_for(given: Metrics, loader: _Loader) -> MetricSet:
    on_answers: dict[str, Metric] = {}
    objectives = []
    for name, function in named(given):
        if function is None:
            objectives.append(loader.objective(name))
            on_answers |= loader.load(objectives[-1])
        elif not callable(function):
            raise InputError(f"the metric {name} is neither a name nor a function")
        else:
            while name in on_answers or not metric_named(name).is_generated:
                name += "_"
            on_answers[name] = Metric(name, function=function)
    first = next(named(given))[0]
    return replace(MetricSet.of(objectives, list(on_answers.values())), first=first)


def named(given: Metrics) -> Iterator[tuple[str, MetricFunction | None]]:
    if isinstance(given, Mapping):
        yield from given.items()
        return
    items = [given] if isinstance(given, str) or callable(given) else given
    yield from ((item, None) for item in items if isinstance(item, str))
    yield from ((getattr(item, "__name__", type(item).__name__), item) for item in items if not isinstance(item, str))


def refuse_unfit(sample: Sample, wanted: MetricSet, trained: PreparedData | None, is_asked_for: bool) -> None:
    """Refuse a metric that does not fit the file, before any time is spent."""
    if is_asked_for and wanted.preferences and not sample.has_bad_answers:
        raise InputError(f"--metric: preference_accuracy needs rejected or bad answers, and {sample.name} has none")
    if not wanted.on_answers:
        return
    right = sample.right_answers(wanted.on_answers)
    if right:
        where = "--metric" if is_asked_for else f"{sample.name}, for which --metric can name another"
        refuse_unfit_metrics(wanted.on_answers, right, some_training_answers(trained) if trained else (), where)
    elif is_asked_for:
        raise InputError(f"--metric: {wanted.on_answers[0].name} needs prompts, and {sample.name} is plain text")
