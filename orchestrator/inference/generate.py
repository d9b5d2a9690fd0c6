"""`generate`: one prompt, put into the sweep's column templates and answered with and without the adapter."""

from collections.abc import Sequence
from typing import Any

from engine import protocol
from engine.config import DataConfig
from engine.data.conversation import Turn
from engine.data.rows import Template
from engine.errors import InputError
from orchestrator.base.reporter import Reporter
from orchestrator.inference.adapter import choose_adapter, open_adapter
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.overrides import Overrides


def _cells(fields: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    names = {column.strip().casefold(): column for column in columns} | {column: column for column in columns}
    cells = {}
    for field in fields:
        name, equals, value = field.partition("=")
        column = names.get(name) or names.get(name.strip().casefold())
        if not equals or not column:
            if columns:
                known = f"the templates use {', '.join(columns)}"
            else:
                known = "this sweep's templates use no column"
            raise InputError(f"--field {field}: write COLUMN=VALUE; {known}")
        cells[column] = value
    return cells


def messages_for(
    data: DataConfig, prompt: str | None, fields: Sequence[str], raw: bool = False, system_prompt: str | None = None
) -> list[Turn]:
    """Return the turns to answer. `system_prompt` is the one that all of training had.

    `prompt` fills the one column that `fields` leave open. Where there is no such column, it is the whole turn.
    """
    if raw:
        if prompt is None or fields:
            raise InputError("--raw uses no template, so it takes a PROMPT and no --field")
        return [{"role": "user", "content": prompt}]
    texts = data.prompt_templates
    given = {"system": (texts.get("system"), "data.system"), "user": (texts.get("prompt"), "data.prompt")}
    templates = {role: Template.parse(text, key) for role, (text, key) in given.items() if text is not None}
    cells = _cells(fields, list(dict.fromkeys(c for template in templates.values() for c in template.columns)))
    turns = {}
    if system_prompt and not ("system" in templates and templates["system"].columns):
        turns["system"] = system_prompt
    if prompt is not None:
        if "user" in templates:
            open_columns = {*templates["user"].columns} - cells.keys()
        else:
            open_columns = set()
        if len(open_columns) == 1:
            cells[open_columns.pop()] = prompt
        elif "user" in templates and cells.keys() & {*templates["user"].columns}:
            raise InputError("PROMPT can stand for only one column; give each of them with --field")
        else:
            turns["user"] = prompt
    elif "user" not in templates:
        raise InputError("give a PROMPT to answer")
    for role, template in templates.items():
        if role not in turns:
            missing = [column for column in template.columns if column not in cells]
            if missing:
                raise InputError(f"{given[role][1]} needs {' '.join(f'--field {column}=TEXT' for column in missing)}")
            turns[role] = template.fill([cells[column] for column in template.columns])
    return [{"role": role, "content": turns[role]} for role in given if turns.get(role) or role == "user"]


def answer_prompt(
    stored: StoredSweep,
    reporter: Reporter,
    *,
    prompt: str | None,
    fields: Sequence[str],
    raw: bool,
    number: int | None,
    overrides: Overrides,
    device: str,
) -> dict[str, Any]:
    """Return the base model's answer and the adapter's, as `generate --json` prints them."""
    choice = choose_adapter(stored, number, overrides, reporter, asks=True)
    messages = messages_for(choice.config.data, prompt, fields, raw, system_prompt=choice.system_prompt.text)
    with open_adapter(choice, device, reporter, near=None) as chosen:
        for notice in chosen.check_prompt_format(reporter):
            reporter.notify(notice)
        reporter.status("Generating")
        job = protocol.Generate(config=choice.config, adapter=str(chosen.adapter), messages=messages)
        answers = chosen.worker.ask(job, protocol.Generated)
    return {"trial": choice.trial.number, "messages": messages, "base": answers.base, "adapter": answers.adapter}
