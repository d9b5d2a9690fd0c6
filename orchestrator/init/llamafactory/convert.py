"""Maps each of LLaMA-Factory's arguments to a setting, or says why it is dropped."""

from pathlib import Path
from typing import Any

from engine.errors import InputError
from orchestrator.init.draft import Draft
from orchestrator.init.llamafactory import keys
from orchestrator.init.llamafactory.arguments import Arguments, read_arguments
from orchestrator.init.llamafactory.datasets import sources_of
from orchestrator.init.llamafactory.stages import other_purpose, stage_of
from orchestrator.spec.paths import relative
from orchestrator.spec.problems import nearest

_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_COUNT = {"type": "integer", "minimum": 1}
_AMOUNT = {"type": "number", "minimum": 0}
_FOOTER = """\
# This is one training run. To sweep around it, uncomment:
# space:
#   optimizer.lr: {{low: {low:.3g}, high: {high:.3g}, log: true}}
# search:
#   start_with: [{{optimizer.lr: {lr}}}]
"""


def import_config(path: Path, out: Path, given: dict[str, Any]) -> Draft:
    """Return a spec for the folder `out`. The settings in `given` take the place of the config's."""
    arguments = read_arguments(path)
    purpose = other_purpose(arguments, "data.train" in given)
    if purpose:
        raise InputError(f"{path}: {keys.NOT_TRAINING[purpose]}")
    stage = stage_of(arguments)
    arguments.problems.raise_any()
    arguments.settings |= keys.DEFAULTS
    for name, key in keys.DIRECT.items():
        arguments.copy(name, key)
    _model(arguments, out, "model.name" in given)
    _precision(arguments)
    _data(arguments, stage, out, "data.train" in given)
    _held_out(arguments, stage, out)
    _lengths(arguments)
    _adapter(arguments)
    _continued(arguments, out)
    _steps(arguments)
    _optimizer(arguments)
    arguments.problems.raise_any()
    lr = arguments.settings["optimizer.lr"]
    return Draft(
        arguments.settings | given,
        notes=[f"Imported from {path.name}.", *arguments.notes, *_dropped(arguments)],
        comments=_origins(arguments),
        footer=_FOOTER.format(low=lr / 10, high=lr * 10, lr=lr),
    )


def _model(arguments: Arguments, out: Path, replaced: bool) -> None:
    if replaced:
        arguments.drop("model_name_or_path", "--model takes its place")
        for name in ("model_revision", "trust_remote_code"):
            arguments.settings.pop(keys.DIRECT[name], None)
            arguments.drop(name, "it is for the model that --model replaces")
        return
    name = arguments.get("model_name_or_path", _TEXT)
    if not arguments.given("model_name_or_path"):
        if arguments.program not in keys.CHATGLM_PROGRAMS:
            arguments.refuse("model_name_or_path", "missing; add it, or give --model")
        name = "THUDM/chatglm2-6b" if arguments.get("use_v2", _FLAG) else "THUDM/chatglm-6b"
        arguments.mapped["use_v2"] = "model.name"
        arguments.notes.append(f"No model is named, so this takes ChatGLM-Efficient-Tuning's default, {name}.")
    if name:
        folder = arguments.find(name)
        if folder:
            name = relative(folder, out)
    arguments.set("model.name", name, "model_name_or_path")
    if "chatglm" in str(name).lower() and not arguments.settings.get("model.trust_remote_code"):
        arguments.notes.append("ChatGLM runs its own code. If you trust it, set model.trust_remote_code: true.")


def _precision(arguments: Arguments) -> None:
    for name, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("pure_bf16", "bf16")):
        if arguments.get(name, _FLAG):
            arguments.set("model.precision", precision, name)
    if arguments.get("pure_bf16", _FLAG):
        arguments.set("adapter.precision", "model")
    bits = arguments.get("quantization_bit", _COUNT)
    if bits == 4:
        kind = arguments.get("quantization_type", {"type": "string", "enum": ["nf4", "fp4"]}, "nf4")
        arguments.set("model.quantization", kind, "quantization_bit", "quantization_type")
    elif bits == 8:
        arguments.set("model.quantization", "int8", "quantization_bit")
    elif bits:
        arguments.refuse("quantization_bit", f"finesweep quantizes to 4 or 8 bits, not {bits}")
    if bits and arguments.get("quantization_method", _TEXT, "bnb") not in ("bnb", "bitsandbytes"):
        arguments.drop("quantization_method", "finesweep quantizes with bitsandbytes; results will differ")


def _data(arguments: Arguments, stage: str, out: Path, replaced: bool) -> None:
    if replaced:
        for name in ("dataset", "train_file"):
            arguments.drop(name, "--data takes its place")
    elif arguments.given("train_file"):
        _file(arguments, "train_file", "data.train", out)
    elif arguments.names("dataset"):
        arguments.set("data.train", sources_of(arguments, "dataset", stage, out), "dataset", "dataset_dir")
    elif not arguments.problems:
        arguments.refuse("dataset", "missing; add it, or give --data FILE")
    columns = {part: arguments.get(f"{part}_column", _TEXT) for part in ("prompt", "response")}
    if all(columns.values()):
        for part, column in columns.items():
            arguments.set(f"data.{part}", f"{{{column}}}", f"{part}_column")
    system = arguments.get("default_system", _TEXT)
    if system:
        arguments.set("data.system", system.replace("{", "{{").replace("}", "}}"), "default_system")
    samples = arguments.get("max_samples", _COUNT)
    if samples:
        arguments.set("data.max_train_examples", samples * max(1, len(arguments.names("dataset"))), "max_samples")
        arguments.notes.append("max_samples took the first rows of each data set; finesweep samples from all of them.")


def _file(arguments: Arguments, name: str, key: str, out: Path) -> None:
    path = arguments.get(name, _TEXT, ".")
    arguments.set(key, relative(arguments.find(path) or Path(path), out), name)


def _held_out(arguments: Arguments, stage: str, out: Path) -> None:
    size = arguments.get("val_size", _AMOUNT, 0)
    arguments.drop("val_size", "other data is held out")
    if arguments.names("eval_dataset"):
        arguments.set("data.eval", sources_of(arguments, "eval_dataset", stage, out), "eval_dataset")
    elif arguments.given("validation_file"):
        _file(arguments, "validation_file", "data.eval", out)
    elif size:
        del arguments.dropped["val_size"]
        arguments.set(
            "data.eval" if size < 1 else "data.max_eval_examples", size if size < 1 else int(size), "val_size"
        )
        if size < 1:
            cap = "256 examples unless data.max_eval_examples is set"
        else:
            cap = "a tenth of the data; see data.eval"
        arguments.notes.append(f"What is held out is capped at {cap}.")
    else:
        arguments.notes.append("Nothing was held out; finesweep holds out a tenth. data.eval: none trains on it all.")


def _lengths(arguments: Arguments) -> None:
    halves = ("max_source_length", "max_target_length")
    if any(map(arguments.given, halves)):
        arguments.set("data.cutoff_len", sum(arguments.get(name, _COUNT, 512) for name in halves), *halves)
        arguments.notes.append("Prompt and answer share one data.cutoff_len here, the sum of their two limits.")
    arguments.notes.append("Examples past data.cutoff_len are cut differently: the template and some answer stay.")
    renamed = any(name != spelled for name, spelled in arguments.spelled.items())
    if renamed or arguments.program in keys.CHATGLM_PROGRAMS or any(map(arguments.given, halves)):
        arguments.notes.append(
            "This is an old config, and what it leaves out has today's defaults. "
            "Early versions had lora_alpha 32, lora_dropout 0.1 and cutoff_len 1024."
        )


def _adapter(arguments: Arguments) -> None:
    kind = arguments.get("finetuning_type", _TEXT, "p_tuning" if arguments.given("pre_seq_len") else "lora").lower()
    if kind == "p_tuning":
        arguments.set("adapter.method", "prefix", "finetuning_type")
        arguments.copy("pre_seq_len", "adapter.prefix_len")
    elif kind == "lora":
        arguments.set("adapter.method", "lora", "finetuning_type")
        if arguments.get("use_dora", _FLAG):
            arguments.set("adapter.method", "dora", "use_dora")
        targets = arguments.names("lora_target") or ["all"]
        arguments.set("adapter.targets", "all" if targets == ["all"] else targets, "lora_target")
        for name, key in keys.DIRECT_FOR_LORA.items():
            arguments.copy(name, key)
    else:
        arguments.refuse("finetuning_type", f"finesweep trains adapters (lora, p_tuning), and not {kind}")


def _continued(arguments: Arguments, out: Path) -> None:
    name = "adapter_name_or_path"
    adapters = arguments.names(name)
    new = arguments.get("create_new_adapter", _FLAG) or not arguments.get("resume_lora_training", _FLAG, True)
    if len(adapters) > 1 or (adapters and new):
        arguments.drop(name, "finesweep does not merge adapters before training; give the merged model as model.name")
    elif adapters:
        arguments.set("adapter.init_from", relative(arguments.find(adapters[0]) or Path(adapters[0]), out), name)


def _steps(arguments: Arguments) -> None:
    steps = arguments.get("max_steps", {"type": "integer"}, -1)
    if steps > 0:
        arguments.set("train.steps", steps, "max_steps")
        arguments.drop("num_train_epochs", "max_steps takes precedence")
    else:
        arguments.set("train.epochs", 3)
        arguments.copy("num_train_epochs", "train.epochs")
        arguments.drop("max_steps", "it is not positive, so epochs count")
    factors = ("per_device_train_batch_size", "gradient_accumulation_steps")
    size = arguments.get(factors[0], _COUNT, 8) * arguments.get(factors[1], _COUNT, 1)
    arguments.set("train.batch_size", size * (arguments.processes or 1), *factors)
    if arguments.processes is None:
        arguments.notes.append("train.batch_size is that of one GPU. If you trained on several, multiply it.")
    elif arguments.processes > 1:
        arguments.notes.append(f"train.batch_size is the total of the command's {arguments.processes} GPUs.")
    every = arguments.get("eval_steps", _AMOUNT, 0)
    if every >= 1 and arguments.get("eval_strategy", _TEXT, "steps") == "steps":
        arguments.set("train.eval_every", int(every), "eval_steps", "eval_strategy")
    else:
        arguments.drop("eval_steps", "a trial is evaluated four times, unless train.eval_every gives a number of steps")


def _optimizer(arguments: Arguments) -> None:
    for name, key, table, fallback in (
        ("optim", "optimizer.name", keys.OPTIMIZERS, "adamw"),
        ("lr_scheduler_type", "optimizer.schedule", keys.SCHEDULES, "cosine"),
    ):
        value = arguments.get(name, _TEXT)
        if value in table:
            arguments.set(key, table[value], name)
        elif value:
            arguments.set(key, fallback)
            arguments.drop(name, f"finesweep does not have {value}, and uses {fallback}; results will differ")
    warmup = arguments.get("warmup_steps", _AMOUNT, 0)
    steps = arguments.settings.get("train.steps", 0)
    if arguments.get("lr_scheduler_type", _TEXT) == "constant":
        for name in ("warmup_steps", "warmup_ratio"):
            arguments.drop(name, "the constant schedule has no warm-up")
    elif 0 < warmup < max(steps, 1):
        arguments.set("optimizer.warmup", warmup if warmup < 1 else warmup / steps, "warmup_steps")
        arguments.drop("warmup_ratio", "warmup_steps takes precedence")
    else:
        arguments.copy("warmup_ratio", "optimizer.warmup")
        if warmup:
            arguments.drop("warmup_steps", "set optimizer.warmup to its share of all the steps; results will differ")


def _origins(arguments: Arguments) -> dict[str, str]:
    origins: dict[str, list[str]] = {}
    for name, key in arguments.mapped.items():
        if arguments.given(name) and name not in arguments.dropped:
            origins.setdefault(key, []).append(arguments.spelled[name])
    return {key: ", ".join(names) for key, names in origins.items()}


def _dropped(arguments: Arguments) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, node in arguments.nodes.items():
        if name in arguments.mapped and name not in arguments.dropped and arguments.given(name):
            continue
        if not arguments.given(name) or str(node.value).lower() in ("false", "0"):
            reason = "off, or not set"
        elif name in arguments.dropped or name in keys.DROPPED:
            reason = arguments.dropped.get(name) or keys.DROPPED[name]
        else:
            match = nearest(name, [*keys.DIRECT, *keys.DROPPED], 0.85)
            reason = "not a key that finesweep knows" + (f"; did you mean {match}?" if match else "")
        names.setdefault(reason, []).append(arguments.spelled[name])
    # What changes the results comes first.
    reasons = sorted(names, key=lambda reason: "differ" not in reason)
    return [
        f"Dropped {', '.join(names[reason])}: {reason.rstrip('.')}{'' if '?' in reason else '.'}" for reason in reasons
    ]
