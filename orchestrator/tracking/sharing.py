"""What a tracking server gets: only what is listed here as safe. Everything else stays in the store.

The store keeps the whole record, and it is filtered on its way out. That also covers what an earlier release wrote.
"""

import builtins
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import yaml

from engine.config import TrialConfig, nest
from engine.failures.logs.settings import Settings
from engine.failures.modes import Failure, Finding, Mode, Phase
from engine.failures.remedies import advise, remedy_for
from engine.protocol import CHECK_FILE
from orchestrator.spec.secrets import holds_secret
from orchestrator.spec.writing import as_text, dump_yaml
from orchestrator.store.baselines import BASELINE_SCORES, BASELINES
from orchestrator.store.eval_results import EVAL_RESULTS, EvalResult, read_eval_results
from orchestrator.store.journal import Event, metric_key
from orchestrator.store.recorder import outcome_tags, run_name, settings_tags
from orchestrator.store.records import Trial
from orchestrator.store.tags import WITHHELD_DIGEST, trial_of
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, ROW_SCORES, SYSTEM_PROMPT, TrialFiles
from orchestrator.tracking.withholding import (
    shared_metrics,
    shared_params,
    shared_settings,
    shared_value,
    withheld_digest,
)

# Tags that hold only numbers, digests, our own words, or facts about the machine.
_PLAIN_TAG = re.compile(
    r"run\.(key|kind)|sweep\.id|config\.digest|replay\.of|hardware(\.\w+)?|version\..+|execution\.\w+|"
    r"data\.(digest|examples|cut|skipped|tokens)|failure\.(mode|phase|step|predicted)|"
    r"trial\.(number|state|start_with|shares_answers|draw|added|retry_of|total_steps|fingerprint|metrics|"
    r"rungs|rung_scores|promoted_at|runs_whole)"
)
# Tags that hold the user's text. They are written again, from the shared form of the trial.
_REWRITTEN_TAG = re.compile(
    r"mlflow\.(runName|note\.content|loggedArtifacts)|trial\.(params|config\.\d+)|replay\.changes|"
    r"failure\.(evidence|remedy)"
)
_ATTEMPT_OUTCOME = re.compile(
    rf"complete|stopped|the worker was lost|({'|'.join(get_args(Mode))}) in ({'|'.join(get_args(Phase))}) at step \d+"
)
_EVIDENCE_WITHHELD = "may quote private data, so it is only in the store that ran the trial"

_SPEC = "spec.yaml"
_ADAPTER_CONFIG = "adapter_config.json"
_PLAIN_FILES = (
    ROW_SCORES,
    BASELINE_SCORES,
    SYSTEM_PROMPT,
    "adapter/adapter_model.safetensors",
    "adapter/adapter_model.bin",
    f"adapter/{CHECK_FILE}",
)
_BASE_KEYS = ("base_model_name_or_path", "revision")
# The settings of `peft` that name its own options or a model's layers.
_PEFT_NAMES = re.compile(
    r"peft_type|peft_version|task_type|auto_mapping|bias|init_lora_weights|megatron_core|(rank|alpha|layers)_pattern|"
    r"(target|exclude|feedforward)_modules|target_parameters|modules_to_(save|tie)|trainable_token_indices"
)
_MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|.+\.gguf|Modelfile|chat_template\.jinja|merges\.txt|"
    r"(config|(adapter|generation|tokenizer|processor|preprocessor)_config|special_tokens_map|added_tokens)\.json|"
    r"(tokenizer|vocab)\.(json|txt|model)"
)
_RESULT_FIELDS = {"kind", "trial", "source", "data_digest", "examples", "metrics", "overlap"}


def shared_trial(trial: Trial) -> Trial:
    config = trial.config.with_values(shared_settings(trial.config.flat(), trial.params))
    return trial.model_copy(
        update={
            "config": config,
            "params": shared_params(trial.params),
            "replay": trial.replay and shared_settings(trial.replay, trial.params),
            "failure": trial.failure and _shared_failure(trial.failure, config),
            "withheld_digest": trial.withheld_digest or withheld_digest(trial.config, trial.params),
            "observed": None,
        }
    )


def _shared_failure(failure: Failure, config: TrialConfig) -> Failure:
    """Rebuild the evidence and the remedy from the mode alone, since either may quote a row of the data."""
    kinds = [name for name in re.findall(r"\b[A-Z]\w*Error\b", failure.evidence) if hasattr(builtins, name)]
    evidence = f"{kinds[0]}: its message {_EVIDENCE_WITHHELD}" if kinds else f"The evidence {_EVIDENCE_WITHHELD}"
    finding = Finding(failure.mode, "")
    if config.has_effect("optimizer.lr"):
        remedy = remedy_for(finding, config)
    else:
        settings = Settings(own_words=True)
        for name, value in config.args.items():
            if isinstance(value, int | float):
                settings.add(f"--{name} {as_text(value)}")
        remedy = advise(finding, settings)
    return failure.model_copy(update={"evidence": evidence, "remedy": remedy})


def shared_result(result: EvalResult) -> EvalResult:
    """Return the scores alone. Answers and the names of classes are the user's data, and a notice may quote them."""
    return EvalResult(**{name: value for name, value in result if name in _RESULT_FIELDS})


def _tags_until(files: TrialFiles, offset: int | None = None) -> dict[str, str]:
    events = (event for event, end in files.journal.events() if offset is None or end <= offset)
    return {key: text for event in events for key, text in event.tags.items()}


def shared_events(batch: Sequence[tuple[Event, int]], files: TrialFiles) -> list[Event]:
    """Return what a server gets of these events, which come with the offsets where they end in the trial's journal."""
    events = [_shared_event(event, files, end) for event, end in batch]
    path = files.artifacts / _SPEC
    spec = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    if "command" not in spec:  # no program has named a metric
        return events
    names = [objective["name"] for objective in spec.get("search", {}).get("objective", ())]
    return [_with_shared_metrics(event, {*names, *map(metric_key, names)}) for event in events]


def _with_shared_metrics(event: Event, objectives: Collection[str]) -> Event:
    if event.folder in (EVAL_RESULTS, BASELINES):  # finesweep scored and named these itself
        return event
    tags = dict(event.tags)
    if "trial.metrics" in tags:
        tags["trial.metrics"] = as_text(shared_metrics(json.loads(tags["trial.metrics"]), objectives))
    return event.model_copy(update={"tags": tags, "metrics": shared_metrics(event.metrics, objectives)})


def _shared_event(event: Event, files: TrialFiles, end: int) -> Event:
    tags = {key: text for key, text in event.tags.items() if _PLAIN_TAG.fullmatch(key)}
    tags |= {key: _shared_attempt(text) for key, text in event.tags.items() if re.fullmatch(r"attempt\.\d+", key)}
    params = {}
    if event.params or any(map(_REWRITTEN_TAG.fullmatch, event.tags)):
        recorded = _tags_until(files, end)
        trial = shared_trial(trial_of(recorded))
        params = {key: as_text(value) for key, value in trial.config.flat().items() if key in event.params}
        tags |= {key: text for key, text in _rewritten_tags(trial, event).items() if key in event.tags}
        if "trial.config.0" in event.tags:
            # The server may hold more pieces, of earlier settings.
            tags |= {key: " " for key in recorded if key.startswith("trial.config.")}
            tags |= settings_tags(trial) | {WITHHELD_DIGEST: trial.withheld_digest or "none"}
    return event.model_copy(update={"tags": tags, "params": params})


def _rewritten_tags(trial: Trial, event: Event) -> dict[str, str]:
    tags = outcome_tags(trial) | {
        "mlflow.runName": run_name(trial),
        "trial.params": as_text(trial.params),
        "replay.changes": as_text(trial.replay),
    }
    if trial.shares_answers:  # it names the table of answers
        tags["mlflow.loggedArtifacts"] = event.tags.get("mlflow.loggedArtifacts", "")
    return tags


def _shared_attempt(text: str) -> str:
    """Return the plan, and its outcome unless that is the text of an exception."""
    plan, _, outcome = text.partition(": ")
    known = _ATTEMPT_OUTCOME.match(outcome)
    if known:
        return f"{plan}: {known[0]}"
    return f"{plan}: failed" if outcome else plan


@contextmanager
def shared_copy(files: TrialFiles) -> Iterator[Path]:
    """Yield a folder with those of the trial's artifacts that may leave the store. No log is among them."""
    with TemporaryDirectory() as name:
        copy = Path(name)
        for result in read_eval_results(files.artifacts / EVAL_RESULTS):
            _write(copy / EVAL_RESULTS / f"{result.key}.json", shared_result(result).model_dump_json())
        tags = _tags_until(files)
        if tags:  # the journal that `evaluate` makes for a server's trial has only results
            _copy_own_files(trial_of(tags), files, copy)
        yield copy


def _copy_own_files(trial: Trial, files: TrialFiles, copy: Path) -> None:
    for name in (*_PLAIN_FILES, *((ANSWERS, BASE_ANSWERS) if trial.shares_answers else ())):
        if (files.artifacts / name).is_file():
            _link(copy / name, files.artifacts / name)
    if (files.artifacts / _SPEC).is_file():
        _write(copy / _SPEC, _shared_spec(files.artifacts / _SPEC, trial.params))
    if (files.adapter / _ADAPTER_CONFIG).is_file():
        settings = _adapter_config(files.adapter / _ADAPTER_CONFIG)
        known = [trial.config.model.name, trial.config.model.revision, *shared_params(trial.params).values()]
        settings |= {key: None for key in _BASE_KEYS if settings.get(key) not in known}
        _write(copy / "adapter" / _ADAPTER_CONFIG, json.dumps(settings, indent=2))


@contextmanager
def shared_export(trial: Trial, folder: Path, files: Sequence[Path]) -> Iterator[Path]:
    """Yield a folder with what may be registered of an export."""
    # Beside the model, a command's export has whatever its program wrote, and how to train it again.
    is_all_ours = not trial.config.has_effect("command.run")
    with TemporaryDirectory() as name:
        copy = Path(name)
        for file in files:
            if file == Path(_ADAPTER_CONFIG):
                _write(copy / file, json.dumps(_adapter_config(folder / file), indent=2))
            elif is_all_ours or _MODEL_FILE.fullmatch(file.as_posix()):
                _link(copy / file, folder / file)
        yield copy


def _shared_spec(path: Path, params: Mapping[str, Any]) -> str:
    tree = yaml.safe_load(path.read_bytes())
    theirs = {f"{part}.{key}": value for part in ("command", "args") for key, value in tree.get(part, {}).items()}
    return dump_yaml(tree | nest(shared_settings(theirs, params)))


def _adapter_config(path: Path) -> dict[str, Any]:
    """Return the settings that load the adapter. Some programs put all of their arguments in this file."""
    try:
        settings = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError):
        return {}
    shared = {}
    for key, value in settings.items():
        is_plain = shared_value({key: value}) == {key: value} and not holds_secret(key, value)
        if isinstance(value, dict) and not key.endswith("_config"):  # its keys may be classes, as in `label2id`
            is_plain = False
        if is_plain or key in _BASE_KEYS or _PEFT_NAMES.fullmatch(key):
            shared[key] = value
    return shared


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _link(path: Path, source: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(source.absolute())
