"""Building and migrating the store's SQLite files, never in place."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from engine.errors import FinesweepError, InputError
from engine.files import written_aside


@cache
def _revisions(scripts: Path) -> list[str]:
    from alembic.script import ScriptDirectory

    return [script.revision for script in ScriptDirectory(str(scripts)).walk_revisions()]


@dataclass(frozen=True)
class Schema:
    """An installed library's tables. Both functions take a database's address."""

    library: str
    scripts: Path
    """Its Alembic migrations."""
    build: Callable[[str], None]
    upgrade: Callable[[str], None]

    @property
    def known(self) -> list[str]:
        return _revisions(self.scripts)

    @property
    def head(self) -> str:
        return self.known[0]


def revision_of(path: Path) -> str | None:
    """Return the database's revision, or None for a file that is missing or empty."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            return database.execute("SELECT version_num FROM alembic_version").fetchone()[0]
    except (sqlite3.DatabaseError, TypeError) as error:
        raise InputError(
            f"cannot read {path}: {error}. If it is damaged, restore it from a copy, or move it away: "
            "`finesweep run` fills a new one from the trials' journals"
        ) from None


def bring_up_to_date(path: Path, revision: str | None, schema: Schema) -> None:
    """Build the database, or migrate a copy of it and swap that in. The original stays beside it."""
    for leftover in path.parent.glob(f".{path.name}.partial*"):
        leftover.unlink()
    with written_aside(path) as partial:
        if revision is None:
            schema.build(f"sqlite:///{partial}")
            return
        for copy in (partial, path.with_name(f"{path.name}.before-{schema.head}")):
            with closing(sqlite3.connect(path, timeout=60)) as source, closing(sqlite3.connect(copy)) as target:
                source.backup(target)
        try:
            schema.upgrade(f"sqlite:///{partial}")
        except Exception as error:
            raise FinesweepError(
                f"the installed {schema.library} could not migrate a copy of {path}, which is untouched: {error}"
            ) from error
