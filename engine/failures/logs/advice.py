"""Advice for someone else's run, leaving out whatever its log shows to be so already."""

from collections.abc import Callable, Iterator
from itertools import islice

from engine.failures.logs.memory import Explanation
from engine.failures.logs.settings import Settings, aside, respell
from engine.failures.modes import Finding, Mode
from engine.failures.remedies import is_too_high, remedy_for

_MOST_CHANGES = 4
_SHARD = "Use a smaller model (`model.name`) or a larger GPU, or shard the model over several with ZeRO-3 or FSDP."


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


def _device_memory(settings: Settings) -> Iterator[str]:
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


def _host_memory(settings: Settings) -> Iterator[str]:
    yield "Free or add RAM, or run fewer processes: each may load its own copy of the model."
    if settings.value("workers") != 0:
        yield "Use fewer data loader workers."
    if not settings.facts & {"bf16", "fp16", "4-bit", "8-bit"}:
        yield "Load the model in 16 bits (`model.precision`)."
    yield from _smaller_weights(settings)


def _wider_range(settings: Settings) -> Iterator[str]:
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


def _gentler_steps(settings: Settings) -> Iterator[str]:
    yield "Lower the learning rate three- to tenfold (`optimizer.lr`)."
    if not settings.value("optimizer.warmup"):
        yield "Warm it up (`optimizer.warmup`)."
    # The tools that we know clip at 1 unless told otherwise.
    clip = settings.value("optimizer.max_grad_norm")
    if clip == 0 or (clip is None and not settings.tool):
        yield "Clip the gradient (`optimizer.max_grad_norm`)."


def _numerics(settings: Settings) -> Iterator[str]:
    steps = _gentler_steps(settings)
    if is_too_high(settings.value("optimizer.lr") or 0, all_weights="all weights" in settings.facts):
        yield next(steps)
    yield from _wider_range(settings)
    yield "Check that truncation leaves every example some labels (`data.cutoff_len`)."
    if "deepspeed" in settings.facts and "sharded" not in settings.facts:
        yield "Under ZeRO-2, try overlap_comm: false, or ZeRO-3."
    yield from steps


def _collapse(settings: Settings) -> Iterator[str]:
    changes = _numerics(settings)
    yield f"A loss of exactly 0 is usually a NaN that the logger hides, or a batch with no labels. {next(changes)}"
    yield from changes


def _types(settings: Settings) -> Iterator[str]:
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


def _crash(settings: Settings) -> Iterator[str]:
    yield "Native code failed. Check that torch, the driver and each compiled extension were built for each other."
    if settings.facts & {"4-bit", "8-bit"}:
        yield "Try without quantization (`model.quantization`) or a paged optimizer (`optimizer.name`)."
    yield "CUDA_LAUNCH_BLOCKING=1 finds the kernel; a bus error (signal 7) often means that /dev/shm is too small."


# Each yields the changes that the log leaves open, the likeliest first.
_CHANGES: dict[Mode, Callable[[Settings], Iterator[str]]] = {
    "oom_device": _device_memory,
    "oom_host": _host_memory,
    "nonfinite": _numerics,
    "loss_collapse": _collapse,
    "divergence": _gentler_steps,
    "dtype_mismatch": _types,
    "crash": _crash,
}


def advise(finding: Finding, settings: Settings, explanation: Explanation | None = None) -> str:
    if explanation:
        advice = " ".join(_explained_memory(explanation, settings))
    elif finding.mode in _CHANGES and not finding.remedy:
        advice = " ".join(islice(_CHANGES[finding.mode](settings), _MOST_CHANGES))
    else:
        advice = remedy_for(finding, None)
    return respell(advice, settings)
