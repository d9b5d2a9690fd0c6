"""Patches a library once the program has imported it. An export holds a copy of this file, so it stands alone."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any, Callable  # noqa: UP035  (it runs on Python 3.8)

_HERE = os.path.dirname(os.path.abspath(__file__))


class _PatchingFinder:
    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._patches or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                try:
                    self._patches[name](module)
                except Exception as error:
                    if not _is_users_own(module):
                        print(f"finesweep cannot watch {name}: {error!r}", file=sys.stderr)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _is_users_own(module: Any) -> bool:
    """Return whether this is a lone file, such as a script's own `datasets.py`, and not the library of that name."""
    return "." not in module.__name__ and not hasattr(module, "__path__")


def patch_on_import(patches: dict[str, Callable[[Any], None]]) -> None:
    """Call each of these functions on its module, once that module has been imported."""
    sys.meta_path.insert(0, _PatchingFinder(patches))


def run_hidden_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which the one beside this file hides."""
    path = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
