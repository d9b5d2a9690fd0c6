"""What to do about a failure: one row for each mode, fitted to a trial's settings or to those that a log shows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from engine.config import TrialConfig
from engine.failures.logs.memory import Explanation
from engine.failures.logs.settings import Settings, aside, respell
from engine.failures.modes import Failure, Finding, Mode

_MOST_CHANGES_IN_LOG = 4
_LOWER_LEARNING_RATE = "lower `optimizer.lr`"
_BREAKS_DOWN = "training breaks down at such a learning rate."
# An absurd learning rate explains these by itself. After any other mode, the mode's own advice follows.
_CURVE_MODES: tuple[Mode, ...] = ("nonfinite", "loss_collapse", "divergence", "no_gradient")
_SHARD = "Use a smaller model (`model.name`) or a larger GPU, or shard the model over several with ZeRO-3 or FSDP."


# Memory


def _fewer_tokens(settings: Settings) -> Iterator[str]:
    if "evaluating" in settings.facts:
        if settings.value("eval_batch_size") != 1:
            yield f"Evaluate in smaller batches{aside('eval_batch_size', settings)}."
    elif settings.value("execution.micro_batch_size") != 1:
        yield "Use a smaller batch with gradient accumulation (`execution.micro_batch_size`)."
    yield "Shorten the examples (`data.cutoff_len`)."


def _smaller_weights(settings: Settings) -> Iterator[str]:
    if "all weights" in settings.facts:
        yield "Train an adapter instead of all the weights (`adapter.method`)."
    elif "4-bit" not in settings.facts:
        yield "Load the base in 4 bits (`model.quantization: nf4`)."


def _device_memory_in_log(settings: Settings) -> Iterator[str]:
    yield from _fewer_tokens(settings)
    if not settings.checkpoints and "evaluating" not in settings.facts:
        yield "Turn on gradient checkpointing (`execution.checkpointing`)."
    yield from _smaller_weights(settings)
    yield "Use a smaller model (`model.name`) or a larger GPU." if "sharded" in settings.facts else _SHARD


def _explained_memory(explanation: Explanation, settings: Settings) -> Iterator[str]:
    match explanation.cause:
        case "other processes":
            yield "See what else is on the GPU with nvidia-smi. Stop it, or pick a free GPU (CUDA_VISIBLE_DEVICES)."
        case "weights":
            yield "The weights alone fill the GPU."
            yield from _smaller_weights(settings)
            yield _SHARD
        case "gathering":
            yield "With compute_metrics, Trainer keeps the logits of the whole evaluation set."
            yield "Evaluate without it, or reduce each batch's logits first with preprocess_logits_for_metrics."
        case "logits":
            if "fused loss" not in settings.facts:
                yield (
                    f"Compute the loss in chunks, so that the full logits never exist{aside('fused loss', settings)}; "
                    "finesweep always does."
                )
            yield from _fewer_tokens(settings)
            yield "A smaller adapter will not shrink the logits."
        case "attention":
            if "fused attention" not in settings.facts:
                yield f"Use an attention kernel that does not store the scores{aside('fused attention', settings)}."
            yield from _fewer_tokens(settings)


def _host_memory_in_log(settings: Settings) -> Iterator[str]:
    yield "Free or add RAM, or run fewer processes: each may load its own copy of the model."
    if settings.value("workers") != 0:
        yield "Use fewer data loader workers."
    if not settings.facts & {"bf16", "fp16", "4-bit", "8-bit"}:
        yield "Load the model in 16 bits (`model.precision`)."
    yield from _smaller_weights(settings)


# The loss and the gradient


def is_too_high(learning_rate: float, optimizer: str = "adamw", all_weights: bool = False) -> bool:
    """Return whether this learning rate is the likeliest cause of a NaN, ahead of the precision."""
    if optimizer == "sgd":
        return learning_rate > 1
    return learning_rate > (1e-3 if all_weights else 1e-2)


def _is_absurd(learning_rate: float, optimizer: str) -> bool:
    """Return whether no model could train at this learning rate. Adam moves each weight by about that much a step."""
    return learning_rate >= (100 if optimizer == "sgd" else 1)


def _usual_learning_rate(optimizer: str) -> float:
    return 0.1 if optimizer == "sgd" else 2e-4


def _lower_learning_rate(config: TrialConfig, to: float) -> str:
    return f"{_LOWER_LEARNING_RATE} (now {config.optimizer.lr:g}) to {to:.2g} or so"


def _gentler_steps(config: TrialConfig, evidence: str) -> Iterator[str]:
    optimizer = config.optimizer
    yield _lower_learning_rate(config, optimizer.lr / 10)
    if optimizer.max_grad_norm == 0:
        yield "set `optimizer.max_grad_norm: 1` (now 0, no clipping)"
    if optimizer.loraplus_ratio > 1:
        yield f"lower `optimizer.loraplus_ratio` (now {optimizer.loraplus_ratio:g})"
    if config.adapter.kind.adapts_layers and config.adapter.resolved_alpha > 4 * config.adapter.rank:
        key = "alpha" if config.adapter.alpha else "alpha_ratio"
        yield f"lower `adapter.{key}` (now {config.adapter.alpha or config.adapter.alpha_ratio:g})"
    if optimizer.warmup == 0:
        yield "set `optimizer.warmup: 0.1` (now 0)"


def _gentler_steps_in_log(settings: Settings) -> Iterator[str]:
    yield "Lower the learning rate three- to tenfold (`optimizer.lr`)."
    if not settings.value("optimizer.warmup"):
        yield "Warm it up (`optimizer.warmup`)."
    # The tools that we know clip at 1 unless told otherwise.
    clip = settings.value("optimizer.max_grad_norm")
    if clip == 0 or (clip is None and not settings.tool):
        yield "Clip the gradient (`optimizer.max_grad_norm`)."


def _fp32_adapter(config: TrialConfig) -> Iterator[str]:
    if config.adapter.precision == "model" and config.model.precision != "fp32":
        yield "set `adapter.precision: fp32` (now model)"


def _wider_range(config: TrialConfig) -> Iterator[str]:
    yield from _fp32_adapter(config)
    if config.model.precision == "fp16":
        yield "set `model.precision` to bf16 or fp32 (now fp16)"


def _wider_range_in_log(settings: Settings) -> Iterator[str]:
    if "bf16" in settings.facts:
        return
    if "no bf16" not in settings.facts:
        yield "Train in bf16 where the device has it (`model.precision: bf16`)."
    if "fp32 adapter" in settings.facts:
        yield "Rule out fp16's narrow range by training in fp32 (`model.precision: fp32`)."
    else:
        small = (settings.value("optimizer.eps") or 0) < 1e-4
        epsilon = ", or raise Adam's epsilon (`optimizer.eps: 1e-4`)" if small else ""
        yield f"In fp16, keep the trainable weights in fp32 with loss scaling (`adapter.precision: fp32`){epsilon}."


def _numerics(config: TrialConfig, evidence: str) -> Iterator[str]:
    optimizer = config.optimizer
    if optimizer.name != "sgd":
        in_fp16 = config.adapter.precision == "model" and config.model.precision == "fp16"
        if in_fp16 and optimizer.eps < 1e-4:
            yield f"raise `optimizer.eps` to 1e-4 or more (now {optimizer.eps:g}, too small for fp16)"
        elif optimizer.eps == 0:
            yield "set `optimizer.eps: 1e-8` (now 0, so Adam divides by zero)"
    steps = _gentler_steps(config, evidence)
    if is_too_high(optimizer.lr, optimizer.name):
        yield next(steps)
    yield from _wider_range(config)
    yield from steps


def _numerics_in_log(settings: Settings) -> Iterator[str]:
    steps = _gentler_steps_in_log(settings)
    if is_too_high(settings.learning_rate, all_weights="all weights" in settings.facts):
        yield next(steps)
    yield from _wider_range_in_log(settings)
    yield "Check that truncation leaves every example some labels (`data.cutoff_len`)."
    if "deepspeed" in settings.facts and "sharded" not in settings.facts:
        yield "Under ZeRO-2, try overlap_comm: false, or ZeRO-3."
    yield from steps


def _collapse_in_log(settings: Settings) -> Iterator[str]:
    changes = _numerics_in_log(settings)
    yield f"A loss of exactly 0 is usually a NaN that the logger hides, or a batch with no labels. {next(changes)}"
    yield from changes


def _gradient(config: TrialConfig, evidence: str) -> Iterator[str]:
    # Large steps saturate the activations, and no gradient passes those.
    if is_too_high(config.optimizer.lr, config.optimizer.name):
        yield _lower_learning_rate(config, config.optimizer.lr / 10)
    if config.model.precision == "fp16":
        yield from _wider_range(config)
    if config.adapter.kind.adapts_layers and config.adapter.targets != "all":
        targets = config.adapter.targets
        yield f"set `adapter.targets: all` (now {targets if isinstance(targets, str) else ', '.join(targets)})"
    if config.execution.checkpointing != "none":
        yield f"set `execution.checkpointing: none` (now {config.execution.checkpointing})"
    yield f"try another `adapter.method` (now {config.adapter.method})"


# Kernels, types, devices and data


def _plainer_kernels(config: TrialConfig, evidence: str) -> Iterator[str]:
    if config.model.precision == "bf16" and ("bf16" in evidence or "bfloat16" in evidence):
        yield "set `model.precision` to fp16 or fp32 (now bf16)"
    if config.optimizer.name.endswith("8bit"):
        yield f"set `optimizer.name: adamw` (now {config.optimizer.name})"
    if config.model.quantization != "none":
        yield f"try another `model.quantization` (now {config.model.quantization})"
    if config.execution.compile in ("graphs", "full"):
        yield f"set `execution.compile: none` (now {config.execution.compile})"
    if config.model.precision != "fp32":
        yield f"try `model.precision: fp32` (now {config.model.precision})"
    yield "run `finesweep doctor SPEC` to see what works with this `model.name` on this device"


def _crash_in_log(settings: Settings) -> Iterator[str]:
    yield "Native code failed. Check that torch, the driver and each compiled extension were built for each other."
    if settings.facts & {"4-bit", "8-bit"}:
        yield "Try without quantization (`model.quantization`) or a paged optimizer (`optimizer.name`)."
    yield "CUDA_LAUNCH_BLOCKING=1 finds the kernel; a bus error (signal 7) often means that /dev/shm is too small."


def _types(config: TrialConfig, evidence: str) -> Iterator[str]:
    yield from _fp32_adapter(config)
    if config.model.quantization == "int8":
        yield "set `model.quantization: nf4` (now int8)"
        yield f"try another `model.int8_threshold` (now {config.model.int8_threshold:g})"
    else:
        yield from _plainer_kernels(config, evidence)


def _types_in_log(settings: Settings) -> Iterator[str]:
    if "fp32 adapter" not in settings.facts:
        yield "Keep the trainable weights in fp32 (`adapter.precision: fp32`)."
    yield "Run training, evaluation and generation under autocast in the model's own type (`model.precision`)."
    if "8-bit" in settings.facts:
        yield "Try a 4-bit base instead of the 8-bit one (`model.quantization: nf4`)."
    if "launcher" not in settings.facts:
        yield (
            "With several GPUs in view, plain `python` gets DataParallel, which can cause this: launch with torchrun, "
            "or show it one GPU (CUDA_VISIBLE_DEVICES)."
        )


def _placement(config: TrialConfig, evidence: str) -> Iterator[str]:
    if config.execution.checkpointing == "offload":
        yield "set `execution.checkpointing: recompute` (now offload)"
    if config.model.trust_remote_code:
        yield "choose a `model.name` that transformers supports without remote code"
    yield from _plainer_kernels(config, evidence)


def _data(config: TrialConfig, evidence: str) -> Iterator[str]:
    yield "check `data.train` and its templates with `finesweep plan SPEC`"
    yield f"check that `data.cutoff_len` (now {config.data.cutoff_len}) suits both the examples and the model"


@dataclass(frozen=True)
class _Remedy:
    """A mode's advice. Each function yields the changes that the settings leave open, the likeliest first."""

    general: str
    for_trial: Callable[[TrialConfig, str], Iterator[str]] | None = None
    """Takes a trial of our engine, whose every setting is known, and the evidence in lower case."""
    for_log: Callable[[Settings], Iterator[str]] | None = None
    """Takes another program's settings, of which a log shows only some."""


_REMEDIES: dict[Mode, _Remedy] = {
    "oom_device": _Remedy(
        "Put fewer tokens in one micro-batch: a smaller batch with gradient accumulation "
        "(`execution.micro_batch_size`) or shorter examples (`data.cutoff_len`). Gradient checkpointing "
        "(`execution.checkpointing`) and a 4-bit base (`model.quantization`) save more.",
        for_log=_device_memory_in_log,
    ),
    "oom_host": _Remedy(
        "Free or add RAM, or need less of it: load the model in 16 bits (`model.precision`) or quantized "
        "(`model.quantization`), and use fewer processes and data loader workers.",
        for_log=_host_memory_in_log,
    ),
    "nonfinite": _Remedy(
        "Train in bf16 where the device has it (`model.precision: bf16`). In fp16, keep the trainable weights in fp32 "
        "with loss scaling (`adapter.precision: fp32`), or raise Adam's epsilon (`optimizer.eps: 1e-4`). Otherwise "
        "lower the learning rate (`optimizer.lr`), and check that truncation leaves every example some labels.",
        for_trial=_numerics,
        for_log=_numerics_in_log,
    ),
    "loss_collapse": _Remedy(
        "A loss of exactly 0 is usually a NaN that the logger hides, or a batch with no labels. Use bf16 "
        "(`model.precision: bf16`) or fp32 trainable weights (`adapter.precision: fp32`), and check that truncation "
        "(`data.cutoff_len`) leaves the responses in.",
        for_trial=_numerics,
        for_log=_collapse_in_log,
    ),
    "divergence": _Remedy(
        "Lower the learning rate (`optimizer.lr`) three- to tenfold, warm it up (`optimizer.warmup`), and clip the "
        "gradient (`optimizer.max_grad_norm`).",
        for_trial=_gentler_steps,
        for_log=_gentler_steps_in_log,
    ),
    "no_gradient": _Remedy(
        "Check that the adapter is trainable and on layers that the loss passes through (`adapter.targets`). With "
        "gradient checkpointing (`execution.checkpointing`), call enable_input_require_grads() or pass "
        "use_reentrant=False. In reward training, check that a group's rewards differ.",
        for_trial=_gradient,
    ),
    "dtype_mismatch": _Remedy(
        "Keep the trainable weights in fp32 (`adapter.precision: fp32`), and run both training and generation under "
        "autocast in the type that the model was loaded in (`model.precision`). On an 8-bit base, try "
        "`model.quantization: nf4` or another `model.int8_threshold`.",
        for_trial=_types,
        for_log=_types_in_log,
    ),
    "device_mismatch": _Remedy(
        "Put the model, the batch and any random generator on one device. With one process a GPU, load the model on "
        "that process's GPU rather than with device_map='auto' (`finesweep run --devices` does so).",
        for_trial=_placement,
    ),
    "unsupported": _Remedy(
        "This device or these library builds lack the feature. Choose another precision (`model.precision`), "
        "quantization (`model.quantization`) or attention kernel, or install builds made for the device. `finesweep "
        "doctor` shows what works here.",
        for_trial=_plainer_kernels,
    ),
    "bad_config": _Remedy(
        "Correct the setting that the message names. `finesweep plan SPEC` checks a spec before it trains.",
    ),
    "bad_data": _Remedy(
        "Look at the examples as the model gets them: the columns and templates (`data.prompt`, `data.response`), the "
        "length (`data.cutoff_len`) and the labels. `finesweep data FILE` prints a file as it is read.",
        for_trial=_data,
    ),
    "bad_model": _Remedy(
        "A file of the model (`model.name`), or of an adapter or checkpoint loaded with it, is cut off, missing or "
        "only a Git LFS pointer. Download it again, with `hf download MODEL --force-download`, or with `git lfs pull` "
        "in a clone, and compare the files' sizes with their source.",
    ),
    "environment": _Remedy(
        "The installation is at fault, not the settings. In a fresh virtual environment, install versions of the "
        "libraries that were released for each other. `pip check` lists conflicts, and `finesweep doctor` shows what "
        "works here.",
    ),
    "timeout": _Remedy(
        "Find the process that stopped first: when one rank dies or takes another branch, the others wait for it. If "
        "the work is only slow, raise the limit (`limits.stall_time`, `limits.trial_time`).",
    ),
    "crash": _Remedy(
        "Native code failed. Check that torch, the driver and bitsandbytes were built for each other (`finesweep "
        "doctor`), and try without quantization (`model.quantization: none`) or a paged optimizer (`optimizer.name`). "
        "CUDA_LAUNCH_BLOCKING=1 finds the kernel; a bus error often means that /dev/shm is too small.",
        for_trial=_plainer_kernels,
        for_log=_crash_in_log,
    ),
    "disk_full": _Remedy(
        "Free space or quota on the volume that holds the output and the Hugging Face cache, and keep fewer "
        "checkpoints. For a sweep, `finesweep clean` frees space, and `finesweep run` then resumes it.",
    ),
    "unknown": _Remedy(
        "No rule knows this error. Start from the first traceback in the log: later ones usually follow from it.",
    ),
}


def remedy_for(finding: Finding, config: TrialConfig | None) -> str:
    """Return the finding's own remedy; else the likeliest changes to this trial; else its mode's general advice.

    An absurd learning rate comes before any of them.
    """
    remedy = _REMEDIES[finding.mode]
    if config is None:
        return finding.remedy or remedy.general
    if remedy.for_trial and not finding.remedy:
        advice = _first_two(remedy.for_trial(config, finding.evidence.lower()))
    else:
        advice = finding.remedy or remedy.general
    if _is_absurd(config.optimizer.lr, config.optimizer.name):
        change = _lower_learning_rate(config, _usual_learning_rate(config.optimizer.name))
        return _learning_rate_first(change, finding.mode, advice)
    return advice


def advise(finding: Finding, settings: Settings, explanation: Explanation | None = None) -> str:
    """Return advice for another program's run, in that program's terms. Omit what its log shows is already set."""
    remedy = _REMEDIES[finding.mode]
    if explanation:
        advice = " ".join(_explained_memory(explanation, settings))
    elif remedy.for_log and not finding.remedy:
        advice = " ".join(islice(remedy.for_log(settings), _MOST_CHANGES_IN_LOG))
    else:
        advice = finding.remedy or remedy.general
    optimizer = "sgd" if "sgd" in settings.facts else "adamw"
    if "own step size" not in settings.facts and _is_absurd(settings.learning_rate, optimizer):
        usual = _usual_learning_rate(optimizer)
        change = f"lower the learning rate (`optimizer.lr`) from {settings.learning_rate:g} to {usual:g} or so"
        advice = _learning_rate_first(change, finding.mode, advice)
    return respell(advice, settings)


def _learning_rate_first(change: str, mode: Mode, advice: str) -> str:
    """Lead the advice with this change, in place of any such lead that it already has."""
    lead = f"{change[0].upper()}{change[1:]}: {_BREAKS_DOWN}"
    if mode in _CURVE_MODES:
        return lead
    return f"{lead} {advice.rpartition(_BREAKS_DOWN)[2].lstrip()}"


def _first_two(changes: Iterable[str]) -> str:
    advice = ", or ".join(islice(changes, 2)) or "run `finesweep doctor SPEC` to see what works on this device"
    return f"{advice[0].upper()}{advice[1:]}."


def with_other_learning_rate(failure: Failure, config: TrialConfig, lower_to: float | None) -> str:
    """Return the remedy with `lower_to` as the learning rate to try. If that is None, drop the suggestion.

    An absurd learning rate is named whatever the other trials say.
    """
    optimizer = config.optimizer
    if _is_absurd(optimizer.lr, optimizer.name):
        if not lower_to or is_too_high(lower_to, optimizer.name):
            lower_to = _usual_learning_rate(optimizer.name)
        return _learning_rate_first(_lower_learning_rate(config, lower_to), failure.mode, failure.remedy)
    for_trial = _REMEDIES[failure.mode].for_trial
    if for_trial is None or _LOWER_LEARNING_RATE not in failure.remedy.lower():
        return failure.remedy
    changes = []
    for change in for_trial(config, failure.evidence.lower()):
        if not change.startswith(_LOWER_LEARNING_RATE):
            changes.append(change)
        elif lower_to:
            changes.append(_lower_learning_rate(config, lower_to))
    return _first_two(changes)
