"""A first spec for a data file, sized for this machine."""

import math
import re
import statistics
from itertools import islice
from pathlib import Path
from typing import Any

from engine.config import DataConfig, nest
from engine.data.conversation import Conversation
from engine.data.shapes import recognise
from engine.data.sources import columns_of, read_sources
from engine.errors import InputError
from orchestrator.spec.draft import Draft
from orchestrator.spec.machine import Machine
from orchestrator.spec.paths import absolute

SAMPLE = 1000
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first that fits: a backend, the GiB that it needs, and the model.
_MODELS = (
    ("cuda", 36, "Qwen/Qwen2.5-7B-Instruct"),
    ("cuda", 10, "Qwen/Qwen2.5-1.5B-Instruct"),
    ("cuda", 4, "Qwen/Qwen2.5-0.5B-Instruct"),
    ("mps", 15, "Qwen/Qwen2.5-0.5B-Instruct"),
)
_CPU_TRIAL_TOKENS = 5000  # Two cores train the small model on these in about half a minute.
_ANSWER_WORDS = {"answer", "response", "output", "completion", "target", "tgt", "summary", "ref", "reference"}
_ANSWER_WORDS |= {"reply", "label", "translation", "solution", "答案", "回答", "输出"}
_BOOKKEEPING_WORDS = {"id", "idx", "index", "uuid", "url", "split", "unnamed", "date", "timestamp"}
_SPACE = {
    "space.optimizer.lr": {"low": 1e-4, "high": 3e-3, "log": True},
    "space.adapter.rank": [4, 8, 16, 32],
    "space.adapter.targets": ["attention", "all"],
}
_COMMENTS = {
    "model.name": "a Hub id or a folder",
    "data.eval": "the share held out for scoring; or a file",
    "data.cutoff_len": "tokens; longer examples are cut",
    "space.optimizer.lr": "a range",
    "space.adapter.rank": "choices",
    "search.trials": "raise it and run again to extend the sweep",
}


def starter(data: Path | None, out: Path, given: dict[str, Any], machine: Machine) -> Draft:
    """A spec for the folder `out`. `given` has the settings that the user chose, with `data.train` for `data`."""
    fitting = (model for backend, gib, model in _MODELS if backend == machine.backend and machine.memory_gib >= gib)
    settings: dict[str, Any] = {"model.name": next(fitting, SMALL_MODEL), "data.train": "./train.jsonl"}
    settings |= {"data.eval": 0.1} | given
    notes = [f"Sized for {machine.name} with {machine.memory_gib:.0f} GiB."]
    comments = dict(_COMMENTS)
    if data is None:
        notes.append("Set data.train to your file, or run init again with --data FILE.")
        lengths = [200] * SAMPLE
    else:
        if "data.response" not in settings:
            columns = columns_of(data.expanduser(), settings.get("data.encoding", "utf-8"))
            if recognise(columns) is None:
                guess = _guess(columns, settings["data.train"], data)
                settings |= guess
                comments |= dict.fromkeys(guess, "a guess")
                notes.append(f"What to train on is a guess from the columns ({', '.join(columns[:20])}): check it.")
        lengths = _lengths(settings, out, data)
    budget = _cpu_budget(lengths) if machine.backend == "cpu" else _gpu_budget(lengths)
    if machine.backend == "cpu":
        notes.append("This is a first look that takes minutes. For a useful adapter, raise train.steps.")
    return Draft(settings | budget | _SPACE, notes, comments)


def _guess(columns: list[str], source: str, data: Path) -> dict[str, Any]:
    def named(column: str, words: set[str]) -> bool:
        return not words.isdisjoint(re.split(r"[\W_]+", column.lower()))

    usable = [column for column in columns if column.strip() and not re.search("[{}]", column)]
    usable = [column for column in usable if not named(column, _BOOKKEEPING_WORDS)] or usable
    if not usable:
        raise InputError(f"{data}: no column has a name that a template can use; rename them")
    if len(usable) == 1:
        return {"data.train": {"path": source, "columns": {"text": usable[0]}}}
    answer = next((column for column in usable if named(column, _ANSWER_WORDS)), usable[-1])
    inputs = [column for column in usable if column != answer][:8]
    prompt = f"{{{inputs[0]}}}" if len(inputs) == 1 else "\n".join(f"{column}: {{{column}}}" for column in inputs)
    return {"data.prompt": prompt, "data.response": f"{{{answer}}}"}


def _lengths(settings: dict[str, Any], out: Path, data: Path) -> list[int]:
    """Reads the first examples as a sweep would, which also checks the templates."""
    values = {key: absolute(key, value, out.resolve()) for key, value in settings.items()}
    sample = list(islice(read_sources(DataConfig.model_validate(nest(values)["data"])), SAMPLE))
    if len(sample) < 2:
        raise InputError(f"{data}: has one example, and a sweep needs some to train on and others to score")
    return sorted(map(_tokens, sample))


def _tokens(conversation: Conversation) -> int:
    """A rough count, with no tokenizer: small vocabularies spend about two tokens on a character outside ASCII."""
    text = "".join(message["content"] for message in conversation.messages)
    in_ascii = len(text.encode("ascii", "ignore"))
    return round(in_ascii / 3.5 + 2 * (len(text) - in_ascii)) + 30 + 5 * len(conversation.messages)


def _cutoff(lengths: list[int], longest: int) -> int:
    return min(max(2 ** math.ceil(math.log2(lengths[len(lengths) * 95 // 100])), 128), longest)


def _cpu_budget(lengths: list[int]) -> dict[str, Any]:
    cutoff = _cutoff(lengths, 512)
    mean = statistics.fmean(min(length, cutoff) for length in lengths)
    batch_size = 4 if mean < 150 else 2
    half = max(4, round(_CPU_TRIAL_TOKENS / (2 * batch_size * mean)))
    return {
        "data.cutoff_len": cutoff,
        "data.max_eval_examples": 32 if mean < 100 else 16 if mean < 250 else 8,
        "train.steps": 2 * half,
        "train.batch_size": batch_size,
        "train.eval_every": half,
        "search.trials": 6,
        "search.time": "10m",
    }


def _gpu_budget(lengths: list[int]) -> dict[str, Any]:
    length = {"train.steps": 300} if len(lengths) == SAMPLE else {"train.epochs": 3}
    return length | {"data.cutoff_len": _cutoff(lengths, 4096), "train.batch_size": 8, "search.trials": 16}
