"""`finesweep init`: writes a starter spec."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from engine.errors import InputError


def command(
    out: Annotated[Path, typer.Option(metavar="SPEC", help="The spec to write.")],
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="A data file, folder or glob.")] = None,
    from_llamafactory: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A training YAML, or a script with the command. It is not run.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A Hub id or a folder. The default suits this machine.")] = None,
    prompt: Annotated[str | None, typer.Option(help="The user's turn, with {column} for a column's text.")] = None,
    response: Annotated[str | None, typer.Option(help="The answer to train on, as a template.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The data's encoding, if it is not UTF-8.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace SPEC if it exists.")] = False,
    header: Annotated[str | None, typer.Option(metavar="A,B", help="Column names for a table that has none.")] = None,
) -> None:
    """Write a starter spec, from a data file or a LLaMA-Factory config."""
    from engine.data.readers.containers import CONTAINERS, suffix_of
    from orchestrator.checks.tokens import add_train_tokens
    from orchestrator.spec.llamafactory.convert import import_config
    from orchestrator.spec.loading import read_spec
    from orchestrator.spec.machine import this_machine
    from orchestrator.spec.paths import absolute, relative
    from orchestrator.spec.starter import starter

    out = out.expanduser()
    if (prompt is None) != (response is None):
        raise InputError("give --prompt and --response together")
    if header and (from_llamafactory or not data):
        raise InputError("--header is for --data alone")
    if out.resolve() in [source.resolve() for source in (data, from_llamafactory) if source]:
        raise InputError(f"{out} is the input; give another --out")
    if out.exists() and suffix_of(out) in CONTAINERS:
        raise InputError(f"{out} is named like data or a model's file, so it is not replaced; give another --out")
    if model and Path(folder := absolute("model.name", model, Path.cwd())).is_absolute():
        model = relative(Path(folder), out.parent)
    chosen: dict[str, Any] = {"model.name": model, "data.train": data and relative(data, out.parent)}
    chosen |= {"data.prompt": prompt, "data.response": response, "data.encoding": encoding}
    given = {key: value for key, value in chosen.items() if value is not None}
    if from_llamafactory:
        draft = import_config(from_llamafactory, out.parent, given)
    else:
        draft = starter(data, out.parent, given, this_machine(), header.split(",") if header else None)
    spec = read_spec(draft.text(), out)
    if model and not from_llamafactory:  # the models that we choose need none
        add_train_tokens(draft, spec, has_data=bool(data))
    _write(out, draft.text(), force)
    print(*draft.notes, *draft.shown, f"Wrote {out}. Next: finesweep run {shlex.quote(str(out))}", sep="\n")


def _write(out: Path, text: str, force: bool) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w" if force else "x", encoding="utf-8", newline="\n") as file:
            file.write(text)
    except OSError as error:
        if out.is_file() and not force:
            raise InputError(f"{out} exists; give --force to replace it") from None
        raise InputError(f"cannot write {out}: {error.strerror}") from None
