"""Guessing whether a point will fail. TPE alone keeps crossing an edge when the best results lie just inside it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orchestrator.spec.space import Space, among

Point = Mapping[str, Any]
_INACTIVE = -1e6


def _features(point: Point, space: Space) -> list[float]:
    features = []
    for dimension in space.dimensions:
        value, choices = point.get(dimension.key), dimension.choices or ()
        if not all(isinstance(choice, int | float) for choice in choices):
            features += [float(among(value, [choice])) for choice in choices]
        elif isinstance(value, int | float):
            features.append(math.log(value) if dimension.log and value > 0 else value)
        else:
            features.append(_INACTIVE)
    return features


def failure_risk(points: Sequence[Point], failed: Sequence[bool], space: Space) -> Callable[[Point], float]:
    """Failures follow thresholds on a few settings, which is what trees learn from few examples."""
    if len(set(failed)) < 2:
        return lambda _: 0.0
    from sklearn.ensemble import ExtraTreesClassifier

    forest = ExtraTreesClassifier(n_estimators=30, max_features=None, random_state=0)
    forest.fit([_features(point, space) for point in points], failed)
    return lambda point: forest.predict_proba([_features(point, space)])[0, 1]
