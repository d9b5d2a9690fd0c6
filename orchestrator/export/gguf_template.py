"""The chat template inside a GGUF file, in which the trained options and system prompt are fixed.

From 0.30 on, Ollama uses that template in the place of the Modelfile's. It turns thinking on, as `llama-server` does.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.config import ModelConfig

# Where training left one of these undefined it has to stay so, since a template has its own default for that.
_SET_BY_SERVERS = ("enable_thinking", "date_string", "datetime")
# llama.cpp's Jinja knows no other escapes, and takes every other character as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})


def _literal(value: bool | float | str) -> str:
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    return json.dumps(value)


def as_trained(template: str, model: ModelConfig, system_prompt: str | None, takes_system: bool) -> str:
    """Return the template with lines before it that print nothing, and that no caller's options can change."""
    values = dict.fromkeys(_SET_BY_SERVERS, "left_undefined")
    values |= {name: _literal(value) for name, value in (model.template_options or {}).items()}
    lines = [f"set {name} = {value}" for name, value in values.items() if re.search(rf"\b{name}\b", template)]
    if system_prompt:
        if takes_system:
            opened = f'[{{"role": "system", "content": {_literal(system_prompt)}}}] + messages'
        else:  # training put it before the user's first words
            text = _literal(f"{system_prompt}\n\n") + ' + messages[0]["content"]'
            opened = f'[{{"role": "user", "content": {text}}}] + messages[1:]'
        lines += ['if messages and messages[0]["role"] != "system"', f"set messages = {opened}", "endif"]
    # Jinja drops the line break after a tag.
    return "".join(f"{{% {line} %}}\n" for line in lines) + template


@contextmanager
def templates_as_trained(
    folder: Path, model: ModelConfig, system_prompt: str | None, takes_system: bool
) -> Iterator[None]:
    """Change a saved model's templates while it is converted. Its own stay as they are, for `transformers`."""
    files = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    originals = {file: file.read_bytes() for file in files}
    for file, original in originals.items():
        file.write_bytes(as_trained(original.decode(), model, system_prompt, takes_system).encode())
    try:
        yield
    finally:
        for file, original in originals.items():
            file.write_bytes(original)
