"""Reading a file that is scored or answered as the training data was read, so that all get the same prompts."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from engine.config import DataConfig, FileSource, HubSource, Sources, each_source
from engine.data.readers.containers import container_of, read_records
from engine.data.readers.records import Tally, fold, listed
from engine.data.rows import Template
from engine.data.shapes import recognise
from engine.data.sources import locate

_RECORDS_FOR_COLUMNS = 100


def read_alone(config: DataConfig, sources: Sources, **settings: object) -> DataConfig:
    """Return the settings that read all of `sources`, without the templates of `config`."""
    return DataConfig.model_validate({"train": sources, "eval": "none", "encoding": config.encoding} | settings)


def with_system_prompt(data: DataConfig, system_prompt: str | None) -> DataConfig:
    """Return the settings that give rows with no system prompt this one, unless `data.system` reads their own."""
    if not system_prompt or Template.parse(data.system or "", "data.system").columns:
        return data
    return data.model_copy(update={"system": Template.escape(system_prompt)})


def held_out_sources(data: DataConfig) -> Sources:
    """Return the sources in `data.eval`. A bare path is read as the training source that it resembles."""
    assert not isinstance(data.eval, float)
    trained = each_source(data.train)
    if not any(source.templates or source.columns or source.roles for source in trained):
        return data.eval
    sources = []
    for source in each_source(data.eval):
        if isinstance(source, FileSource) and _is_bare(source):
            source = source.model_copy(update=_fitting_templates(source, data, answered=True))
            needed = _needed_columns(data.templates_of(source), answered=True)
            columns = source.header or _columns(source, needed, data.encoding, answered=True)
            source = _like_training_file(source, set(map(fold, columns)), data)
        sources.append(source)
    return tuple(sources)


def _is_bare(source: FileSource) -> bool:
    return not (source.templates or source.columns or source.roles)


def reading(
    data: DataConfig, sources: Sources, system_prompt: str | None, answered: bool = True
) -> tuple[DataConfig, list[str]]:
    """Return the settings that read all of `sources`, and any notices.

    The sweep's column templates are used if the file has their columns. Otherwise a notice says that they are not. Rows
    with no system prompt get `system_prompt`, the one that all of training had. A file that is not `answered` needs no
    columns for `data.response`.
    """
    first = each_source(sources)[0]
    is_bare = isinstance(first, FileSource) and _is_bare(first) and not isinstance(sources, tuple)
    if is_bare and isinstance(first, FileSource):
        data = data.model_copy(update=_fitting_templates(first, data, answered))
    texts = data.templates_of(first)
    data = data.model_copy(update=texts)
    fixed = {"system": Template.escape(system_prompt)} if system_prompt else {}
    if not Template.parse(data.system or "", "data.system").columns:
        texts |= fixed
    if isinstance(first, HubSource):
        return read_alone(data, sources, **texts), []
    source = first
    needed = _needed_columns(texts, answered)
    columns = set(map(fold, source.header or _columns(source, needed, data.encoding, answered)))
    if is_bare:
        sources = source = _like_training_file(source, columns, data)
    columns |= {fold(name) for name, theirs in source.columns.items() if fold(theirs) in columns}
    missing = [name for name in needed if fold(name) not in columns]
    of_system = Template.parse(data.system or "", "data.system").columns
    of_prompt = Template.parse(data.prompt or "", "data.prompt").columns
    if fixed and missing and set(missing) <= set(of_system) - set(of_prompt):
        return read_alone(data, sources, **texts | fixed), []  # only the columns of `data.system` are missing
    if missing:
        lacks = f"{Path(source.path).name} lacks the templates' {listed(missing)}"
        if fixed and not answered:
            return read_alone(data, sources, **fixed), [f"{lacks}, so it is read by its own shape"]
        return read_alone(data, sources), [
            f"{lacks}, so it is read by its own shape, without any of the sweep's templates"
        ]
    return read_alone(data, sources, **texts), []


def _needed_columns(texts: Mapping[str, str], answered: bool) -> list[str]:
    templates = (Template.parse(text, f"data.{key}") for key, text in texts.items() if answered or key != "response")
    return list(dict.fromkeys(name for template in templates for name in template.columns))


def _fitting_templates(source: FileSource, data: DataConfig, answered: bool) -> dict[str, str]:
    """Return the own templates of the first training source whose columns this file has."""
    for trained in each_source(data.train):
        if trained.templates:
            needed = _needed_columns(data.templates_of(trained), answered)
            columns = source.header or _columns(source, needed, data.encoding, answered)
            if {*map(fold, needed)} <= {*map(fold, columns)}:
                return trained.templates
    return {}


def _columns(source: FileSource, needed: Sequence[str], encoding: str, answered: bool) -> list[str]:
    """Return the columns of the first rows, bad ones or not. A line of text can fill a prompt that has one column."""
    tally = Tally()
    path = locate(source, tally)[0].files[0]
    if container_of(path) == "text":
        return list(needed) if len(needed) == 1 and not answered else []

    def is_header(cells: Sequence[str]) -> bool:
        return bool(recognise(cells) or (needed and {*map(fold, cells)} >= {*map(fold, needed)}))

    records = islice(read_records(path, source, encoding, is_header, tally), _RECORDS_FOR_COLUMNS)
    return [key for record in records for key in record.values]


def _like_training_file(source: FileSource, columns: set[str], data: DataConfig) -> FileSource:
    """Give a bare path the column names and roles of the training source that it resembles most."""
    given = [s for s in (data.train if isinstance(data.train, tuple) else (data.train,)) if not isinstance(s, str)]

    def fitting(names: dict[str, str]) -> dict[str, str]:
        # `from` and `value` name the keys of a turn, which are no columns.
        return {n: theirs for n, theirs in names.items() if fold(theirs or n) in columns or n in ("from", "value")}

    like = max(given, key=lambda other: len(fitting(other.columns)), default=None)
    if like is None:
        return source
    return source.model_copy(update={"columns": fitting(like.columns), "roles": like.roles})
