"""Reads written text as the type that its setting takes, so that `1e-8` is a number and `007` can stay text."""

import math
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.command.rendering import PLACEHOLDER
from orchestrator.spec.document import Node
from orchestrator.spec.paths import absolute
from orchestrator.spec.problems import COMMAND_LINE, Problems, nearest, suggestion
from orchestrator.spec.settings import Schema, alternatives, described, is_argument, schema_of, validator, words_of

INVALID: Any = object()
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_setting(key: str, node: Node, problems: Problems, label: str | None = None) -> Any:
    """Return a valid JSON value for this key; or INVALID, with the problem recorded under `label`."""
    label = label or key
    if is_argument(key):
        return read_argument(node, problems, label)
    value = read_value(schema_of(key), node, problems, label)
    if value is INVALID:
        return INVALID
    try:
        validator(key).validate_python(value)
    except ValidationError as error:
        for reason in own_reasons(error) or [f"must be {described(schema_of(key))}, not {node}"]:
            problems.add(node.place, label, reason)
        return INVALID
    if node.place == COMMAND_LINE:
        return absolute(key, value, Path.cwd())
    return value


def read_argument(node: Node, problems: Problems, label: str) -> Any:
    """Return a value for the user's own program, whose type only its spelling shows. `no` and `007` stay text."""
    if isinstance(node.value, list):
        return [read_argument(item, problems, label) for item in node.value]
    if isinstance(node.value, dict):
        braced = f"{{{', '.join(node.value)}}}"
        if PLACEHOLDER.fullmatch(braced) and all(item.is_null for item in node.value.values()):
            return braced  # YAML reads an unquoted {output} as a mapping
        return {name: read_argument(item, problems, label) for name, item in node.value.items()}
    if re.search(r"[\0\ud800-\udfff]", node.value):
        problems.add(node.place, label, "holds a character that no program can be given")
    if node.quoted or re.match(r"[-+]?0\d|.*_", node.value):
        return node.value
    if node.is_null:
        return None
    number = number_of(node.value)
    return {"true": True, "false": False}.get(node.value.lower(), node.value if number is None else number)


def own_reasons(error: ValidationError) -> list[str]:
    """Return the messages of the models' own validators, without pydantic's account of each branch of a union."""
    return [str(detail["ctx"]["error"]) for detail in error.errors() if detail["type"] == "value_error"]


def read_value(schema: Schema, node: Node, problems: Problems, label: str) -> Any:
    forms = alternatives(schema)
    before = len(problems)
    value = INVALID
    if isinstance(node.value, str):
        value = _scalar(schema, node, node.value)
    elif isinstance(node.value, list):
        form = next((form for form in forms if form["type"] == "array"), None)
        if form and len(node.value) >= form.get("minItems", 0):
            value = [read_value(form["items"], item, problems, label) for item in node.value]
    elif mappings := [form for form in forms if form["type"] == "object"]:
        value = _mapping(mappings, node, node.value, problems, label)
    if value is INVALID:
        problems.add(node.place, label, _mismatch(schema, node))
    return value if len(problems) == before else INVALID


def number_of(text: str) -> int | float | None:
    if len(text) > 60 or not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        return None
    return float(text) if re.search("[.eE]", text) else int(text)


def _scalar(schema: Schema, node: Node, text: str) -> Any:
    forms = {form["type"]: form for form in alternatives(schema) if not words_of(form)}
    if node.is_null:
        return None if "null" in forms else INVALID
    word = text.strip().lower()
    if word in words_of(schema):
        return word
    if "boolean" in forms:
        return _BOOLEANS.get(word, INVALID)
    number = number_of(word)
    if number is not None and "number" in forms:
        return number if _within(number, forms["number"]) else INVALID
    if number is not None and "integer" in forms:
        if number == int(number) and _within(number, forms["integer"]):
            return int(number)
        return INVALID
    if "string" not in forms or re.search(r"[\0\ud800-\udfff]", text):
        return INVALID
    # Only an optional text, such as a system prompt, can be meant to be empty.
    return text if word or "null" in forms else INVALID


def _within(number: float, form: Schema) -> bool:
    inside_open = form.get("exclusiveMinimum", -math.inf) < number < form.get("exclusiveMaximum", math.inf)
    return inside_open and form.get("minimum", -math.inf) <= number <= form.get("maximum", math.inf)


def _mapping(forms: list[Schema], node: Node, items: dict[str, Node], problems: Problems, label: str) -> Any:
    each = forms[0].get("additionalProperties") or {}
    if each and alternatives(each)[0]["type"] == "object":
        return {name: read_value(each, item, problems, f"{label}.{name}") for name, item in items.items()}
    if "anyOf" in each:
        return {name: _option(item, problems, f"{label}.{name}") for name, item in items.items()}
    if "properties" not in forms[0]:
        # Column and role names, where an empty value has a meaning.
        return {
            name: "" if item.is_null or item.value == "" else read_value({"type": "string"}, item, problems, label)
            for name, item in items.items()
        }
    form = max(forms, key=lambda form: (form["required"][0] in items, len(form["properties"].keys() & items.keys())))
    known = form["properties"]
    for name in items.keys() - known.keys():
        problems.add(items[name].place, f"{label}.{name}", f"not a key here; {suggestion(name, known)}")
    if items.keys() <= known.keys() and form["required"][0] not in items:
        problems.add(node.place, label, f"needs {' or '.join(form['required'][0] for form in forms)}")
    return {
        name: read_value(known[name], item, problems, f"{label}.{name}")
        for name, item in items.items()
        if name in known
    }


def _option(node: Node, problems: Problems, label: str) -> Any:
    """Return a value whose type only its spelling shows. To a chat template, the text "false" would be true."""
    if node.is_null or not isinstance(node.value, str):
        problems.add(node.place, label, f"must be true, false, a number or text, not {node}")
        return INVALID
    number = number_of(node.value)
    if node.quoted:
        return node.value
    return _BOOLEANS.get(node.value.lower(), node.value if number is None else number)


def _mismatch(schema: Schema, node: Node) -> str:
    takes_text = any(form["type"] == "string" and not words_of(form) for form in alternatives(schema))
    if takes_text and isinstance(node.value, dict) and all(item.is_null for item in node.value.values()):
        return f'YAML reads braces as a mapping; put the text in quotes: "{{{", ".join(node.value)}}}"'
    match = nearest(node.value, words_of(schema)) if isinstance(node.value, str) else None
    return f"must be {described(schema)}, not {node}" + (f"; did you mean {match}?" if match else "")
