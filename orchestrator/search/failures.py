"""What failed trials say about the rest of the space: which points are risky, and when all are hopeless."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.failures.modes import Failure
from orchestrator.spec.space import Space, among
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

Point = Mapping[str, Any]
_INACTIVE = -1e6


def _causes(failure: Failure) -> tuple[str, ...]:
    if failure.mode in _CAUSES:
        return _CAUSES[failure.mode]
    if failure.phase in ("load", "data") or failure.step == 0:
        return (*_KERNELS, "data.")
    if failure.mode == "nonfinite" and failure.step == 1:  # before anything was learned
        if failure.in_update:
            return (*_MODEL, "adapter.precision", "optimizer.")
        return (*_KERNELS, "adapter.", "data.")
    return ("",)


def _is_commands_own(failures: Sequence[Failure]) -> bool:
    """Return whether the command itself is at fault, and not its swept arguments.

    Nothing is known about those, so only the very same error each time shows that they are not the cause.
    """
    if failures[0].mode == "bad_config" and failures[0].phase in ("eval", "save"):  # it reports no objective
        return True
    is_one_error = len({(failure.mode, failure.evidence) for failure in failures}) == 1
    return (
        is_one_error and len(failures) >= _FEWEST_FAILURES and failures[0].mode in ("bad_config", "bad_data", "unknown")
    )


def is_futile(trials: Sequence[Trial], swept: Sequence[str]) -> bool:
    """Return whether these trials all failed for one reason that no swept setting affects."""
    failures = [trial.failure for trial in trials if trial.failure]
    if failures and not trials[0].config.known_loss:
        return len(failures) == len(trials) and _is_commands_own(failures)
    if len(failures) < max(len(trials), _FEWEST_FAILURES) or len({(f.mode, f.phase) for f in failures}) > 1:
        return False
    return not any(key.startswith(_causes(failure)) for failure in failures for key in swept)


def _features(point: Point, space: Space) -> list[float]:
    features = []
    for dimension in space.dimensions:
        value = point.get(dimension.key)
        choices = dimension.choices or ()
        if not all(isinstance(choice, int | float) for choice in choices):
            features += [float(among(value, [choice])) for choice in choices]
        elif isinstance(value, int | float):
            features.append(math.log(value) if dimension.log and value > 0 else value)
        else:
            features.append(_INACTIVE)
    return features


def failure_risk(points: Sequence[Point], failed: Sequence[bool], space: Space) -> Callable[[Point], float]:
    """Fit a point's chance of failing. Failures follow thresholds on a few settings, which trees learn quickly."""
    if len(set(failed)) < 2:
        return lambda _: 0.0
    from sklearn.ensemble import ExtraTreesClassifier

    forest = ExtraTreesClassifier(n_estimators=30, max_features=None, random_state=0)
    forest.fit([_features(point, space) for point in points], failed)
    return lambda point: forest.predict_proba([_features(point, space)])[0, 1]
