"""Keeping passwords and tokens out of messages, logs and the store."""

import os
import re
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)(?:[^:/\s]{0,200}:\S{1,2000}|[^\s/]{0,2000})@")
_QUERY_SECRET = re.compile(r"(?i)((?:password|pwd|token|secret|[?&]key)=)[^&\s]*")
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN", "DATABRICKS_TOKEN")


def public_address(uri: str) -> str:
    """Return the address without its secrets, by its structure alone: a password such as `mlflow` may also be the
    host's name.
    """
    scheme, slashes, rest = uri.partition("://")
    if not slashes:
        return uri.rpartition("@")[2]
    return _QUERY_SECRET.sub(r"\1***", uri if scheme == "sqlite" else f"{scheme}://{rest.rpartition('@')[2]}")


def without_secrets(text: str, uri: str | None = None) -> str:
    secrets = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    if uri and "@" in uri:
        password = uri.rpartition("@")[0].partition("://")[2].partition(":")[2]
        text = text.replace(uri, public_address(uri))
        secrets += [password, unquote(password)]
    text = _QUERY_SECRET.sub(r"\1***", _USER.sub("", text))
    for secret in secrets:
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text
