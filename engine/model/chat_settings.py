"""Giving a tokenizer the chat template that the settings ask for.

Options and the date are written into the template's own text. So whatever has that text has them too: the key of the
token cache, an export, and any program that serves it.
"""

import json
import os
import re
from datetime import date
from pathlib import Path
from typing import Any

from engine.config import ModelConfig, is_template_text
from engine.data.templates.template import source_of
from engine.errors import InputError
from engine.model.libraries import transformers

_MOST_BYTES = 200 * 1024  # with the other settings, it has to fit a spec file
_DIRECTIVE = re.compile("%-?[aAbBcdDeFGHIjmMpSTuUVwWxXyY]")
_EARLIER_CLOCK = re.compile(r"^\{% macro strftime_now\(format\) %\}.*\n", re.MULTILINE)


def chosen_template(model: ModelConfig) -> str | None:
    """Return the text that `model.chat_template` stands for."""
    name = model.chat_template
    if not name or is_template_text(name):
        return name
    if os.path.isfile(name):
        return _read(Path(name))
    if os.path.isabs(name) and not os.path.isdir(name):
        raise InputError(f"model.chat_template: there is no file or folder {name}")
    try:
        found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).chat_template
        found = found or processor_template(name)
    except Exception as error:  # the Hub and odd tokenizers can raise anything
        reason = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"model.chat_template: {name} is neither a file nor a model that loads ({reason})") from error
    if isinstance(found, dict):
        default = found.get("default")
        for_tools = found.get("tool_use")
        both = f"{{% if tools %}}\n{for_tools}{{% else %}}\n{default}{{% endif %}}"
        found = both if default and for_tools else default
    if not found:
        raise InputError(f"model.chat_template: {name} has no chat template to borrow")
    return found


def processor_template(name: str, revision: str | None = None) -> str | None:
    """Return the chat template in `chat_template.json`, where some multimodal checkpoints keep it."""
    options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
    file = transformers.utils.cached_file(name, "chat_template.json", **options)
    if file:
        return json.loads(Path(file).read_bytes())["chat_template"]
    return None


def _read(path: Path) -> str:
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"model.chat_template: {path.name} is over the limit of {_MOST_BYTES // 1024} KiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"model.chat_template: cannot read {path.name} as UTF-8 text: {error}") from error
    if not is_template_text(text) or path.suffix == ".json":
        raise InputError(f"model.chat_template: {path.name} is not a Jinja template. To borrow one, name a model")
    return text


def prints_date(tokenizer: Any) -> bool:
    return "strftime_now" in source_of(tokenizer)


def set_template(tokenizer: Any, model: ModelConfig) -> None:
    found = chosen_template(model) or tokenizer.chat_template or processor_template(model.name, model.revision)
    if isinstance(found, dict):
        tokenizer.chat_template = {name: _with_settings(text, model) for name, text in found.items()}
    elif found:
        tokenizer.chat_template = _with_settings(found, model)


def _reads(template: str, name: str) -> bool:
    return bool(re.search(rf"\b{name}\b", template))


def unread_options(tokenizer: Any, model: ModelConfig) -> list[str]:
    return [name for name in model.template_options or () if not _reads(source_of(tokenizer), name)]


def _with_settings(template: str, model: ModelConfig) -> str:
    """Return the template after lines that set its options and its date. A caller may still give other options.

    Jinja drops the line break after a tag, so these lines print nothing.
    """
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}{{% endif %}}\n"
        for name, value in (model.template_options or {}).items()
        if _reads(template, name)
    ]
    if model.template_date and "strftime_now" in template:
        template = _EARLIER_CLOCK.sub("", template)  # an export has one, which would win
        lines.append(_frozen_clock(template, model.template_date))
    return "".join(lines) + template


def _frozen_clock(template: str, day: date) -> str:
    """Return a `strftime_now` for the directives that the template has, in filters that every server's Jinja knows."""
    filters = ""
    for directive in sorted(set(_DIRECTIVE.findall(template))):
        text = day.strftime(directive.replace("-", ""))  # Windows does not take the dash
        filters += f" | replace('{directive}', '{(text.lstrip('0 ') or '0') if '-' in directive else text}')"
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"
