"""`evaluate`: a trial's adapter and its base on the whole of a file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from engine.config import TrialConfig
from engine.errors import InputError
from orchestrator.export import winner
from orchestrator.export.training_data import find_training_data
from orchestrator.judge.assessment import Candidate, assess
from orchestrator.judge.files import Sample, Seen, read_whole
from orchestrator.judge.scores import Wanted
from orchestrator.report.progress import Progress
from orchestrator.search.objectives import Metric, load_metrics, try_metrics
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.schema import Objective
from orchestrator.spec.values import own_reasons
from orchestrator.store import judgements
from orchestrator.store.identity import FOLDER_KEYS, config_digest
from orchestrator.store.judgements import Judgement
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import Cursor, TrialFiles
from orchestrator.sweep.stored import StoredSweep
from orchestrator.tracking.runs import experiment_tags
from orchestrator.tracking.writer import Writer

Metrics = str | Metric | Sequence[str | Metric] | Mapping[str, Metric]
_TRIED_ON = 64
_OF_A_FILE = ("eval_loss", "eval_bits_per_byte", "preference_accuracy")


def evaluate(
    stored: StoredSweep,
    data: str | Path,
    metrics: Metrics,
    number: int | None,
    overrides: Overrides,
    device: str,
    progress: Progress,
) -> Judgement:
    also = ("data.eval_cutoff_len", "data.encoding", "adapter.init_from")
    choice = winner.choose(stored, number, overrides, progress, also=also)
    trial, config = choice.trial, choice.config
    wanted = _wanted(stored, metrics, progress)
    if wanted.preferences:
        _refuse_another_reference(trial, config)
    with winner.opened(choice, device, near=None) as chosen:
        path = os.path.abspath(os.path.expanduser(data))
        sample = read_whole(
            Path(path).name,
            config.data,
            path,
            system_prompt=choice.system_prompt.text,
            keep_bad=wanted.preferences,
            cache=chosen.scratch / "cache",
            progress=progress,
        )
        if metrics:
            _refuse_unfit(sample, wanted)
        else:
            wanted = wanted.suited_to(sample.references())
        trained = find_training_data(stored, trial, [stored.locations(), {}], chosen.scratch, progress)
        if not (seen := Seen.between(trained, sample, config.data.group_by) if trained else None):
            unknown = "The training data is not here as it was, so any overlap with it is unknown"
            sample = replace(sample, notices=[*sample.notices, unknown])
        candidate = Candidate(trial.number, config, chosen.adapter, chosen.worker)
        judgement = assess(candidate, "file", sample, wanted, seen, progress)
        _keep(stored, trial, judgement, chosen.scratch, progress)
    return judgement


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


def _wanted(stored: StoredSweep, given: Metrics, progress: Progress) -> Wanted:
    """With none given, the sweep's objectives."""
    if not given:
        return Wanted.of(stored.objectives, stored.trusted_metrics(progress.note_once))
    functions: dict[str, Metric] = {}
    objectives = []
    for name, metric in _named(given):
        if metric is None:
            objectives.append(objective := _objective(name, stored))
            functions |= load_metrics([objective], stored.folder if objective in stored.objectives else Path.cwd())
        elif not callable(metric):
            raise InputError(f"the metric {name} is neither a name nor a function")
        else:
            while name in (*functions, *_OF_A_FILE):
                name += "_"
            functions[name] = metric
    return Wanted.of(objectives, functions)


def _named(given: Metrics) -> Iterator[tuple[str, Metric | None]]:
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
    if not objective.generated and name not in _OF_A_FILE:
        raise InputError(f"--metric: {name} is measured in training, and not on a file")
    return objective


def _refuse_unfit(sample: Sample, wanted: Wanted) -> None:
    """Before any time is spent."""
    if wanted.preferences and not sample.has_bad_answers:
        raise InputError(f"--metric: preference_accuracy needs rejected or bad answers, and {sample.name} has none")
    if wanted.on_answers:
        if not (references := sample.references()):
            raise InputError(f"--metric: {min(wanted.on_answers)} needs prompts, and {sample.name} is plain text")
        try_metrics(dict(wanted.on_answers), references[:_TRIED_ON], "--metric")


def _keep(stored: StoredSweep, trial: Trial, judgement: Judgement, scratch: Path, progress: Progress) -> None:
    """The result is worth showing even if it can be kept nowhere."""
    try:
        if not (files := stored.files(trial)):  # a replay, or a sweep that is on a server only
            files = TrialFiles(scratch / "trial")
            files.folder.mkdir()
            files.move_cursor(Cursor(target=stored.tracking.address or "store", run_id=trial.run_id))
        judgements.keep(files, judgement)
    except OSError as error:
        return progress.note(f"The result could not be kept: {error}", "yellow")
    progress.status("Writing to MLflow")
    writer = Writer(stored.tracking, stored.name, experiment_tags(stored.info) if stored.info else {}, lambda _: None)
    writer.finish(files)
    if not writer.close(0):
        cause = f"{stored.tracking.explain(writer.error)} " if writer.error else ""
        later = " It is in the store, and the next `run` or `evaluate` sends it." if stored.files(trial) else ""
        progress.note(f"{cause}The result has not wholly reached MLflow.{later}", "yellow")
    return progress.status(None)
