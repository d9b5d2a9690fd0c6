"""Sets fields of a script's `TrainingArguments` and `peft` configs, as if the script had passed those values.

They go in as arguments of `__init__`, so the classes validate them and derive other fields from them as usual.
An export holds a copy of this file, so it stands alone.
"""

from __future__ import annotations

import copy
import functools
import inspect
import threading
from typing import Any, Callable  # noqa: UP035  (it runs on Python 3.8)

_PEFT = "peft."
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class _State(threading.local):
    is_loading = False
    """A saved adapter's config is being read, and has to keep fitting its weights."""


_state = _State()


def _nested(tree: Any, path: list[str], value: Any) -> Any:
    """Return a copy of a field such as `lr_scheduler_kwargs`, with one of its keys set."""
    if not path:
        return copy.deepcopy(value)
    mapping = tree if isinstance(tree, dict) else {}
    return {**mapping, path[0]: _nested(mapping.get(path[0]), path[1:], value)}


def _setting(initialize: Any, values: dict[str, Any], prefix: str, report: Callable[..., None]) -> Any:
    parameters = [one for one in inspect.signature(initialize).parameters.values() if one.kind in _NAMED][1:]
    offered = [one.name for one in parameters]
    positional = [one.name for one in parameters if one.kind is not one.KEYWORD_ONLY]
    own = {name: value for name, value in values.items() if name.partition(".")[0] in offered}

    @functools.wraps(initialize)
    def initialize_with_values(self: Any, *arguments: Any, **options: Any) -> None:
        if not _state.is_loading:
            given = list(arguments)
            for name, value in own.items():
                field, *path = name.split(".")
                if field in positional[: len(given)]:
                    at = positional.index(field)
                    given[at] = _nested(given[at], path, value)
                else:
                    options[field] = _nested(options.get(field), path, value)
            arguments = tuple(given)
            report(type(self).__name__, [prefix + name for name in own], [prefix + name for name in offered])
        initialize(self, *arguments, **options)

    initialize_with_values.sets_fields = True  # type: ignore[attr-defined]
    return initialize_with_values


def _set_in_subclasses(base: Any, values: dict[str, Any], prefix: str, report: Callable[..., None]) -> None:
    """Have every subclass of `base` take these values as arguments of its `__init__`.

    `dataclass` adds `__init__` only after the class is made, so it is wrapped when the class is first instantiated.
    """

    @functools.wraps(base.__init__)  # scripts look at the class's signature
    def new(cls: Any, *arguments: Any, **options: Any) -> Any:
        for owner in cls.__mro__:
            initialize = vars(owner).get("__init__")
            if issubclass(owner, base) and initialize and not hasattr(initialize, "sets_fields"):
                owner.__init__ = _setting(initialize, values, prefix, report)
        return object.__new__(cls)

    base.__new__ = staticmethod(new)


def _leave_saved_configs(base: Any) -> None:
    load = base.from_peft_type.__func__

    @functools.wraps(load)
    def from_peft_type(cls: Any, **options: Any) -> Any:
        before = _state.is_loading
        _state.is_loading = True
        try:
            return load(cls, **options)
        finally:
            _state.is_loading = before

    base.from_peft_type = classmethod(from_peft_type)


def patches(values: dict[str, Any], report: Callable[..., None] = lambda *_: None) -> dict[str, Callable[[Any], None]]:
    """Return what to do to each module. `report` is told each class that is made, what was set, and its fields."""
    of_peft = {name[len(_PEFT) :]: value for name, value in values.items() if name.startswith(_PEFT)}
    of_training = {name: value for name, value in values.items() if not name.startswith(_PEFT)}

    def training_arguments(module: Any) -> None:
        _set_in_subclasses(module.TrainingArguments, of_training, "", report)

    def peft_configs(module: Any) -> None:
        _set_in_subclasses(module.PeftConfigMixin, of_peft, _PEFT, report)
        _leave_saved_configs(module.PeftConfigMixin)

    if not values:
        return {}
    return {"transformers.training_args": training_arguments, "peft.config": peft_configs}
