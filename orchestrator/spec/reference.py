"""Generate the JSON Schema and the reference page. `python -m orchestrator.spec.reference` rewrites them."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from orchestrator.metrics.table import METRICS, OBJECTIVES
from orchestrator.spec import conditions, dimensions, document
from orchestrator.spec.schema import Spec
from orchestrator.spec.settings import FIELDS, SWEEPABLE, Schema, alternatives, described, schema_of

# Editors that follow YAML 1.1 read `1e-8` as text.
_EXPONENT = {"type": "string", "pattern": r"^[0-9.]+[eE][-+]?[0-9]+$"}
_OWN_NAMES = r"^args\.|^data\.mix\.[^.]+\.share$"


def json_schema() -> Schema:
    """Describe the sectioned form, which is the one that the docs use."""
    root: Schema = _closed({}) | {"anyOf": [{"required": ["data"]}, {"required": ["command"]}]}
    for key, field in FIELDS.items():
        section, _, name = key.rpartition(".")
        parent = root["properties"].setdefault(section, _closed({})) if section else root
        about = {"description": field.description}
        default = {} if field.is_required() or key == "name" else {"default": field.default}
        parent["properties"][name] = about | default | _value(key)
    root["properties"]["data"]["required"] = ["train"]
    values = {key: _value(key) for key in SWEEPABLE}
    root["properties"]["search"]["properties"]["start_with"]["items"] = _closed(values)
    root["properties"]["space"] = {"description": Spec.model_fields["space"].description} | _closed(
        {key: {"description": FIELDS[key].description} | _dimension(key) for key in SWEEPABLE}
    )
    root["properties"]["args"] = {"type": "object", "description": Spec.model_fields["args"].description}
    for entries in (root["properties"]["space"], root["properties"]["search"]["properties"]["start_with"]["items"]):
        entries["patternProperties"] = {_OWN_NAMES: {}}
    when = {"type": "object", "propertyNames": {"anyOf": [{"enum": list(FIELDS)}, {"pattern": _OWN_NAMES}]}}
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "finesweep spec"}
    return header | root | {"definitions": {"when": when, "exponent": _EXPONENT} | _definitions()}


def _closed(properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _pointer(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _value(key: str) -> Schema:
    if key in SWEEPABLE:
        return {"allOf": [_pointer(key)]}
    return _written(schema_of(key))


def _written(schema: Schema) -> Schema:
    forms = alternatives(schema)
    if any(form["type"] == "number" for form in forms):
        forms = [*forms, _pointer("exponent")]
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _definitions() -> Schema:
    definitions = {key: _written(schema_of(key)) for key in SWEEPABLE}
    for key in SWEEPABLE:
        case = {"choices": _choices(key), "when": _pointer("when")}
        needs = [{"required": ["choices"]}]
        if any(form["type"] in ("integer", "number") for form in alternatives(schema_of(key))):
            case |= dict.fromkeys(("low", "high"), _pointer(key))
            case |= {"log": {"type": "boolean"}, "step": _written({"type": "number", "exclusiveMinimum": 0})}
            needs.append({"required": ["low", "high"]})
        definitions[f"space.{key}"] = _closed(case) | {"oneOf": needs}
    return definitions


def _choices(key: str) -> Schema:
    return {"type": "array", "minItems": 1, "items": _pointer(key)}


def _dimension(key: str) -> Schema:
    case = _pointer(f"space.{key}")
    return {"anyOf": [_choices(key), case, {"type": "array", "minItems": 1, "items": case}]}


def _row(key: str) -> dict[str, Any]:
    field = FIELDS[key]
    default = None if field.is_required() or key == "name" else field.default
    if default is None:
        shown = ""
    else:
        shown = f"`{default if isinstance(default, str) else json.dumps(default)}`"
    return {
        "key": key,
        "takes": described(schema_of(key)),
        "default": "required" if field.is_required() else shown,
        "sweepable": key in SWEEPABLE,
        "meaning": field.description,
    }


def _objectives() -> dict[str, list[str]]:
    """Return the built-in objectives' names, grouped under the titles that the page lists."""
    groups: dict[str, list[str]] = {}
    for name in OBJECTIVES:
        title = f"{METRICS[name].direction.capitalize()}d"
        if METRICS[name].is_generated:
            title += ", on generated answers"
        groups.setdefault(title, []).append(name)
    return groups


def reference_page() -> str:
    pages = Environment(
        loader=PackageLoader("orchestrator.spec", ""),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    sections: dict[str, list[dict[str, Any]]] = {}
    for key in FIELDS:
        sections.setdefault(key.rpartition(".")[0], []).append(_row(key))
    return pages.get_template("reference.md.jinja").render(
        sections=sections,
        objectives=_objectives(),
        document=document,
        dimensions=dimensions,
        conditions=conditions,
    )


def generated() -> dict[str, str]:
    """Return the text of each file, by its name in docs/."""
    return {"spec.schema.json": _compact(json_schema()) + "\n", "spec.md": reference_page()}


def _compact(value: Any, depth: int = 0) -> str:
    """Return JSON with each short part on one line, which keeps the file small enough to review."""
    line = json.dumps(value)
    if len(line) <= 160 or not isinstance(value, dict):
        return line
    entries = (f"{'  ' * (depth + 1)}{json.dumps(key)}: {_compact(item, depth + 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{'  ' * depth}}}"


if __name__ == "__main__":
    docs = Path(__file__).parents[2] / "docs"
    docs.mkdir(exist_ok=True)
    for name, text in generated().items():
        (docs / name).write_text(text, encoding="utf-8", newline="\n")
