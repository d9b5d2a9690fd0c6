"""What to do about a failure: fitted to a trial's settings, or in general for anyone's script."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from engine.config import TrialConfig
from engine.failures.modes import Failure, Finding, Mode

_LOWER_LEARNING_RATE = "lower `optimizer.lr`"
_GENERAL: dict[Mode, str] = {
    "oom_device": "Put fewer tokens in one micro-batch: a smaller batch with gradient accumulation "
    "(`execution.micro_batch_size`) or shorter examples (`data.cutoff_len`). Gradient checkpointing "
    "(`execution.checkpointing`) and a 4-bit base (`model.quantization`) save more.",
    "oom_host": "Free or add RAM, or need less of it: load the model in 16 bits (`model.precision`) or quantized "
    "(`model.quantization`), and use fewer processes and data loader workers.",
    "nonfinite": "Train in bf16 where the device has it (`model.precision: bf16`). In fp16, keep the trainable "
    "weights in fp32 with loss scaling (`adapter.precision: fp32`), or raise Adam's epsilon (`optimizer.eps: 1e-4`). "
    "Otherwise lower the learning rate (`optimizer.lr`), and check that truncation leaves every example some labels.",
    "loss_collapse": "A loss of exactly 0 is usually a NaN that the logger hides, or a batch with no labels. Use bf16 "
    "(`model.precision: bf16`) or fp32 trainable weights (`adapter.precision: fp32`), and check that truncation "
    "(`data.cutoff_len`) leaves the responses in.",
    "divergence": "Lower the learning rate (`optimizer.lr`) three- to tenfold, warm it up (`optimizer.warmup`), and "
    "clip the gradient (`optimizer.max_grad_norm`).",
    "no_gradient": "Check that the adapter is trainable and on layers that the loss passes through "
    "(`adapter.targets`). With gradient checkpointing (`execution.checkpointing`), call enable_input_require_grads() "
    "or pass use_reentrant=False. In reward training, check that a group's rewards differ.",
    "dtype_mismatch": "Keep the trainable weights in fp32 (`adapter.precision: fp32`), and run both training and "
    "generation under autocast in the type that the model was loaded in (`model.precision`). On an 8-bit base, try "
    "`model.quantization: nf4` or another `model.int8_threshold`.",
    "device_mismatch": "Put the model, the batch and any random generator on one device. With one process a GPU, load "
    "the model on that process's GPU rather than with device_map='auto' (`finesweep run --devices` does so).",
    "unsupported": "This device or these library builds lack the feature. Choose another precision "
    "(`model.precision`), quantization (`model.quantization`) or attention kernel, or install builds made for the "
    "device. `finesweep doctor` shows what works here.",
    "bad_config": "Correct the setting that the message names. `finesweep plan SPEC` checks a spec before it trains.",
    "bad_data": "Look at the examples as the model gets them: the columns and templates (`data.prompt`, "
    "`data.response`), the length (`data.cutoff_len`) and the labels. `finesweep data FILE` prints a file as it is "
    "read.",
    "bad_model": "A file of the model (`model.name`), or of an adapter or checkpoint loaded with it, is cut off, "
    "missing or only a Git LFS pointer. Download it again, with `hf download MODEL --force-download`, or with `git lfs "
    "pull` in a clone, and compare the files' sizes with their source.",
    "environment": "The installation is at fault, not the settings. In a fresh virtual environment, install versions "
    "of the libraries that were released for each other. `pip check` lists conflicts, and `finesweep doctor` shows "
    "what works here.",
    "timeout": "Find the process that stopped first: when one rank dies or takes another branch, the others wait for "
    "it. If the work is only slow, raise the limit (`limits.stall_time`, `limits.trial_time`).",
    "crash": "Native code failed. Check that torch, the driver and bitsandbytes were built for each other (`finesweep "
    "doctor`), and try without quantization (`model.quantization: none`) or a paged optimizer (`optimizer.name`). "
    "CUDA_LAUNCH_BLOCKING=1 finds the kernel; a bus error often means that /dev/shm is too small.",
    "disk_full": "Free space or quota on the volume that holds the output and the Hugging Face cache, and keep fewer "
    "checkpoints. For a sweep, `finesweep clean` frees space, and `finesweep run` then resumes it.",
    "unknown": "No rule knows this error. Start from the first traceback in the log: later ones usually follow from "
    "it.",
}


def is_too_high(learning_rate: float, optimizer: str = "adamw", all_weights: bool = False) -> bool:
    """Return whether this learning rate is the likeliest cause of a NaN, ahead of the precision."""
    if optimizer == "sgd":
        return learning_rate > 1
    return learning_rate > (1e-3 if all_weights else 1e-2)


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


def _fp32_adapter(config: TrialConfig) -> Iterator[str]:
    if config.adapter.precision == "model" and config.model.precision != "fp32":
        yield "set `adapter.precision: fp32` (now model)"


def _wider_range(config: TrialConfig) -> Iterator[str]:
    yield from _fp32_adapter(config)
    if config.model.precision == "fp16":
        yield "set `model.precision` to bf16 or fp32 (now fp16)"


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


def _gradient(config: TrialConfig, evidence: str) -> Iterator[str]:
    if config.model.precision == "fp16":
        yield from _wider_range(config)
    if config.adapter.kind.adapts_layers and config.adapter.targets != "all":
        targets = config.adapter.targets
        yield f"set `adapter.targets: all` (now {targets if isinstance(targets, str) else ', '.join(targets)})"
    if config.execution.checkpointing != "none":
        yield f"set `execution.checkpointing: none` (now {config.execution.checkpointing})"
    yield f"try another `adapter.method` (now {config.adapter.method})"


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


def _types(config: TrialConfig, evidence: str) -> Iterator[str]:
    yield from _fp32_adapter(config)
    if config.model.quantization == "int8":
        yield "set `model.quantization: nf4` (now int8)"
        yield f"try another `model.int8_threshold` (now {config.model.int8_threshold:g})"
    else:
        yield from _plainer_kernels(config, evidence)


def _placement(config: TrialConfig, evidence: str) -> Iterator[str]:
    if config.execution.checkpointing == "offload":
        yield "set `execution.checkpointing: recompute` (now offload)"
    if config.model.trust_remote_code:
        yield "choose a `model.name` that transformers supports without remote code"
    yield from _plainer_kernels(config, evidence)


def _data(config: TrialConfig, evidence: str) -> Iterator[str]:
    yield "check `data.train` and its templates with `finesweep plan SPEC`"
    yield f"check that `data.cutoff_len` (now {config.data.cutoff_len}) suits both the examples and the model"


# Each yields the changes that these settings leave open, the likeliest first.
_CHANGES: dict[Mode, Callable[[TrialConfig, str], Iterator[str]]] = {
    "nonfinite": _numerics,
    "loss_collapse": _numerics,
    "divergence": _gentler_steps,
    "no_gradient": _gradient,
    "dtype_mismatch": _types,
    "device_mismatch": _placement,
    "unsupported": _plainer_kernels,
    "crash": _plainer_kernels,
    "bad_data": _data,
}


def remedy_for(finding: Finding, config: TrialConfig | None) -> str:
    """Return the finding's own remedy; else the likeliest changes to this trial; else its mode's general advice."""
    if finding.remedy:
        return finding.remedy
    if config is None or finding.mode not in _CHANGES:
        return _GENERAL[finding.mode]
    return _first_two(_CHANGES[finding.mode](config, finding.evidence.lower()))


def _first_two(changes: Iterable[str]) -> str:
    advice = ", or ".join(islice(changes, 2)) or "run `finesweep doctor SPEC` to see what works on this device"
    return f"{advice[0].upper()}{advice[1:]}."


def with_other_learning_rate(failure: Failure, config: TrialConfig, lower_to: float | None) -> str:
    """Return the remedy with another learning rate to go down to, or with None, without that suggestion."""
    if failure.mode not in _CHANGES or _LOWER_LEARNING_RATE not in failure.remedy.lower():
        return failure.remedy
    changes = []
    for change in _CHANGES[failure.mode](config, failure.evidence.lower()):
        if not change.startswith(_LOWER_LEARNING_RATE):
            changes.append(change)
        elif lower_to:
            changes.append(_lower_learning_rate(config, lower_to))
    return _first_two(changes)
