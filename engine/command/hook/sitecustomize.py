"""Python imports this as it starts. It guards the user's files, and patches each library once that is imported."""

from __future__ import annotations

import os
import sys


def _watch() -> None:
    import finesweep_fields
    import finesweep_files
    import finesweep_imports
    import finesweep_launchers
    import finesweep_saving
    import finesweep_watch
    from finesweep_events import emit, orders

    def report(config: str, names: list[str], offered: list[str]) -> None:
        emit("fields", config=config, names=names, offered=offered)

    finesweep_files.install()
    finesweep_imports.patch_on_import(
        {
            **finesweep_saving.PATCHES,
            **finesweep_launchers.PATCHES,
            **finesweep_fields.patches(orders().get("fields", {}), report),
            "transformers.trainer": finesweep_watch.install,
        }
    )


def _put_own_programs_first() -> None:
    """Put this environment first on PATH, so that a `torchrun` or `accelerate` that the program calls is its own."""
    if sys.prefix != sys.base_prefix or os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        own = os.path.dirname(sys.executable)
        others = [entry for entry in os.environ.get("PATH", os.defpath).split(os.pathsep) if entry != own]
        os.environ["PATH"] = os.pathsep.join([own, *others])


if __name__ == "sitecustomize":
    from finesweep_imports import run_hidden_sitecustomize

    if "FINESWEEP_WATCH" in os.environ:
        _put_own_programs_first()
        _watch()
    run_hidden_sitecustomize()
