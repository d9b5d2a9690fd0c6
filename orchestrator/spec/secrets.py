"""Keeping passwords and tokens out of messages, logs and the store.

This goes by names and forms, and so can miss one. A tracking server gets only what `tracking/sharing.py` allows.
"""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from engine.command.rendering import PLACEHOLDER, config_values, words_of
from engine.config import CommandConfig, TrialConfig

MASK = "***"
_USER = re.compile(r"(?<=://)(?:[^:/\s]{0,200}:\S{1,2000}|[^\s/]{0,2000})@")
_QUERY_SECRET = re.compile(r"(?i)((?:password|pwd|token|secret|[?&]key)=)[^&\s]*")
_KNOWN_FORM = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|ghp_\w{20,})")
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN", "DATABRICKS_TOKEN")
# Named values inside one word, as in a URL's query, inline JSON, or the script of `sh -c`.
# A value is only looked ahead at, since it may hold another pair.
_INNER_VALUES = (
    re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,80})=["']?(?=(?P<value>[^\s"'&,;]+))"""),
    re.compile(r"""["'](?P<name>[\w.-]{1,80})["']\s*:\s*["'](?=(?P<value>[^"']+))"""),
    re.compile(r"""(?<!\S)(?P<name>--[\w.-]{1,80}) +["']?(?=(?P<value>[^\s"']+))"""),
    re.compile(r"(?P<name>Bearer) +(?=(?P<value>[\w.~+/=-]{8,}))"),
)

# These match names in snake case. A name may be added, but none removed: stored digests were made with it masked.
_SERVICES = "wandb|hf|hub|openai|gemini|google|anthropic|claude|azure|aws|comet|neptune|groq|cohere|mistral|deepseek"
_SECRET_NAME = re.compile(
    r"(.*(secrets?|password|passwd|passphrase)|.*_pwd|(.*_)?(token|credentials?|auth|authorization|bearer|cookie|db_pass|"
    rf"(api|access|auth|secret|private|license|{_SERVICES})_?(keys?|token)))(_?\d+)?"
)
_VOCABULARY_TOKEN = re.compile(r"(.*_)?(eos|bos|pad|unk|sep|mask|cls|stop|special|start|end|image|per)_token")
_KEY_NAME = re.compile(r"(.*_)?key")
# Many programs call a column of the data a key.
_COLUMN_KEY = re.compile(
    r"(.*_)?(input|output|prompt|response|completion|question|answer|instruction|system|context|text|label|target|"
    r"source|chosen|rejected|messages?|chat|tools?|images?|videos?|audio|reward|fn|score|metric|loss|data|column|field|"
    r"split|sort|group|id|lora)_key"
)

NUMBER = re.compile(r"[+-]?(\d{1,12}(\.\d{0,24})?|\.\d{1,24})([eE][+-]?\d{1,3})?")
"""A longer row of digits is more likely an account or a token than a setting."""
_SWITCHES = ("true", "false", "none", "null")
# Values that many variables take. They are no secret, and a log needs the same words for other things.
_COMMON_VALUES = re.compile(
    r"(?i)true|false|none|null|auto|default|disabled?|enabled?|online|offline|dryrun|cuda(:\d+)?|nccl|gloo|bf16|fp16|"
    r"fp32|debug|detail|info|warn|warning|error|critical|ignore|train|test|eval|localhost|utf-?8|"
    r"expandable_segments:true|\d{1,5}([.,]\d{1,4})*"
)
_FEWEST_CHARACTERS = 4
# A text of this length does not turn up inside another word by chance.
_DISTINCTIVE_CHARACTERS = 8


def public_address(uri: str) -> str:
    """Return the address without its secrets.

    They are found by position and not by value, since a password such as `mlflow` may also be the host's name.
    """
    scheme, slashes, rest = uri.partition("://")
    if not slashes:
        return _QUERY_SECRET.sub(r"\1***", uri.rpartition("@")[2])
    return _QUERY_SECRET.sub(r"\1***", uri if scheme == "sqlite" else f"{scheme}://{rest.rpartition('@')[2]}")


def without_secrets(text: str, uri: str | None = None, known: Iterable[str] = ()) -> str:
    secrets = {*(os.environ.get(name, "") for name in _SECRET_VARIABLES), *known}
    if uri and "@" in uri:
        password = uri.rpartition("@")[0].partition("://")[2].partition(":")[2]
        text = text.replace(uri, public_address(uri))
        secrets |= {password, unquote(password)}
    for secret in sorted(secrets, key=len, reverse=True):  # one may hold another
        text = _without(secret, text)
    return _QUERY_SECRET.sub(r"\1***", _USER.sub("", _KNOWN_FORM.sub(MASK, text)))


def _without(secret: str, text: str) -> str:
    if len(secret) < _FEWEST_CHARACTERS:
        return text
    if len(secret) < _DISTINCTIVE_CHARACTERS:
        if secret not in text:
            return text
        # The letter of an escape, as in `\nword` or a colour code, does not begin a word.
        return re.sub(rf"(?:(?<![^\W_])|(?<=\\[nrt])|(?<=\dm)){re.escape(secret)}(?![^\W_])", MASK, text)
    text = text.replace(secret, MASK)
    # A failure's evidence is cut short, perhaps in the middle of a secret.
    body = text.removesuffix("…").removesuffix("...")
    start = body.rfind(secret[:_DISTINCTIVE_CHARACTERS], -len(secret))
    if start >= 0 and secret.startswith(body[start:]):
        return body[:start] + MASK + text[len(body) :]
    return text


def _spellings(name: str) -> set[str]:
    """Return the name in snake case, both with and without breaks at its capitals."""
    name = re.sub(r"[.-]", "_", name.lstrip("-"))
    return {name.lower(), re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()}


def is_secret(name: str) -> bool:
    """Return whether an argument or a variable of this name holds a secret. `hubToken` does, and `eos_token` not."""
    spellings = _spellings(name)
    return name.endswith("_KEY") or any(
        _SECRET_NAME.fullmatch(one) and not _VOCABULARY_TOKEN.fullmatch(one) for one in spellings
    )


def holds_secret(name: str, value: Any) -> bool:
    """Return whether this value is a secret. Any other text that is called a key counts too, unless it is a column."""
    text = str(value)
    if is_secret(name):
        return True
    if text.lower() in _SWITCHES or NUMBER.fullmatch(text):
        return False
    return any(_KEY_NAME.fullmatch(one) and not _COLUMN_KEY.fullmatch(one) for one in _spellings(name))


def _is_given(value: str) -> bool:
    return bool(value) and not value.startswith(("{", "--"))


def _named_in_words(words: Sequence[str]) -> list[str]:
    found = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if not equals:
            value = following if name.startswith("-") else ""
        if _is_given(value) and holds_secret(name, value):
            found.append(value)
    return found


def _inner_secrets(text: str) -> list[re.Match[str]]:
    matches = (match for pattern in _INNER_VALUES for match in pattern.finditer(text))
    return [match for match in matches if _is_given(match["value"]) and holds_secret(match["name"], match["value"])]


def secrets_in_words(words: Sequence[str]) -> list[str]:
    return [*_named_in_words(words), *(match["value"] for word in words for match in _inner_secrets(word))]


def _is_secret_setting(name: str, value: Any) -> bool:
    return holds_secret(name, value) and str(value).lower() not in _SWITCHES


def _secrets_in_tree(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in_tree(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in_tree(item, name)
    elif _is_secret_setting(name, value):
        yield str(value)
    elif isinstance(value, str):
        yield from (match["value"] for match in _inner_secrets(value))


def _environment_values(command: CommandConfig) -> Iterator[str]:
    for value in command.env.values():
        parts = PLACEHOLDER.split(value)[::2]
        if len(parts) == 1 and "\n" not in value:
            yield value
        else:  # a log is masked line by line, and has the placeholders filled in
            lines = (line.strip() for part in parts for line in part.splitlines())
            yield from (line for line in lines if len(line) >= _DISTINCTIVE_CHARACTERS)


def secrets_of(config: TrialConfig) -> list[str]:
    """Return the secrets and the values of `command.env` that a command is given, in the forms that it may print."""
    command = config.command
    trees = [config.args, command.env, config_values(command.config), dict(os.environ)]
    found = [*secrets_in_words(words_of(command)), *_secrets_in_tree(trees)]
    found += [value for value in _environment_values(command) if not _COMMON_VALUES.fullmatch(value)]
    return list(dict.fromkeys(form for one in found for form in (one, repr(one)[1:-1], json.dumps(one)[1:-1])))


def as_recorded(config: TrialConfig, swept: Container[str] = ()) -> TrialConfig:
    """Return the settings without a command's secrets, and without the values of `command.env`."""
    return config.with_values(masked_settings(config.flat(), swept))


def as_first_recorded(config: TrialConfig, earlier: TrialConfig, swept: Container[str] = ()) -> TrialConfig:
    """Return a recorded `config`, but with the values that an earlier release left unmasked in `earlier`.

    That trial's digest was made from them, and has to stay the same when it is resumed or replayed.
    """
    now = config.flat()
    before = earlier.flat()
    masked = masked_settings(before, swept)
    return config.with_values({key: before[key] for key in now if before.get(key) != masked.get(key) == now[key]})


def masked_settings(settings: Mapping[str, Any], swept: Container[str] = ()) -> dict[str, Any]:
    """Mask the secrets among these dotted keys. Digests are made from the result, so the environment plays no part."""
    masked = dict(settings)
    secrets = []
    if settings.get("command.run"):
        words = words_of(CommandConfig(run=settings["command.run"]))
        secrets = _named_in_words(words)
        if (run := _masked(words, "", secrets)) != words:
            masked["command.run"] = run
    if "command.env" in settings:
        masked["command.env"] = dict.fromkeys(settings["command.env"], MASK)
    for key, value in settings.items():
        if key.startswith("args."):
            name = key.removeprefix("args.")
            if key in swept and not is_secret(name):  # nobody sweeps an API key, so this key is something else
                name = ""
            masked[key] = _masked(value, name, secrets)
    return masked


def _masked(value: Any, name: str, secrets: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, str(key), secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name, secrets) for item in value]
    if _is_secret_setting(name, value):
        return MASK
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = MASK if value == secret else value.replace(f"={secret}", f"={MASK}")
    if f"{MASK}@" not in value:
        value = _USER.sub(f"{MASK}@", _KNOWN_FORM.sub(MASK, value))
    for match in _inner_secrets(value):
        value = value.replace(match[0] + match["value"], match[0] + MASK)
    return value
