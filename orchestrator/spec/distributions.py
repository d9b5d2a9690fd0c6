"""The space's dimensions in Optuna's terms."""

import json
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from orchestrator.spec.space import Dimension, Space, among

optuna.logging.set_verbosity(optuna.logging.ERROR)


def _label(value: Any) -> str:
    # Optuna loses lists, and takes 1 for True.
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def name_of(dimension: Dimension, space: Space) -> str:
    """Return the dimension's name in Optuna, where each case of a key is a parameter of its own."""
    if len(space.cases(dimension.key)) == 1:
        return dimension.key
    return f"{dimension.key} when {_label(dimension.when)}"


def distribution_of(dimension: Dimension) -> BaseDistribution:
    if dimension.choices is not None:
        return CategoricalDistribution([_label(choice) for choice in dimension.choices])
    if dimension.integer:
        return IntDistribution(dimension.low, dimension.high, dimension.log, dimension.step or 1)
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


def suggest(trial: optuna.Trial, dimension: Dimension, space: Space) -> Any:
    name = name_of(dimension, space)
    if dimension.choices is not None:
        choices = {_label(choice): choice for choice in dimension.choices}
        return choices[trial.suggest_categorical(name, list(choices))]
    if dimension.integer:
        return trial.suggest_int(name, dimension.low, dimension.high, log=dimension.log, step=dimension.step or 1)
    value = trial.suggest_float(name, dimension.low, dimension.high, log=dimension.log, step=dimension.step)
    if dimension.step:
        return dimension.value_at(round((value - dimension.low) / dimension.step))
    return value


def translate(values: dict[str, Any], space: Space) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
    """Return a trial's settings as parameters of today's space, leaving out those that lie outside it."""
    params = {}
    distributions = {}
    for dimension in space.active(values):
        value = values.get(dimension.key)
        if dimension.contains(value):
            name = name_of(dimension, space)
            if dimension.choices is not None:
                value = _label(next(choice for choice in dimension.choices if among(value, [choice])))
            params[name] = value
            distributions[name] = distribution_of(dimension)
    return params, distributions
