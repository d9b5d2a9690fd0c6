"""Before a sweep: writing a spec, and checking it, its data and the machine."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import FinesweepError, InputError
from finesweep.api import FileOrTable, Settings, SpecLike
from finesweep.api.objects import takes_objects
from orchestrator.base.hosting import hosted

if TYPE_CHECKING:
    from orchestrator.spec.schema import Spec


@takes_objects
def load_spec(path: str | Path | Mapping[str, Any], overrides: Settings = ()) -> "Spec":
    """Read and check a spec file, or the same as a dict."""
    from orchestrator.spec import loading

    return loading.load_spec(path, overrides)


def as_spec(spec: SpecLike, overrides: Settings) -> "Spec":
    if isinstance(spec, str | Path | Mapping):
        return load_spec(spec, overrides)
    if overrides:
        raise InputError("a loaded spec takes no overrides; give them to load_spec")
    return spec


@takes_objects
@hosted
def init(
    out: str | Path,
    *,
    data: FileOrTable | None = None,
    command: str | None = None,
    from_llamafactory: str | Path | None = None,
    model: str | None = None,
    prompt: str | None = None,
    response: str | None = None,
    encoding: str | None = None,
    header: Sequence[str] | None = None,
    sheet: str | None = None,
    force: bool = False,
    show: bool = False,
) -> dict[str, Any]:
    """Write a starter spec to `out`, and return its path and the notices about it, which say how long it will take."""
    from orchestrator.base.reporter import Reporter
    from orchestrator.init.writing import write_starter
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console

    path = Path(out).expanduser()
    with TerminalReporter(make_console(stderr=True)) if show else nullcontext(Reporter()) as reporter:
        draft = write_starter(
            path,
            data=Path(data) if data else None,
            command=command,
            from_llamafactory=Path(from_llamafactory) if from_llamafactory else None,
            model=model,
            prompt=prompt,
            response=response,
            encoding=encoding,
            header=header,
            sheet=sheet,
            force=force,
            reporter=reporter,
        )
    if show:
        print(*draft.notes, *draft.shown, f"Wrote {path}. Next: finesweep run {shlex.quote(str(path))}", sep="\n")
    return {"spec": str(path), "notices": list(draft.notes)}


@takes_objects
@hosted
def data(
    file: FileOrTable,
    *,
    prompt: str | None = None,
    response: str | None = None,
    system: str | None = None,
    encoding: str = "utf-8",
    header: Sequence[str] | None = None,
    sheet: str | None = None,
    keep_bad: bool = False,
    model: str | None = None,
    overrides: Settings = (),
    show: bool = False,
) -> list[dict[str, Any]]:
    """Return a file's records as they are read, or with a `model` its examples in that model's chat template.

    With `show`, each is printed as it is read and none is kept, so the file may be of any size.
    """
    from engine.config import DataConfig, FileSource
    from engine.data.readers.records import Tally
    from engine.data.sources import read_sources
    from orchestrator.runners.engine.rendered_data import model_named, rendered_lines

    source = FileSource(path=str(file), header=tuple(header) if header else None, sheet=sheet)
    config = DataConfig(train=source, prompt=prompt, response=response, system=system, encoding=encoding)
    tally = Tally()
    conversations = read_sources(config, tally=tally, keep_bad=keep_bad)
    notices: list[str] = []
    if model is not None:
        lines = rendered_lines(conversations, model_named(model, overrides), notices)
    elif overrides:
        raise InputError("--set changes a model's chat template, so it needs --model")
    else:
        lines = (f"{conversation.to_json()}\n" for conversation in conversations)
    records = []
    if show:
        sys.stdout.writelines(lines)
        sys.stdout.flush()
    else:
        records = [json.loads(line) for line in lines]
    for notice in [*tally.notices(), *notices]:
        print(notice, file=sys.stderr)
    return records


@takes_objects
@hosted
def plan(
    spec: SpecLike,
    store: str | Path = "mlruns",
    *,
    memory: str | None = None,
    overrides: Settings = (),
    device: str = "auto",
    show: bool = False,
) -> dict[str, Any]:
    """Check a spec and its data, and predict memory and time. This trains nothing, and needs no weights."""
    from orchestrator.runners.kinds import kind_of
    from orchestrator.store.store import Store
    from orchestrator.tracking.connection import Tracking, default_uri

    loaded = as_spec(spec, overrides)
    Tracking(Store(store), default_uri(loaded.tracking.uri)).refuse_unusable()
    return kind_of(loaded).plan(loaded, Store(store), memory=memory, device=device, show=show)


@takes_objects
@hosted
def doctor(
    spec: "SpecLike | None" = None, *, overrides: Settings = (), devices: Sequence[str] = (), show: bool = False
) -> dict[str, Any]:
    """Find out what this machine can train, by training a few steps. Raise if nothing works."""
    from orchestrator.report.reporter import TerminalReporter
    from orchestrator.report.terminal import make_console
    from orchestrator.runners.engine.doctor import examine
    from orchestrator.runners.kinds import kind_of

    loaded = None if spec is None else as_spec(spec, overrides)
    if loaded:
        kind_of(loaded).refuse_doctor()
    found = examine(loaded, devices, TerminalReporter(make_console(stderr=not show)))
    if not any(check["ok"] for check in found["checks"]):
        raise FinesweepError("nothing that was tried works here").with_result(found)
    return found
