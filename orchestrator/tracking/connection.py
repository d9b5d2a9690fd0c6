"""Reaching MLflow, in the store or on a team's server, without ever showing a password."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.errors import FinesweepError, InputError
from orchestrator.spec.secrets import public_address, without_secrets
from orchestrator.store.databases import Schema
from orchestrator.store.store import Store
from orchestrator.tracking.addresses import backend_of, refuse_malformed, tracking_plugin

NAME_TAG = "finesweep.name"
"""On an experiment that is not called as its sweep is."""
_REJECTIONS = (
    "INVALID_PARAMETER_VALUE",
    "BAD_REQUEST",
    "RESOURCE_DOES_NOT_EXIST",
    "ENDPOINT_NOT_FOUND",
    "INVALID_STATE",
)
_UNREACHABLE = re.compile(r"NewConnectionError|ConnectTimeoutError|ReadTimeoutError|RemoteDisconnected|ConnectionReset")
_BUSY = re.compile(r"error code (408|429|5\d\d)\b|too many (408|429|5\d\d) error|TEMPORARILY_UNAVAILABLE")
# MLflow's own retries stall a caller for minutes. The journal does our retrying.
_CLIENT_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_IMPORTING = threading.Lock()


def import_mlflow() -> Any:
    """Import MLflow lazily, since the import takes seconds."""
    with _IMPORTING:
        for name, value in _CLIENT_SETTINGS.items():
            os.environ.setdefault(name, value)
        import mlflow

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        return mlflow


def is_refusal(error: BaseException) -> bool:
    """Return whether the server refused our credentials, which waiting does not fix."""
    return bool(re.search(r"error code 40[13]\b|UNAUTHENTICATED|PERMISSION_DENIED|authentication failed", str(error)))


def is_rejection(error: BaseException) -> bool:
    """Return whether the server answered that the request itself is wrong. It will answer the same again."""
    status = re.search(r"error code (\d{3})\b", str(error))
    if status:
        return status[1].startswith("4") and status[1] not in ("408", "429")
    return getattr(error, "error_code", None) in _REJECTIONS


def is_outage(error: BaseException) -> bool:
    """Return whether the server is known to be down or busy."""
    return bool(_UNREACHABLE.search(str(error)) or _BUSY.search(str(error)))


class Tracking:
    def __init__(self, store: Store, uri: str | None = None, experiment_name: str | None = None) -> None:
        """With no address, this is the store's own database. `experiment_name` is the sweep's `tracking.experiment`."""
        self.store = store
        self.experiment_name = experiment_name
        uri = (uri or "").strip()
        if not uri.endswith("://"):
            uri = uri.rstrip("/")
        self._uri = None if uri in ("", f"sqlite:///{store.mlflow_db}") else uri
        self.address = public_address(self._uri) if self._uri else None
        self.backend = backend_of(self._uri) if self._uri else "database"
        if self._uri:
            refuse_malformed(self._uri)

    @property
    def uri(self) -> str:
        return self._uri or self.store.database(self.store.mlflow_db, self._schema())

    def _schema(self) -> Schema:
        scripts = Path(import_mlflow().__file__).parent / "store" / "db_migrations"
        import sqlalchemy
        from mlflow.store.db.utils import _upgrade_db
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        def build(uri: str) -> None:
            SqlAlchemyStore(uri, self.store.artifacts.as_uri()).engine.dispose()

        def upgrade(uri: str) -> None:
            _upgrade_db(sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool))

        return Schema("MLflow", scripts, build, upgrade)

    @property
    def registry_uri(self) -> str:
        return os.environ.get("MLFLOW_REGISTRY_URI") or self.uri

    def refuse_unusable(self) -> None:
        """Refuse an address whose plug-in or database driver is missing, or whose plug-in will not take it."""
        if not self._uri:
            return
        try:
            if self.backend == "plugin":
                assert self.client
            elif self.backend == "database":
                import sqlalchemy

                sqlalchemy.make_url(self._uri).get_dialect().import_dbapi()
        except InputError:
            raise
        except Exception as error:
            if not is_outage(error):
                raise InputError(self.explain(error)) from None

    def _make_global(self) -> None:
        """Parts of the client ignore its address for the global one, and so does SageMaker's plug-in as it signs.

        `set_tracking_uri` would also export the address, with its password, to every process that we start.
        """
        import_mlflow().tracking._tracking_service.utils._tracking_uri = self.uri

    @cached_property
    def client(self) -> Any:
        if self.backend == "plugin":
            plugin = tracking_plugin(self.uri)
            import_mlflow()
            plugin.load()  # if that failed as MLflow started, it only warned, and now calls the scheme unknown
            self._make_global()
        return import_mlflow().MlflowClient(self.uri, registry_uri=self.registry_uri)

    def experiments_with(self, tag: str) -> list[Any]:
        """Return the experiments that have this tag, newest first."""
        try:
            # Filtered by the server, since a team's may have more experiments than fit on a page.
            return self.client.search_experiments(
                filter_string=f"tags.`{tag}` LIKE '%'", order_by=["creation_time DESC"]
            )
        except Exception as error:
            if self.backend != "plugin" or not is_rejection(error):
                raise
        # A managed service need not know all of MLflow's filters.
        pages = [self.client.search_experiments()]
        while pages[-1].token:
            pages.append(self.client.search_experiments(page_token=pages[-1].token))
        found = (experiment for page in pages for experiment in page if tag in experiment.tags)
        return sorted(found, key=lambda experiment: experiment.creation_time or 0, reverse=True)

    def find(self, sweep: str) -> Any:
        """Return the sweep's experiment, or None. A colleague knows only the sweep's name, which is in a tag."""
        if self.experiment_name:
            return self.client.get_experiment_by_name(self.experiment_name)
        found = None
        if self.backend != "databricks":  # which refuses a name that is not a path
            found = self.client.get_experiment_by_name(sweep)
        if found and found.tags.get(NAME_TAG, sweep) == sweep:
            return found
        named = self.experiments_with(NAME_TAG)
        return next((experiment for experiment in named if experiment.tags[NAME_TAG] == sweep), None)

    def experiment(self, sweep: str) -> str:
        """Return the id of the sweep's experiment. Create it if need be."""
        found = self.find(sweep)
        if found:
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            return found.experiment_id
        # A server has its own place for files.
        location = self.store.artifacts.as_uri() if self.backend == "database" else None
        # The tag opens MLflow's UI on the table of runs rather than on its GenAI pages.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        if self.experiment_name:
            tags[NAME_TAG] = sweep
        return self.client.create_experiment(self.experiment_name or sweep, location, tags)

    def decorate(self, experiment_id: str, key: str, text: str) -> bool:
        """Set a tag that only the UI needs. Return False if the server rejects it, as some do with saved views."""
        try:
            self.client.set_experiment_tag(experiment_id, key, text)
        except Exception as error:
            if is_rejection(error) or is_refusal(error):
                return False
            raise
        return True

    def rename(self, experiment: Any, sweep: str, aside: str) -> None:
        """Rename the experiment of a sweep that is called `aside` from now on."""
        if NAME_TAG in experiment.tags:
            self.client.set_experiment_tag(experiment.experiment_id, NAME_TAG, aside)
        name = aside if experiment.name == sweep else f"{experiment.name}-{aside.rpartition('-')[2]}"
        self.client.rename_experiment(experiment.experiment_id, name)

    def retire(self, name: str, aside: str) -> None:
        """Delete the sweep's experiment. It is renamed first, since a deleted one would still hold its name."""
        with self.errors():
            found = self.find(name)
            if found and found.lifecycle_stage == "active":
                self.rename(found, name, aside)
                self.client.delete_experiment(found.experiment_id)

    def explain(self, error: BaseException) -> str:
        where = self.address or self.store.mlflow_db
        detail = without_secrets(" ".join(str(error).split()), self._uri)[:300]
        if _UNREACHABLE.search(str(error)):
            return f"MLflow at {where} does not answer."
        return f"MLflow at {where}: {detail.rstrip('.')}.{self._hint(error)}"

    def _hint(self, error: BaseException) -> str:
        if isinstance(error, ImportError) and self.backend == "plugin":
            return " Its MLflow plug-in could not be imported; reinstall that with its dependencies."
        if isinstance(error, ImportError):
            postgres = str(error.name).startswith("psycopg")
            return f" Install {'the extra finesweep[postgres]' if postgres else error.name or 'it'}."
        if "Invalid Host header" in str(error):
            return " The server has to list this host name in MLFLOW_SERVER_ALLOWED_HOSTS."
        if is_rejection(error) and self.backend == "databricks" and not self.experiment_name:
            return " On Databricks, set tracking.experiment to a path such as /Users/YOU/NAME."
        if not is_refusal(error):
            return ""
        if self.backend == "plugin":
            return " Check the credentials that its MLflow plug-in uses."
        if self.backend != "database":
            return " Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
        return " Put the address, with its user and password, in MLFLOW_TRACKING_URI."

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn whatever the client, HTTP or a database driver raises into a message."""
        try:
            self._make_global()
            yield
        except FinesweepError:
            raise
        except Exception as error:
            raise (InputError if is_refusal(error) else FinesweepError)(self.explain(error)) from None


def default_uri(*preferred: str | None) -> str | None:
    return next(filter(None, (*preferred, os.environ.get("MLFLOW_TRACKING_URI"))), None)
