"""A first spec for a data file: its model, loss, objective and system prompt, and what the data asks of a sweep."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from engine.config import DataConfig, FileSource, nest
from engine.data import names
from engine.data.rows import Template
from engine.data.shapes import recognise
from engine.data.sources import read_sources
from engine.errors import InputError
from orchestrator.init.draft import Draft
from orchestrator.init.instruction import class_instruction, task_instruction
from orchestrator.init.machine import Machine
from orchestrator.init.sample import Sample, estimated_tokens, read_sample
from orchestrator.init.sizing import HELD_OUT_SHARE, Needs, Size, needs_of, settings_of, unmeasured_size
from orchestrator.metrics.fitting import task_metric, why_not_labels
from orchestrator.spec.learning_rate import ALPHA
from orchestrator.spec.paths import absolute

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first that fits: a backend, the GiB that it needs, and the model.
_MODELS = (
    ("cuda", 36, "Qwen/Qwen2.5-7B-Instruct"),
    ("cuda", 10, "Qwen/Qwen2.5-1.5B-Instruct"),
    ("cuda", 4, "Qwen/Qwen2.5-0.5B-Instruct"),
    ("mps", 15, "Qwen/Qwen2.5-0.5B-Instruct"),
)
_MANY_EXAMPLES = 1000
_LEAST_ROOM = 64  # Tokens for the prompt and the answer, beside the template and the tools.
_FEW_CLASSES = 5
_USES_OF_A_CLASS = 4
# Until the model has been read, its hidden size is taken to be that of one that suits the machine.
_CPU_WIDTH = 700
_GPU_WIDTH = 2000
_TASKS = {
    "tool_call_match": "The assistant calls tools",
    "json_f1": "The answers are JSON",
    "numeric_match": "The answers end in a number",
    "multilabel_f1": "The answers are lists of labels",
}
_COMMENTS = {
    "model.name": "a Hub id or a folder",
    "data.eval": "the share held out for scoring; or a file",
    "data.system": "tells the model its task; exports and a tracking server get it too",
    "data.cutoff_len": "tokens; longer examples are cut",
    "adapter.alpha": "fixed, so that one learning rate suits every rank",
    "space.optimizer.lr": "a range; a shorter run wants a higher one",
    "space.adapter.rank": "choices",
    "search.trials": "raise it and run again to search on",
    "search.pruner": "only whole runs can compare learning rates",
    "search.confirm": "new seeds for the two leaders, to tell the lead from luck",
    "search.time": "a ceiling; raise it with search.trials or train.steps",
}


@dataclass(frozen=True, kw_only=True)
class Starter(Draft):
    """A draft whose size can still be changed."""

    needs: Needs
    has_data: bool
    has_turns: bool
    """The data is not plain text."""

    def resize(self, size: Size, width: int) -> None:
        for key, value in settings_of(size, self.needs, width).items():
            if value is None:
                self.settings.pop(key, None)
            else:
                self.settings[key] = value

    def resized(self, size: Size, width: int) -> Self:
        copy = replace(self, settings=dict(self.settings))
        copy.resize(size, width)
        return copy


def starter(data: FileSource | None, out: Path, given: dict[str, Any], machine: Machine) -> Starter:
    """Return a spec for the folder `out`, before the model has been read or the machine timed.

    `given` has the settings that the user chose, with `data.train` for the path of `data`.
    """
    fitting = (model for backend, gib, model in _MODELS if backend == machine.backend and machine.memory_gib >= gib)
    settings: dict[str, Any] = {"model.name": next(fitting, SMALL_MODEL), "data.train": "./train.jsonl"}
    settings |= {"data.eval": HELD_OUT_SHARE} | given | {"adapter.targets": "all", "adapter.alpha": ALPHA}
    draft = Draft(settings, [f"Sized for {machine.name} with {machine.memory_gib:.0f} GiB."], dict(_COMMENTS))
    if data is None:
        draft.notes.append("Set data.train to your file, or run init again with --data FILE.")
        sample = Sample(lengths=[200], fixed=[40], trained=[100], kinds=Counter(good=_MANY_EXAMPLES))
        classes = 0
    else:
        sample, classes = _fit_to_data(draft, data, out)
    on_cpu = machine.backend == "cpu"
    usual = _usual_cutoff(sample.lengths, 512 if on_cpu else 4096)
    settings["data.cutoff_len"] = cutoff = _fitting_cutoff(sample, usual, 8192 if on_cpu else 32768)
    if cutoff > usual:
        draft.notes.append(f"data.cutoff_len is {cutoff:,}, as {usual:,} tokens would lose too much of the data.")
    needs = needs_of(
        sample,
        cutoff=cutoff,
        loss=settings.get("train.loss", "sft"),
        classes=classes,
        generates="search.objective" in settings,
        on_cpu=on_cpu,
    )
    has_turns = not (sample.first and sample.first.plain)
    sized = Starter(**vars(draft), needs=needs, has_data=data is not None, has_turns=has_turns)
    sized.resize(unmeasured_size(needs, machine.backend), _CPU_WIDTH if on_cpu else _GPU_WIDTH)
    return sized


def _fit_to_data(draft: Draft, data: FileSource, out: Path) -> tuple[Sample, int]:
    """Settle what kind of training the file is for. Return its sample, and how many answers it chooses among, or 0."""
    settings = draft.settings
    options = data.model_dump(mode="json", exclude_defaults=True) | {"path": settings["data.train"]}
    if len(options) > 1:
        settings["data.train"] = options
    values = {key: absolute(key, value, out.resolve()) for key, value in settings.items()}
    config = DataConfig.model_validate(nest(values)["data"])
    sample = read_sample(config, keep_bad=True)
    loss = _preference_loss(sample)
    if not loss and sample.kinds["bad"]:
        sample = read_sample(config, keep_bad=False)
    if len(sample.lengths) < 2:
        raise InputError(f"{data.path}: has one example, and a sweep needs some to train on and others to score")
    if loss:
        _fit_to_preferences(draft, loss)
        classes = 0
    else:
        classes = _fit_to_answers(draft, sample, config)
    draft.shown.extend([*sample.notices, *sample.first_example()])
    return sample, classes


def _fit_to_preferences(draft: Draft, loss: str) -> None:
    if loss == "dpo":
        found = "pairs of a chosen and a rejected answer"
    else:
        found = "answers marked as good and as bad"
    draft.notes.append(f"The data has {found}, so the loss is {loss}, and preference_accuracy ranks the trials.")
    draft.settings["train.loss"] = loss
    others = "orpo, simpo, kto; or " if loss == "dpo" else ""
    draft.comments["train.loss"] = f"or {others}sft, with no train.beta"


def _fit_to_answers(draft: Draft, sample: Sample, config: DataConfig) -> int:
    """Choose the objective and the system prompt. Return how many answers the task chooses among, or 0."""
    settings = draft.settings
    task = task_metric(sample.references)
    labels = _class_labels(sample, config) if task in (None, "numeric_match") else []
    if labels:
        draft.notes.append(f"The answers are {len(labels):,} class labels, so macro f1 ranks the trials.")
        settings |= {"search.objective": "f1", "generation.max_new_tokens": 16 + 2 * max(map(estimated_tokens, labels))}
        draft.comments["search.objective"] = "or accuracy"
        draft.shown.extend(sample.classes() if sample.labels.short else [])
        _instruct(draft, sample, config, class_instruction(labels))
        return len(labels)
    if not task:
        return len(_repeated_answers(sample))  # such as canned replies, which take as long to learn as classes do
    draft.notes.append(f"{_TASKS[task]}, so {task} ranks the trials.")
    settings["search.objective"] = task
    _instruct(draft, sample, config, task_instruction(task, sample.references))
    return 0


def _instruct(draft: Draft, sample: Sample, config: DataConfig, instruction: str | None) -> None:
    if not instruction or sample.has_system_prompt:
        return
    draft.settings["data.system"] = template = Template.escape(instruction)
    sample.lengthen(estimated_tokens(instruction))
    sample.first = next(read_sources(config.model_copy(update={"system": template})))


def _class_labels(sample: Sample, config: DataConfig) -> list[str]:
    """Return the classes as they are written, or none if the answers are not classes."""
    record = sample.first.record if sample.first else {}
    labelled = names.is_class(config.response) if config.response else recognise(record) == "text/label"
    if _classifies(sample, labelled):
        return [sample.spellings[label] for label in sample.labels.counts]
    # Only the column's name tells very long or very many labels from other answers that repeat.
    if labelled and not sample.labels.short and not why_not_labels(sample.references, ()):
        return _repeated_answers(sample)
    return []


def _repeated_answers(sample: Sample) -> list[str]:
    """Return the different answers in the sample, if each comes several times on average."""
    answers = list(dict.fromkeys(text.strip() for text in sample.references))
    return answers if 1 < len(answers) <= len(sample.references) / _USES_OF_A_CLASS else []


def _preference_loss(sample: Sample) -> str | None:
    total = sample.kinds.total()
    rarer = min(sample.kinds["good"], sample.kinds["bad"])
    if 2 * sample.kinds["pair"] >= total:
        return "dpo"
    # The held-out examples need both kinds.
    return "kto" if 10 * rarer >= total else None


def _classifies(sample: Sample, labelled: bool) -> bool:
    """Return whether the answers are classes.

    `labelled` means that the columns' names say so, which a small file cannot show.
    """
    labels = sample.labels
    if labelled:
        return labels.short and 1 < len(labels.counts) < max(labels.counts.total(), 3)
    # Answers to arithmetic repeat too, so many different numbers are not classes.
    numbers = all(label.lstrip("-").replace(".", "", 1).isdigit() for label in labels.counts)
    return labels.found and (len(labels.counts) <= _FEW_CLASSES or not numbers)


def _usual_cutoff(lengths: list[int], longest: int) -> int:
    return min(max(2 ** math.ceil(math.log2(sorted(lengths)[len(lengths) * 95 // 100])), 128), longest)


def _fitting_cutoff(sample: Sample, cutoff: int, longest: int) -> int:
    """Double the cutoff until nine examples in ten keep their tools, and half of all tokens are kept."""
    chats = [(length, fixed) for length, fixed in zip(sample.lengths, sample.fixed, strict=True) if fixed is not None]
    while cutoff < longest:
        kept = [min(length, cutoff) for length, fixed in chats if min(length, fixed + _LEAST_ROOM) <= cutoff]
        if len(kept) >= 0.9 * len(chats) and sum(kept) >= 0.5 * sum(min(length, longest) for length, _ in chats):
            break
        cutoff *= 2
    return cutoff
