"""The store: one folder with the databases, each sweep's files, and caches."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from engine.errors import InputError
from engine.files import write_whole
from orchestrator.spec.problems import suggestion
from orchestrator.store.databases import Schema, bring_up_to_date, revision_of
from orchestrator.store.records import SweepInfo

# Earlier formats are read as they are. Earlier releases must not open this one, since they score differently and would
# rank its trials beside their own.
FORMAT = 4
# MLflow writes absolute paths into these, and has no way to move them.
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


HELD_OUT = "held_out.jsonl"


class Store:
    def __init__(self, root: Path | str) -> None:
        """Open a store without creating it. Refuse one from a newer release, and repair one that has been moved."""
        self.root = Path(root).expanduser().resolve()
        if "?" in str(self.root) or "%" in str(self.root):
            raise InputError(f"--store: SQLite addresses cannot hold the ? or % in {self.root}; choose another folder")
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"--store: {self.root} is not a folder")
        self.cache = self.root / "cache"
        self.artifacts = self.root / "artifacts"
        self.mlflow_db = self.root / "mlflow.db"
        self.optuna_db = self.root / "optuna.db"
        self._marker = self.root / "store.json"
        if self._marker.exists() and self._recorded()[1] != self.root and os.access(self.root, os.W_OK):
            with self._locked():
                self._follow_move(*self._recorded())

    def _recorded(self) -> tuple[int, Path]:
        """Return the store's format, and where it last was."""
        try:
            marker = json.loads(self._marker.read_bytes())
            if marker["format"] > FORMAT:
                raise InputError(
                    f"the store {self.root} has format {marker['format']}, from a newer finesweep; this one reads "
                    f"up to format {FORMAT}. Upgrade finesweep, or choose another --store"
                )
            return marker["format"], Path(marker["root"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._marker} is damaged: {error}") from error

    def _follow_move(self, version: int, old: Path) -> None:
        if revision_of(self.mlflow_db):
            before, after = (f"{root.as_uri()}/artifacts" for root in (old, self.root))
            with closing(sqlite3.connect(self.mlflow_db, timeout=30)) as database, database:
                for table, column in _PATH_COLUMNS:
                    database.execute(
                        f"UPDATE {table} SET {column} = :after || substr({column}, length(:before) + 1) "
                        f"WHERE substr({column}, 1, length(:before)) = :before",
                        {"before": before, "after": after},
                    )
        self._mark(version)

    def _mark(self, version: int) -> None:
        write_whole(self._marker, json.dumps({"format": version, "root": str(self.root)}))

    def _locked(self, name: str = "store") -> FileLock:
        return FileLock(self.root / "locks" / f"{name}.lock")

    def create(self) -> None:
        try:
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
        except (PermissionError, NotADirectoryError) as error:
            raise InputError(f"--store: cannot write to {self.root}: {error.strerror}") from error
        with self._locked():
            if not self._marker.exists():
                self._mark(FORMAT)

    def database(self, path: Path, schema: Schema) -> str:
        """Return the database's address. It is built or migrated aside, since one that was left half done is broken."""
        revision = revision_of(path)
        if revision != schema.head:
            if revision and revision not in schema.known:
                raise InputError(
                    f"{path} was written by a newer {schema.library} than the one installed here. Upgrade "
                    f"{schema.library}, or choose another --store"
                )
            self.create()
            with self._locked(path.name):
                revision = revision_of(path)
                if revision != schema.head:
                    bring_up_to_date(path, revision, schema)
        return f"sqlite:///{path}"

    def sweep(self, name: str) -> Path:
        return self.root / "sweeps" / name

    def trial(self, name: str, number: int) -> Path:
        return self.sweep(name) / "trials" / str(number)

    def replays(self, name: str) -> Path:
        return self.root / "replays" / name

    def scratch(self, name: str) -> Path:
        return self.root / "scratch" / name

    def names(self) -> list[str]:
        return sorted(path.parent.name for path in self.root.glob("sweeps/*/sweep.json"))

    def find(self, name: str) -> SweepInfo | None:
        if name not in self.names():
            return None
        try:
            path = self.sweep(name) / "sweep.json"
            saved = SweepInfo.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} is damaged ({error.errors()[0]['msg']}); restore it from a copy") from None
        return saved.model_copy(update={"name": name})  # setting a sweep aside only renames its folder

    def info(self, name: str) -> SweepInfo:
        info = self.find(name)
        if info:
            return info
        hint = suggestion(name, self.names()) if self.names() else "it has none yet"
        raise InputError(f"there is no sweep {name!r} in {self.root}; {hint}")

    def refuse_taken_folder(self, name: str) -> None:
        """Refuse a new sweep whose folder already holds another's trials."""
        folder = self.sweep(name)
        if name in self.names() or not folder.exists():
            return
        other = next((other for other in self.names() if self.sweep(other).samefile(folder)), None)
        if other:
            raise InputError(
                f"this file system cannot tell {name!r} from the existing sweep {other!r}. To resume that one, "
                "spell its name as it does; else choose another (--set name=NEW)"
            )
        if (folder / "trials").exists():
            raise InputError(
                f"{folder} holds trials, but its sweep.json is missing. Restore that file from a copy, move the "
                "folder away, or choose another name (--set name=NEW)"
            )

    def save(self, info: SweepInfo) -> None:
        self.create()
        if self._recorded()[0] < FORMAT:
            with self._locked():
                self._mark(FORMAT)
        self.sweep(info.name).mkdir(parents=True, exist_ok=True)
        write_whole(self.sweep(info.name) / "sweep.json", info.model_dump_json(indent=1))

    @contextmanager
    def own(self, name: str, activity: str = "run", called: str | None = None) -> Iterator[None]:
        """Hold the sweep's lock for this activity. The system drops the lock however this process ends."""
        self.create()
        lock = self._locked(f"{activity}-{name}")
        try:
            lock.acquire(timeout=1)  # `is_running` holds it for an instant
        except Timeout:
            raise InputError(f"a {activity} of {called or name!r} is already running in another process") from None
        try:
            yield
        finally:
            lock.release()

    def is_running(self, name: str) -> bool:
        return self._is_held(f"run-{name}")

    def is_in_use(self, apart_from: str) -> bool:
        """Return whether anything but this sweep holds a lock."""
        locks = [path.stem for path in self.root.glob("locks/*.lock")]
        return any(self._is_held(lock) for lock in locks if lock.partition("-")[2] != apart_from)

    def _is_held(self, lock: str) -> bool:
        try:
            with self._locked(lock).acquire(timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy
            return False


def size_of(*paths: Path) -> int:
    """Return the bytes under these paths. A file with several links counts once."""
    sizes = {}
    for path in paths:
        for file in [path, *path.rglob("*")]:
            try:
                if file.is_file():
                    found = file.stat()
                    sizes[found.st_ino] = found.st_size
            except FileNotFoundError:  # a running sweep removed it
                continue
    return sum(sizes.values())
