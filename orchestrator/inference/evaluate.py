"""`evaluate`: a trial's adapter and its base on the whole of a file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from engine.config import TrialConfig
from engine.errors import InputError
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.assessment import assess
from orchestrator.evaluation.results import MetricSet
from orchestrator.evaluation.samples import Sample, TrainOverlap, read_whole
from orchestrator.inference.adapter import choose_adapter, find_training_data, open_adapter
from orchestrator.metrics.scoring import refuse_failing_metrics
from orchestrator.metrics.table import Metric, MetricFunction, metric_named
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.objectives import Objective, load_metrics
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.values import own_reasons
from orchestrator.store.eval_results import EvalResult, keep_eval_result
from orchestrator.store.identity import FOLDER_KEYS, config_digest
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import Cursor, TrialFiles
from orchestrator.tracking.runs import experiment_tags
from orchestrator.tracking.writer import Writer

Metrics = str | MetricFunction | Sequence[str | MetricFunction] | Mapping[str, MetricFunction]
_TRIED_ON = 64


def evaluate_file(
    stored: StoredSweep,
    data: str | Path,
    reporter: Reporter,
    *,
    metrics: Metrics,
    number: int | None,
    overrides: Overrides,
    device: str,
) -> EvalResult:
    also = ("data.eval_cutoff_len", "data.encoding", "adapter.init_from")
    choice = choose_adapter(stored, number, overrides, reporter, also=also)
    trial = choice.trial
    config = choice.config
    wanted = _wanted(stored, metrics, reporter)
    if wanted.preferences:
        _refuse_another_reference(trial, config)
    with open_adapter(choice, device, near=None) as chosen:
        path = os.path.abspath(os.path.expanduser(data))
        sample = read_whole(
            Path(path).name,
            config.data,
            path,
            system_prompt=choice.system_prompt.text,
            keep_bad=wanted.preferences,
            cache=chosen.scratch / "cache",
            reporter=reporter,
        )
        if metrics:
            _refuse_unfit(sample, wanted)
        else:
            wanted = wanted.suited_to(sample.references())
        trained = find_training_data(stored, trial, [stored.locations(), {}], chosen.scratch, reporter)
        seen = TrainOverlap.between(trained, sample, config.data.group_by) if trained else None
        if not seen:
            unknown = "The training data is not here as it was, so any overlap with it is unknown"
            sample = replace(sample, notices=[*sample.notices, unknown])
        result = assess(chosen, "file", sample, wanted, seen, reporter)
        _keep(stored, trial, result, chosen.scratch, reporter)
    return result


def _refuse_another_reference(trial: Trial, config: TrialConfig) -> None:
    """Preferences are gains over `adapter.init_from`."""
    folders = trial.config.with_values({key: config.flat()[key] for key in FOLDER_KEYS})
    if (trial.config.adapter.init_from or config.adapter.init_from) and (
        config_digest(folders, trial.data_digest) != trial.config_digest
    ):
        raise InputError(
            f"trial {trial.number} is measured against adapter.init_from, and {config.adapter.init_from} or the base "
            "model is not as it was. Say where it is with --set adapter.init_from=FOLDER"
        )


def _wanted(stored: StoredSweep, given: Metrics, reporter: Reporter) -> MetricSet:
    """Return the metrics to score: with none given, the sweep's objectives."""
    if not given:
        return MetricSet.of(stored.objectives, stored.trusted_metrics(reporter.notify))
    on_answers: dict[str, Metric] = {}
    objectives = []
    for name, function in _named(given):
        if function is None:
            objective = _objective(name, stored)
            objectives.append(objective)
            folder = stored.folder if objective in stored.objectives else Path.cwd()
            on_answers |= {metric.name: metric for metric in load_metrics([objective], folder)}
        elif not callable(function):
            raise InputError(f"the metric {name} is neither a name nor a function")
        else:
            while name in on_answers or not metric_named(name).is_generated:
                name += "_"
            on_answers[name] = Metric(name, function=function)
    return MetricSet.of(objectives, list(on_answers.values()))


def _named(given: Metrics) -> Iterator[tuple[str, MetricFunction | None]]:
    if isinstance(given, Mapping):
        yield from given.items()
        return
    items = [given] if isinstance(given, str) or callable(given) else given
    yield from ((item, None) for item in items if isinstance(item, str))
    yield from ((getattr(item, "__name__", type(item).__name__), item) for item in items if not isinstance(item, str))


def _objective(name: str, stored: StoredSweep) -> Objective:
    """The sweep's own of that name has its pattern and direction."""
    try:
        objective = next((own for own in stored.objectives if own.name == name), None) or Objective(name=name)
    except ValidationError as error:
        raise InputError(f"--metric: {'; '.join(own_reasons(error))}") from None
    if name == "retain_loss":
        raise InputError("--metric: retain_loss is the eval_loss of the file in data.retain; evaluate that file")
    if objective.metric.is_resource:
        raise InputError(f"--metric: {name} is measured in training, and not on a file")
    return objective


def _refuse_unfit(sample: Sample, wanted: MetricSet) -> None:
    """Refuse a metric that does not fit the file, before any time is spent."""
    if wanted.preferences and not sample.has_bad_answers:
        raise InputError(f"--metric: preference_accuracy needs rejected or bad answers, and {sample.name} has none")
    if wanted.on_answers:
        references = sample.references()
        if not references:
            raise InputError(f"--metric: {wanted.on_answers[0].name} needs prompts, and {sample.name} is plain text")
        refuse_failing_metrics(wanted.on_answers, references[:_TRIED_ON], "--metric")


def _keep(stored: StoredSweep, trial: Trial, result: EvalResult, scratch: Path, reporter: Reporter) -> None:
    """The result is worth showing even if it can be kept nowhere."""
    try:
        files = stored.files(trial)
        if not files:  # a replay, or a sweep that is on a server only
            files = TrialFiles(scratch / "trial")
            files.folder.mkdir()
            files.move_cursor(Cursor(target=stored.tracking.address or "store", run_id=trial.run_id))
        keep_eval_result(files, result)
    except OSError as error:
        reporter.say(f"The result could not be kept: {error}", "warning")
        return
    reporter.status("Writing to MLflow")
    writer = Writer(stored.tracking, stored.name, experiment_tags(stored.info) if stored.info else {}, lambda _: None)
    writer.finish(files)
    if not writer.close(0):
        cause = f"{stored.tracking.explain(writer.error)} " if writer.error else ""
        later = ""
        if stored.files(trial):
            later = " It is in the store, and the next `run` or `evaluate` sends it."
        reporter.say(f"{cause}The result has not wholly reached MLflow.{later}", "warning")
    reporter.status(None)
