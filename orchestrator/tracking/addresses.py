"""Which addresses MLflow can reach, by itself or through a plug-in. Finding that out needs no import of MLflow."""

import re
from importlib.metadata import EntryPoint, entry_points
from typing import Literal
from urllib.parse import urlsplit

from engine.errors import InputError
from orchestrator.spec.secrets import public_address

Backend = Literal["server", "databricks", "database", "plugin"]

TRACKING_PLUGINS = "mlflow.tracking_store"
REGISTRY_PLUGINS = "mlflow.model_registry_store"
_BUILT_IN: dict[Backend, str] = {
    "server": r"https?://.*",
    "databricks": r"databricks(://.*)?",
    "database": r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://.*",
}
# MLflow knows these schemes too, but keeps no runs there.
_UNITY_CATALOG = ("databricks-uc", "uc")
_PACKAGES = {"azureml:": "azureml-mlflow", "arn:aws": "sagemaker-mlflow"}
_EXAMPLES = "write one such as http://HOST:5000 or sqlite:///FILE"


def backend_of(uri: str) -> Backend:
    return next((backend for backend, form in _BUILT_IN.items() if re.fullmatch(form, uri)), "plugin")


def _scheme(uri: str) -> str:
    """MLflow chooses a plug-in by what precedes the first colon, so SageMaker's is called `arn`."""
    return uri.partition(":")[0].lower()


def _package(uri: str) -> str | None:
    return next((package for prefix, package in _PACKAGES.items() if uri.lower().startswith(prefix)), None)


def plugin_for(uri: str, group: str) -> EntryPoint | None:
    if ":" not in uri:  # MLflow would take it for a folder
        return None
    return next(iter(entry_points(group=group, name=_scheme(uri))), None)


def refuse_malformed(uri: str) -> None:
    """Refuse what is no address on any machine. A store stays readable where its sweep's plug-in is not installed."""
    shown = public_address(uri)
    if backend_of(uri) == "plugin":
        has_scheme = re.match(r"[a-zA-Z][\w+.-]+://", uri) and _scheme(uri) not in ("file", *_UNITY_CATALOG)
        if not (has_scheme or _package(uri) or plugin_for(uri, TRACKING_PLUGINS)):
            raise InputError(f"{shown!r} is not a tracking address; {_EXAMPLES}")
    if backend_of(uri) != "server":
        return
    # Such a sign ends the host's name, so part of the password would be taken for the host.
    if re.match(r"https?://.*[/?#].*@", uri):
        raise InputError(
            f"the password for {shown} holds a /, ? or #. Percent-encode it, or pass it in "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
        )
    if not _names_host(shown):
        raise InputError(f"{shown!r} is not a tracking address, since its host or port is wrong; {_EXAMPLES}")


def _names_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and " " not in parts.netloc
    except ValueError:  # the port is no number
        return False


def tracking_plugin(uri: str) -> EntryPoint:
    """Return the plug-in that serves this address, or say what to install."""
    plugin = plugin_for(uri, TRACKING_PLUGINS)
    if plugin:
        return plugin
    shown = public_address(uri)
    if _package(uri):
        raise InputError(f"MLflow needs a plug-in for {shown}. Install the package {_package(uri)}")
    raise InputError(
        f"{shown!r} is not a tracking address that MLflow or an installed plug-in serves. Install the plug-in for "
        f"{_scheme(uri)}://, or {_EXAMPLES}"
    )


def refuse_no_registry(uri: str) -> None:
    if backend_of(uri) != "plugin" or _scheme(uri) in _UNITY_CATALOG or plugin_for(uri, REGISTRY_PLUGINS):
        return
    remedy = "Name another registry in MLFLOW_REGISTRY_URI"
    if _package(uri) and not plugin_for(uri, TRACKING_PLUGINS):
        remedy = f"Install the package {_package(uri)}"
    raise InputError(f"--register: no installed MLflow plug-in has a model registry at {public_address(uri)}. {remedy}")
