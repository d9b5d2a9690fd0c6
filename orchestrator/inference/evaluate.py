"""`evaluate`: adapters and their base model on the whole of a file, or on the held-out data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.config import FEWEST_NEW_TOKENS, FileSource, Sources, TrialConfig
from engine.data.seen import Seen
from engine.data.split import PreparedData
from engine.errors import InputError
from engine.files import file_digest
from engine.protocol import Answer, DataFile
from engine.units import counted
from orchestrator.base.processes import removed_if_killed
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.assessment import assess
from orchestrator.evaluation.results import MetricSet
from orchestrator.evaluation.samples import Sample, TrainOverlap, held_out_sample, read_whole
from orchestrator.evaluation.training_data import UNKNOWN_SPLIT, find_seen_data, has_known_examples, seen_by_trial
from orchestrator.inference.adapter import AdapterChoice, OpenAdapter, choose_adapter, open_adapter
from orchestrator.inference.metric_choice import Metrics, choose_metrics, refuse_unfit
from orchestrator.metrics.judge import JudgeConfig
from orchestrator.metrics.table import Metric
from orchestrator.results.held_out import held_out_file
from orchestrator.results.ranking import in_rank_order
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.loading import read_changes
from orchestrator.spec.overrides import Overrides
from orchestrator.store.eval_results import EvalResult, keep_eval_result
from orchestrator.store.identity import FOLDER_KEYS, config_digest
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import Cursor, TrialFiles
from orchestrator.tracking.writer import Writer

MAY_BE_SET = (
    "data.eval_cutoff_len",
    "data.encoding",
    "adapter.init_from",
    *(f"judge.{key}" for key in JudgeConfig.model_fields),
)


@dataclass(frozen=True)
class Evaluation:
    results: list[EvalResult]
    """From the best down."""
    ranked_by: str


def evaluate_trials(
    stored: StoredSweep,
    data: FileSource | None,
    reporter: Reporter,
    *,
    metrics: Metrics,
    minimized: Sequence[str] = (),
    required: Sequence[str],
    number: int | None,
    top: int | None,
    overrides: Overrides,
    device: str,
) -> Evaluation:
    """Score one trial, or the `top` ones, on a file or else on the held-out data."""
    numbers = [number] if top is None else _top_numbers(stored, number, top, reporter)
    choices = [choose_adapter(stored, one, overrides, reporter, also=MAY_BE_SET, asks=True) for one in numbers]
    changes = read_changes(overrides, lambda _: None)
    wanted = choose_metrics(stored, stored.store, reporter, metrics, minimized, required, changes)
    for choice in choices:
        if wanted.preferences:
            refuse_another_reference(choice.trial, choice.config)

    results = []
    base_answers: dict[str, dict[str, list[Answer]]] = {}  # by the file, which each prompt words differently
    with TemporaryDirectory() as name, removed_if_killed(Path(name)):
        for choice in choices:
            trained = find_seen_data(stored, choice.trial, choice.config, Path(name), reporter)
            if data is None:
                sample = _held_out(choice, trained, wanted, Path(name), reporter)
            else:
                called = Path(data.path).name + (f" ({data.sheet})" if data.sheet else "")
                sample = _file(choice, called, data, trained, wanted, Path(name), reporter)
            refuse_unfit(sample, wanted, trained, is_asked_for=bool(metrics))
            if not metrics:
                wanted = wanted.suited_to(sample.references())
            if not trained:
                unknown = "The training data is not here as it was, so any overlap with it is unknown"
                sample = replace(sample, notices=[*sample.notices, unknown])
            # Leave alone a limit that the user chose: one that is set now, or one under the default.
            fits_limit = (
                "generation.max_new_tokens" not in changes and choice.config.generation.limit >= FEWEST_NEW_TOKENS
            )
            with open_adapter(choice, device, reporter, near=None) as chosen:
                sample = replace(sample, notices=[*sample.notices, *chosen.check_prompt_format(reporter)])
                seen = _overlap(chosen, trained, sample, reporter) if trained else None
                result = assess(
                    chosen,
                    "file",
                    sample,
                    wanted,
                    seen,
                    reporter,
                    fits_limit=fits_limit,
                    base_answers=base_answers.setdefault(sample.file.digest, {}),
                )
                _keep(stored, choice.trial, result, chosen.scratch, reporter)
            results.append(result)
    return _ranked(results, wanted)


def _overlap(chosen: OpenAdapter, trained: PreparedData, sample: Sample, reporter: Reporter) -> TrainOverlap:
    start = Seen()
    if chosen.trial.config.adapter.init_from:  # the adapter's own keys include its start's, whose folder may be gone
        trial = chosen.trial.model_copy(update={"config": chosen.config})
        start = seen_by_trial(chosen.stored, trial, chosen.adapter, reporter)
    return TrainOverlap.between(trained, start, sample, chosen.config.data.group_by)


def _top_numbers(stored: StoredSweep, number: int | None, top: int, reporter: Reporter) -> list[int | None]:
    if number is not None or top < 1:
        raise InputError("--top takes a count of 1 or more, and cannot go with --trial")
    ordered = in_rank_order(stored.trials, stored.objectives, stored.winner())
    kept = (trial for trial in ordered if stored.with_adapter(trial))
    numbers: list[int | None] = [trial.number for trial in islice(kept, top)]
    if 0 < len(numbers) < top:
        reporter.notify(
            f"Only {counted(len(numbers), 'trial')} kept an adapter. `finesweep replay --trial N` trains a pruned one"
        )
    return numbers or [None]


def _ranked(results: list[EvalResult], wanted: MetricSet) -> Evaluation:
    names = [metric.name for metric in (*wanted.on_answers, *wanted.on_examples)]
    name = next((name for name in [wanted.first, *names] if name and name in results[0].metrics), "eval_loss")
    metric = Metric(name, results[0].metrics[name].direction)
    return Evaluation(sorted(results, key=lambda result: metric.cost(result.metrics[name].adapter)), name)


def _file(
    choice: AdapterChoice,
    name: str,
    data: Sources,
    trained: PreparedData | None,
    wanted: MetricSet,
    scratch: Path,
    reporter: Reporter,
) -> Sample:
    return read_whole(
        name,
        choice.config.data,
        data,
        system_prompt=choice.system_prompt.text,
        trained=trained,
        keep_bad=wanted.preferences,
        cache=scratch / "cache",
        reporter=reporter,
    )


def _held_out(
    choice: AdapterChoice, trained: PreparedData | None, wanted: MetricSet, scratch: Path, reporter: Reporter
) -> Sample:
    stored = choice.stored
    data = choice.config.with_values(stored.locations()).data
    if not has_known_examples(choice.trial):
        if isinstance(data.eval, float):
            raise InputError(
                f"there is no held-out data of {stored.name} to score: {UNKNOWN_SPLIT}. Give --data FILE, with rows "
                "that it did not train on, or name such a file in data.eval of a new sweep"
            )
        if data.eval != "none" and (trained or choice.format_changes):
            return _file(choice, "the held-out data", data.eval, trained, wanted, scratch, reporter)
    path = held_out_file(stored, choice.trial)
    if not path and trained and trained.digest == choice.trial.data_digest:
        path = trained.eval
    if not path:
        why = "it held nothing out" if choice.config.data.eval == "none" else "its data is not here as it was"
        raise InputError(f"there is no held-out data of {stored.name} to score, since {why}. Give --data FILE")
    return held_out_sample(DataFile(path=str(path), digest=file_digest(path)), data, trained, wanted.preferences)


def refuse_another_reference(trial: Trial, config: TrialConfig) -> None:
    """Raise if `adapter.init_from` or the base has changed, since preferences are scored against them."""
    folders = trial.config.with_values({key: config.flat()[key] for key in FOLDER_KEYS})
    if (trial.config.adapter.init_from or config.adapter.init_from) and (
        config_digest(folders, trial.data_digest) != trial.config_digest
    ):
        raise InputError(
            f"trial {trial.number} is measured against adapter.init_from, and {config.adapter.init_from} or the base "
            "model is not as it was. Say where it is with --set adapter.init_from=FOLDER"
        )


def _keep(stored: StoredSweep, trial: Trial, result: EvalResult, scratch: Path, reporter: Reporter) -> None:
    """Save the result in the store and in MLflow. A failure only warns, since the result is still worth showing."""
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
    writer = Writer(stored.tracking, stored.name, stored.source.experiment_tags(), lambda _: None)
    writer.finish(files)
    if not writer.close(0):
        cause = f"{stored.tracking.explain(writer.error)} " if writer.error else ""
        later = ""
        if stored.files(trial):
            later = " It is in the store, and the next `run` or `evaluate` sends it."
        reporter.say(f"{cause}The result has not wholly reached MLflow.{later}", "warning")
    reporter.status(None)
