"""Knowing when no point of the space could succeed."""

from collections.abc import Sequence

from engine.failures.modes import Failure
from orchestrator.store.records import Trial

_FEWEST_FAILURES = 3
_MODEL = ("model.name", "model.precision", "model.quantization", "adapter.method", "adapter.init_from")
_SIZE = (*_MODEL, "adapter.", "data.", "train.batch_size", "train.loss", "execution.", "optimizer.name")
_KERNELS = (*_MODEL, "model.", "adapter.precision", "adapter.targets", "optimizer.name", "execution.")
# The settings that can change whether a trial fails in a given way. For other modes, any can.
_CAUSES = {
    "oom_device": _SIZE,
    "oom_host": _SIZE,
    "timeout": (*_SIZE, "train."),
    "unsupported": (*_KERNELS, "train.loss", "train.batch_size"),
    "dtype_mismatch": _KERNELS,
    "device_mismatch": _KERNELS,
    "bad_config": (*_MODEL, "adapter.targets"),
    "bad_data": (*_MODEL, "data.", "train.loss"),
    "no_gradient": (*_MODEL, "adapter."),
}


def _causes(failure: Failure) -> tuple[str, ...]:
    if failure.mode in _CAUSES:
        return _CAUSES[failure.mode]
    if failure.phase in ("load", "data") or failure.step == 0:
        return (*_KERNELS, "data.")
    if failure.mode == "nonfinite" and failure.step == 1:  # before anything was learned
        return (*_MODEL, "adapter.precision", "optimizer.") if failure.in_update else (*_KERNELS, "adapter.", "data.")
    return ("",)


def is_futile(trials: Sequence[Trial], swept: Sequence[str]) -> bool:
    """Whether these trials all failed for one reason that no swept setting affects."""
    failures = [trial.failure for trial in trials if trial.failure]
    if len(failures) < max(len(trials), _FEWEST_FAILURES) or len({(f.mode, f.phase) for f in failures}) > 1:
        return False
    return not any(key.startswith(_causes(failure)) for failure in failures for key in swept)
