"""Python imports this as it starts. It waits for `transformers.Trainer`, and then has that watched."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, path: list[str]) -> Any:
    spec = importlib.machinery.PathFinder.find_spec(name, path)
    if not (spec and spec.loader):
        return None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _TrainerFinder:
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "transformers.trainer" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute(module)
                try:
                    _load("finesweep_watch", [_HERE]).install(module.Trainer)
                except Exception as error:
                    print(f"finesweep cannot watch this Trainer: {error!r}", file=sys.stderr)

            spec.loader.exec_module = execute_and_watch
        return spec


if __name__ == "sitecustomize":
    if "FINESWEEP_WATCH" in os.environ:
        sys.meta_path.insert(0, _TrainerFinder())
    # This file hides the environment's own.
    _load("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != _HERE])
