"""Python imports this as it starts. It guards the user's files, and patches each library once that is imported."""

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
    """A script's own `datasets.py` has nothing to patch."""
    return "." not in module.__name__ and not hasattr(module, "__path__")


def _watch() -> None:
    import finesweep_files
    import finesweep_saving
    import finesweep_watch

    finesweep_files.install()
    sys.meta_path.insert(
        0, _PatchingFinder({**finesweep_saving.PATCHES, "transformers.trainer": finesweep_watch.install})
    )


def _put_own_programs_first() -> None:
    """A `torchrun` or `accelerate` that the program calls has to be of its own environment, as if that were active."""
    if sys.prefix != sys.base_prefix or os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        own = os.path.dirname(sys.executable)
        others = [entry for entry in os.environ.get("PATH", os.defpath).split(os.pathsep) if entry != own]
        os.environ["PATH"] = os.pathsep.join([own, *others])


def _run_hidden_sitecustomize() -> None:
    """This file hides the environment's own."""
    path = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "FINESWEEP_WATCH" in os.environ:
        _put_own_programs_first()
        _watch()
    _run_hidden_sitecustomize()
