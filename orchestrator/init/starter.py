"""A first spec for a data file, sized for this machine."""

import math
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from engine import protocol
from engine.config import DataConfig, FileSource, TrainConfig, TrialConfig, nest
from engine.data import names
from engine.data.shapes import recognise
from engine.data.sources import read_sources
from engine.errors import FinesweepError, InputError
from orchestrator.init.draft import Draft
from orchestrator.init.machine import Machine
from orchestrator.init.sample import Sample, estimated_tokens, read_sample
from orchestrator.metrics.fitting import task_metric
from orchestrator.spec.learning_rate import ALPHA, usual_learning_rate
from orchestrator.spec.paths import absolute
from orchestrator.workers.local_pool import temporary_pool

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first that fits: a backend, the GiB that it needs, and the model.
_MODELS = (
    ("cuda", 36, "Qwen/Qwen2.5-7B-Instruct"),
    ("cuda", 10, "Qwen/Qwen2.5-1.5B-Instruct"),
    ("cuda", 4, "Qwen/Qwen2.5-0.5B-Instruct"),
    ("mps", 15, "Qwen/Qwen2.5-0.5B-Instruct"),
)
_CPU_TRIAL_TOKENS = 5000  # Two cores train the small model on these in about half a minute.
_MANY_EXAMPLES = 1000
_LEAST_ROOM = 64  # Tokens for the prompt and the answer, beside the template and the tools.
_FEW_CLASSES = 5
# `init` loads no model, so it takes the hidden size of one that suits the machine.
_CPU_WIDTH = 700
_GPU_WIDTH = 2000
_RATE_SPAN = 5
# These losses need a lower rate, and beta matters more than the adapter's size.
_PREFERENCE_SPACE = {
    "space.optimizer.lr": {"low": 2e-5, "high": 5e-4, "log": True},
    "space.train.beta": {"low": 0.03, "high": 0.5, "log": True},
    "space.adapter.rank": [8, 16, 32],
}
_TASKS = {
    "tool_call_match": "The assistant calls tools",
    "json_f1": "The answers are JSON",
    "numeric_match": "The answers end in a number",
    "multilabel_f1": "The answers are lists of labels",
}
_COMMENTS = {
    "model.name": "a Hub id or a folder",
    "data.eval": "the share held out for scoring; or a file",
    "data.cutoff_len": "tokens; longer examples are cut",
    "adapter.alpha": "fixed, so that one learning rate suits every rank",
    "space.optimizer.lr": "a range; a shorter run wants a higher one",
    "space.adapter.rank": "choices",
    "search.confirm": "new seeds for the two leaders, to tell the lead from luck",
    "search.time": "a ceiling; the search stops by itself",
}


def starter(data: FileSource | None, out: Path, given: dict[str, Any], machine: Machine) -> Draft:
    """Return a spec for the folder `out`.

    `given` has the settings that the user chose, with `data.train` for the path of `data`.
    """
    fitting = (model for backend, gib, model in _MODELS if backend == machine.backend and machine.memory_gib >= gib)
    settings: dict[str, Any] = {"model.name": next(fitting, SMALL_MODEL), "data.train": "./train.jsonl"}
    settings |= {"data.eval": 0.1} | given
    draft = Draft(settings, [f"Sized for {machine.name} with {machine.memory_gib:.0f} GiB."], dict(_COMMENTS))
    if data is None:
        draft.notes.append("Set data.train to your file, or run init again with --data FILE.")
        sample = Sample([200] * _MANY_EXAMPLES, [None] * _MANY_EXAMPLES, Counter(good=_MANY_EXAMPLES))
    else:
        sample = _fit_to_data(draft, data, out)
    on_cpu = machine.backend == "cpu"
    usual = _usual_cutoff(sample.lengths, 512 if on_cpu else 4096)
    settings["data.cutoff_len"] = cutoff = _fitting_cutoff(sample, usual, 8192 if on_cpu else 32768)
    if cutoff > usual:
        draft.notes.append(f"data.cutoff_len is {cutoff:,}, as {usual:,} tokens would lose too much of the data.")
    settings |= _cpu_budget(sample, cutoff, settings) if on_cpu else _gpu_budget(sample)
    settings |= {"adapter.targets": "all", "adapter.alpha": ALPHA}
    settings |= _PREFERENCE_SPACE if "train.loss" in settings else _space(settings, sample.kinds.total(), on_cpu)
    if on_cpu:
        draft.notes.append("This is a first look that takes minutes. For a useful adapter, raise train.steps.")
    return draft


def _space(settings: dict[str, Any], examples: int, on_cpu: bool) -> dict[str, Any]:
    steps = TrainConfig.model_validate(nest(settings)["train"]).total_steps(examples)
    usual = usual_learning_rate(_CPU_WIDTH if on_cpu else _GPU_WIDTH, steps)
    low, high = (float(f"{usual * _RATE_SPAN**side:.0e}") for side in (-1, 1))
    return {"space.optimizer.lr": {"low": low, "high": high, "log": True}, "space.adapter.rank": [8, 16, 32, 64]}


def _fit_to_data(draft: Draft, data: FileSource, out: Path) -> Sample:
    """Settle what kind of training the file is for."""
    settings = draft.settings
    options = data.model_dump(mode="json", exclude_defaults=True) | {"path": settings["data.train"]}
    if len(options) > 1:
        settings["data.train"] = options
    values = {key: absolute(key, value, out.resolve()) for key, value in settings.items()}
    config = DataConfig.model_validate(nest(values)["data"])
    sample = read_sample(config, keep_bad=True)
    loss = _preference_loss(sample)
    record = sample.first.record if sample.first else {}
    labelled = names.is_class(config.response) if config.response else recognise(record) == "text/label"
    if loss:
        if loss == "dpo":
            found = "pairs of a chosen and a rejected answer"
        else:
            found = "answers marked as good and as bad"
        draft.notes.append(f"The data has {found}, so the loss is {loss}, and preference_accuracy ranks the trials.")
        settings["train.loss"] = loss
        others = "orpo, simpo, kto; or " if loss == "dpo" else ""
        draft.comments["train.loss"] = f"or {others}sft, with no train.beta"
    elif sample.kinds["bad"]:
        sample = read_sample(config, keep_bad=False)
    if len(sample.lengths) < 2:
        raise InputError(f"{data.path}: has one example, and a sweep needs some to train on and others to score")
    task = None if loss else task_metric(sample.references)
    if task and not (task == "numeric_match" and _classifies(sample, labelled)):
        draft.notes.append(f"{_TASKS[task]}, so {task} ranks the trials.")
        settings["search.objective"] = task
    elif not loss and _classifies(sample, labelled):
        labels = sample.labels.counts
        draft.notes.append(f"The answers are {len(labels)} class labels, so macro f1 ranks the trials.")
        settings |= {"search.objective": "f1", "generation.max_new_tokens": 16 + 2 * max(map(estimated_tokens, labels))}
        draft.comments["search.objective"] = "or accuracy"
        draft.shown.extend(sample.classes())
    draft.shown.extend([*sample.notices, *sample.first_example()])
    return sample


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
    # The results of sums repeat too.
    numbers = all(label.lstrip("-").replace(".", "", 1).isdigit() for label in labels.counts)
    return labels.found and (len(labels.counts) <= _FEW_CLASSES or not numbers)


def _usual_cutoff(lengths: list[int], longest: int) -> int:
    return min(max(2 ** math.ceil(math.log2(sorted(lengths)[len(lengths) * 95 // 100])), 128), longest)


def _fitting_cutoff(sample: Sample, cutoff: int, longest: int) -> int:
    """Double it until nine examples in ten keep their tools, and half of all tokens are kept."""
    chats = [(length, fixed) for length, fixed in zip(sample.lengths, sample.fixed, strict=True) if fixed is not None]
    while cutoff < longest:
        kept = [min(length, cutoff) for length, fixed in chats if min(length, fixed + _LEAST_ROOM) <= cutoff]
        if len(kept) >= 0.9 * len(chats) and sum(kept) >= 0.5 * sum(min(length, longest) for length, _ in chats):
            break
        cutoff *= 2
    return cutoff


def _cpu_budget(sample: Sample, cutoff: int, settings: dict[str, Any]) -> dict[str, Any]:
    mean = statistics.fmean(min(length, cutoff) for length in sample.lengths)
    mean *= 2 if settings.get("train.loss") == "dpo" else 1
    if mean < 150:
        batch_size = 4
    else:
        batch_size = 2 if mean <= 512 or settings.get("train.loss") == "kto" else 1
    half = max(4, round(_CPU_TRIAL_TOKENS / (2 * batch_size * mean)))
    if mean < 100:
        scored = 32
    else:
        scored = 16 if mean < 250 else 8
    # A share of right answers needs more examples than a loss does.
    counts_answers = "train.loss" in settings or "search.objective" in settings
    return {
        "data.max_eval_examples": scored * (2 if counts_answers else 1),
        "train.steps": 2 * half,
        "train.batch_size": batch_size,
        "train.eval_every": half,
        "search.time": "10m",
    }


def _gpu_budget(sample: Sample) -> dict[str, Any]:
    if sample.kinds.total() >= _MANY_EXAMPLES:
        length = {"train.steps": 300}
    else:
        length = {"train.epochs": 3}
    return length | {"train.batch_size": 8, "search.confirm": 3}


def add_train_tokens(draft: Draft, spec: TrialConfig, has_data: bool) -> None:
    """Read the model's config and tokenizer. One that cannot be read here may be meant for another machine."""
    if has_data and next(read_sources(spec.data, keep_bad=True)).plain:
        return  # plain text has no turns to end
    try:
        with temporary_pool(["cpu"]) as (pool, _):
            facts = pool.first().ask(protocol.Describe(model=spec.model), protocol.Described).facts
    except FinesweepError as error:
        draft.shown.append(f"Whether it needs adapter.train_tokens is left to `finesweep plan`: {error}")
        return
    untrained = facts.tokens.untrained
    if untrained:
        draft.settings["adapter.train_tokens"] = list(untrained)
        draft.comments["adapter.train_tokens"] = "so that it learns to stop"
        draft.notes.append("This looks like a base model, so the tokens of its chat template are trained too.")
