"""`init`: choosing where a starter spec comes from, and writing it."""

from collections.abc import Sequence
from pathlib import Path

from engine.config import FileSource
from engine.data.readers.containers import CONTAINERS, suffix_of
from engine.errors import InputError
from orchestrator.base.reporter import Reporter
from orchestrator.init.columns import read_by_columns
from orchestrator.init.draft import Draft
from orchestrator.init.launch.starter import command_starter
from orchestrator.init.llamafactory.convert import import_config
from orchestrator.init.machine import this_machine
from orchestrator.init.measuring import fit_to_model
from orchestrator.init.starter import Starter, starter
from orchestrator.spec.loading import read_spec
from orchestrator.spec.paths import absolute, relative


def _refuse_to_replace(out: Path, force: bool) -> None:
    if out.is_file() and not force:
        raise InputError(f"{out} exists; give --force to replace it") from None


def _write(out: Path, text: str, force: bool) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w" if force else "x", encoding="utf-8", newline="\n") as file:
            file.write(text)
    except OSError as error:
        _refuse_to_replace(out, force)
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def write_starter(
    out: Path,
    *,
    data: Path | None,
    command: str | None,
    from_llamafactory: Path | None,
    model: str | None,
    prompt: str | None,
    response: str | None,
    encoding: str | None,
    header: Sequence[str] | None,
    sheet: str | None,
    force: bool,
    reporter: Reporter,
) -> Draft:
    if prompt is not None and response is None:
        raise InputError("give --prompt and --response together")
    is_from_data = data is not None and command is None and not from_llamafactory
    if (header or sheet or (response is not None and prompt is None)) and not is_from_data:
        raise InputError("--header, --sheet, and --response without --prompt are for --data alone")
    if out.resolve() in [source.resolve() for source in (data, from_llamafactory) if source]:
        raise InputError(f"{out} is the input; give another --out")
    if out.exists() and suffix_of(out) in CONTAINERS:
        raise InputError(f"{out} is named like data or a model's file, so it is not replaced; give another --out")

    options = {"data": data, "out": out, "model": model, "encoding": encoding, "sheet": sheet}
    options["header"] = ",".join(header or ())
    typed = [
        "finesweep",
        "init",
        *(word for name, value in options.items() if value for word in (f"--{name}", str(value))),
    ]
    typed += ["--force"] if force else []
    if model:
        folder = Path(absolute("model.name", model, Path.cwd()))
        if folder.is_absolute():
            model = relative(folder, out.parent)
    chosen = {
        "model.name": model,
        "data.train": relative(data, out.parent) if data else None,
        "data.prompt": prompt,
        "data.response": None if prompt is None else response,
        "data.encoding": encoding,
    }
    given = {key: value for key, value in chosen.items() if value is not None}
    if command is not None:
        if from_llamafactory or (data is None) != (model is None):
            raise InputError("--command goes alone, or with both --model and --data, which `evaluate` then uses")
        draft = command_starter(command, out, given)
    elif from_llamafactory:
        draft = import_config(from_llamafactory, out.parent, given)
    elif data:
        source = FileSource(path=str(data.expanduser()), header=tuple(header) if header else None, sheet=sheet)
        if response is None:
            reading = read_by_columns(source, encoding or "utf-8", typed)
            source = source.model_copy(update={"columns": reading.columns})
            given |= reading.templates
        elif prompt is None:
            source = source.model_copy(update={"response": response})
        draft = starter(source, out.parent, given, this_machine())
    else:
        draft = starter(None, out.parent, given, this_machine())
    read_spec(draft.text(), out)  # refuses a spec that would not run
    if isinstance(draft, Starter) and (data or model):
        _refuse_to_replace(out, force)  # before the seconds that timing takes
        fit_to_model(draft, out, reporter)
    _write(out, draft.text(), force)
    return draft
