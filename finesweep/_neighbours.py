"""Our other two packages have common names, and the caller's folder comes first on the import path."""

from importlib.util import find_spec
from pathlib import Path


def refuse_other_packages() -> None:
    """Refuse a module of the caller's under either name, without running it."""
    root = Path(__file__).resolve().parent.parent
    for name in ("engine", "orchestrator"):
        found = find_spec(name)
        where = found and (found.origin or next(iter(found.submodule_search_locations or ()), None))
        if where and Path(where).resolve() != root / name / "__init__.py":
            raise ImportError(
                f"finesweep needs its own package `{name}`, and {where} is in the way. Rename that, or move this "
                "program to another folder. The `finesweep` command works beside it.",
                name=name,
            )


refuse_other_packages()
