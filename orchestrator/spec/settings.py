"""The table of dotted keys, derived from the models: each key's JSON Schema, and whether it can be swept."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from engine.config import MixedFile, mixed_name
from orchestrator.spec.problems import nearest
from orchestrator.spec.schema import Spec

Schema = dict[str, Any]


def _fields() -> Iterator[tuple[str, FieldInfo]]:
    yield "name", Spec.model_fields["name"]
    for name, field in Spec.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (
                (f"{name}.{key}", inner)
                for key, inner in field.annotation.model_fields.items()
                if not inner.exclude and key != "config_digest"
            )
        elif name not in ("name", "args", "space", "folder", "notices", "origin"):
            yield name, field


FIELDS = dict(_fields())
SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in FIELDS if "." in key))

# The first prefix that matches gives the reason why a key cannot be swept; None if it can.
_UNSWEEPABLE = (
    (("data.cutoff_len", "data.max_train_examples", "data.mix.", "data.prompt", "data.system"), None),
    (("data.", "generation.", "model.chat_template", "model.template_"), "it changes what the trials are scored on"),
    (("model.revision", "model.trust_remote_code", "limits.", "name", "search.", "tracking."), "it holds for a sweep"),
    (("baseline.", "command.", "execution.devices_per_trial"), "it holds for a sweep"),
    (("judge.",), "it changes how the trials are scored"),
)
_BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most", "exclusiveMaximum": "below"}
_NOUNS = {"boolean": "true or false", "integer": "a whole number", "number": "a number", "string": "text"}
# Names from other tools that no spelling distance would find.
_SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "r": "adapter.rank",
    "target_modules": "adapter.targets",
    "epsilon": "optimizer.eps",
    "max_length": "data.cutoff_len",
    "n_trials": "search.trials",
}


def is_argument(key: str) -> bool:
    """Return whether it is one of a command's `args`, which may have any name."""
    return bool(re.fullmatch(r"args\.\w[\w./-]{0,200}", key, re.ASCII))


def is_setting(key: str) -> bool:
    return key in FIELDS or is_argument(key) or bool(mixed_name(key))


def why_unsweepable(key: str) -> str | None:
    return next((reason for prefixes, reason in _UNSWEEPABLE if key.startswith(prefixes)), None)


SWEEPABLE = tuple(key for key in FIELDS if why_unsweepable(key) is None)


@cache
def validator(key: str) -> TypeAdapter[Any]:
    field = MixedFile.model_fields["share"] if mixed_name(key) else FIELDS[key]
    return TypeAdapter(field.rebuild_annotation())


@cache
def schema_of(key: str) -> Schema:
    schema = validator(key).json_schema()
    return _inlined(schema, schema.pop("$defs", {}))


def _inlined(part: Any, definitions: Schema) -> Any:
    if isinstance(part, list):
        return [_inlined(item, definitions) for item in part]
    if not isinstance(part, dict):
        return part
    if "$ref" in part:
        return _inlined(definitions[part["$ref"].rpartition("/")[2]], definitions)
    return {name: _inlined(item, definitions) for name, item in part.items() if name != "title"}


def alternatives(schema: Schema) -> list[Schema]:
    if "anyOf" in schema:
        return [form for option in schema["anyOf"] for form in alternatives(option)]
    return [schema]


def words_of(schema: Schema) -> list[str]:
    """Return the fixed words that a setting takes."""
    return [word for form in alternatives(schema) for word in form.get("enum", [form.get("const")]) if word]


def described(schema: Schema) -> str:
    """Return what a setting takes, in plain words."""
    forms = words_of(schema)
    for form in alternatives(schema):
        if form["type"] in _NOUNS and not words_of(form):
            bounds = " and ".join(f"{phrase} {form[name]}" for name, phrase in _BOUNDS.items() if name in form)
            forms.append(f"{_NOUNS[form['type']]} {f'({bounds})' if bounds else ''}".strip())
        elif form["type"] == "array":
            forms.append("a list of names such as [a, b]" if form["items"].get("type") == "string" else "a list")
        elif form["type"] == "object":
            forms.append(f"{{{form['required'][0]}: ...}}" if "required" in form else "a mapping")
    return " or ".join(filter(None, [", ".join(forms[:-1]), forms[-1]]))


def unknown_key(key: str, valid: Iterable[str] = FIELDS) -> str:
    """Return the message for an unknown key. It suggests the nearest in the same section, else in any section."""
    if key.startswith("args."):
        return "an argument's name has letters, digits, _ and -, and no dashes in front"
    if key.startswith("data.mix."):
        return (
            "not a setting; only data.mix.NAME.share has a key of its own, so give the rest as data.mix={NAME: {...}}"
        )
    valid = list(valid)
    section, _, name = key.rpartition(".")
    siblings = {other.rpartition(".")[2]: other for other in valid if other.rpartition(".")[0] == section}
    if not section:
        siblings |= {other: other for other in (*SECTIONS, "args", "space")}
    anywhere = {other.rpartition(".")[2]: other for other in reversed(valid)} | _SYNONYMS
    attempts = ((name, siblings, 0.8), (name, anywhere, 0.9), (name, siblings, 0.6), (name, anywhere, 0.7))
    if section and section not in SECTIONS:
        attempts = ((key, {other: other for other in valid}, 0.7), *attempts[1:])
    for text, names, cutoff in attempts:
        match = nearest(text, names, cutoff)
        if match:
            return f"not a setting; did you mean {names[match]}?"
    return f"not a setting; the choices here are {', '.join(siblings or SECTIONS)}"
