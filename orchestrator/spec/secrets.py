"""Keeping passwords and tokens out of messages, logs and the store."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from engine.command.rendering import config_values, words_of
from engine.config import TrialConfig

_USER = re.compile(r"(?<=://)(?:[^:/\s]{0,200}:\S{1,2000}|[^\s/]{0,2000})@")
_QUERY_SECRET = re.compile(r"(?i)((?:password|pwd|token|secret|[?&]key)=)[^&\s]*")
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN", "DATABRICKS_TOKEN")
_SECRET_NAME = re.compile(
    r"(?i)(.*[_.-])?(token|secret|password|passwd|credentials?|auth|(api|access|secret|private|license|wandb)[_-]?key)"
)
_VOCABULARY_TOKEN = re.compile(r"(?i).*(eos|bos|pad|unk|sep|mask|cls|stop|special|start|end|image|per)[_-]token")
_KNOWN_FORM = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|ghp_\w{20,})")
MASK = "***"


def public_address(uri: str) -> str:
    """Return the address without its secrets, by its structure alone: a password such as `mlflow` may also be the
    host's name.
    """
    scheme, slashes, rest = uri.partition("://")
    if not slashes:
        return uri.rpartition("@")[2]
    return _QUERY_SECRET.sub(r"\1***", uri if scheme == "sqlite" else f"{scheme}://{rest.rpartition('@')[2]}")


def without_secrets(text: str, uri: str | None = None, known: Iterable[str] = ()) -> str:
    secrets = [*(os.environ.get(name, "") for name in _SECRET_VARIABLES), *known]
    if uri and "@" in uri:
        password = uri.rpartition("@")[0].partition("://")[2].partition(":")[2]
        text = text.replace(uri, public_address(uri))
        secrets += [password, unquote(password)]
    text = _QUERY_SECRET.sub(r"\1***", _USER.sub("", _KNOWN_FORM.sub(MASK, text)))
    for secret in secrets:
        text = text.replace(secret, "***") if len(secret) > 3 else text
    return text


def is_secret(name: str) -> bool:
    """Return whether an argument or a variable of this name holds a secret. `hub_token` does, and `eos_token` not."""
    name = name.lstrip("-")
    return bool(_SECRET_NAME.fullmatch(name) and not _VOCABULARY_TOKEN.fullmatch(name)) or name.endswith("_KEY")


def secrets_in_words(words: Sequence[str]) -> list[str]:
    found = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if is_secret(name) and (equals or name.startswith("-")):
            found.append(value if equals else following)
    return [value for value in found if value and not value.startswith(("{", "--"))]


def _secrets_in_tree(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in_tree(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in_tree(item, name)
    elif is_secret(name) and str(value).lower() not in ("true", "false", "none", "null"):
        yield str(value)


def secrets_of(config: TrialConfig) -> list[str]:
    """Return every secret that a command is given, and so may print."""
    trees = [config.args, config.command.env, config_values(config.command.config), dict(os.environ)]
    return [*secrets_in_words(words_of(config.command)), *_secrets_in_tree(trees)]


def as_recorded(config: TrialConfig) -> TrialConfig:
    """Return a command's settings without their secrets, and without the values of `command.env`."""
    if not config.is_command:
        return config
    words = words_of(config.command)
    secrets = secrets_in_words(words)

    def masked(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: masked(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [masked(item, name) for item in value]
        if any(_secrets_in_tree(value, name)):
            return MASK
        return _without_own_secrets(value, secrets) if isinstance(value, str) else value

    run = masked(words)
    values = {"command.run": run} if run != words else {}
    values["command.env"] = dict.fromkeys(config.command.env, MASK)
    return config.with_values(values | {f"args.{name}": value for name, value in masked(config.args).items()})


def _without_own_secrets(text: str, secrets: Iterable[str]) -> str:
    """This does not depend on the environment, since a trial's digest is made from it."""
    for secret in secrets:
        text = MASK if text == secret else text.replace(f"={secret}", f"={MASK}")
    return _USER.sub(f"{MASK}@", _KNOWN_FORM.sub(MASK, text)) if f"{MASK}@" not in text else text
