"""Reads a spec file and `--set` into a Spec, or says everything that is wrong with them."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.config import EXCLUSIVE, UNNAMED, TrialConfig, mixed_name, nest, share_key
from engine.errors import InputError
from orchestrator.spec.command import command_conflicts, reported_objectives, takes_seed
from orchestrator.spec.conditions import build_space
from orchestrator.spec.dimensions import Case, dotted, read_cases, read_start_with, refuse_both, sweepable, written
from orchestrator.spec.document import Node, node_of, parse, read_text
from orchestrator.spec.overrides import Overrides, override_nodes
from orchestrator.spec.paths import absolute
from orchestrator.spec.problems import Place, Problems
from orchestrator.spec.schema import Origin, SearchConfig, Spec
from orchestrator.spec.secrets import is_secret, secrets_in_words
from orchestrator.spec.settings import FIELDS, is_argument, is_setting, unknown_key
from orchestrator.spec.space import Space, distinct
from orchestrator.spec.values import INVALID, own_reasons, read_setting

_REQUIRED = {"model.name": "a Hub id or a folder", "data.train": "the file to train on"}


@dataclass
class _Read:
    """What was read without fault. `places` also has the keys that were not."""

    values: dict[str, Any] = field(default_factory=dict)
    cases: dict[str, list[Case]] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    def is_wrong(self, key: str) -> bool:
        wrong_range = f"space.{key}" in self.places and key not in self.cases
        return wrong_range or (key in self.places and key not in self.values)


def load_spec(path: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Spec:
    """Read and check a spec file, or the same as a dict, whose paths are relative to the working folder."""
    if isinstance(path, Mapping):
        return _spec_of(node_of(path, Place("the spec")), Path("sweep"), Place("the spec"), overrides, Problems())
    spec = read_spec(read_text(Path(path)), Path(path), overrides)
    return spec.model_copy(update={"origin": Origin(spec.folder / Path(path).name, _as_typed(overrides))})


def _as_typed(overrides: Overrides) -> tuple[str, ...]:
    """Return the overrides without those that may hold a secret."""
    if isinstance(overrides, Mapping):
        overrides = [
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in parse_overrides(overrides).items()
        ]
    typed = [overrides] if isinstance(overrides, str) else overrides
    keys = [one.partition("=")[0].strip() for one in typed]
    return tuple(
        one
        for key, one in zip(keys, typed, strict=True)
        if not (key.startswith(("tracking", "command.env")) or is_secret(key) or secrets_in_words(one.split()))
    )


def read_spec(text: str, path: Path, overrides: Overrides = ()) -> Spec:
    """Return the spec that a file at `path` would be if it held this text."""
    problems = Problems()
    start = Place(str(path), 1)
    return _spec_of(parse(text, start, problems), path, start, overrides, problems)


def _spec_of(root: Node, path: Path, start: Place, overrides: Overrides, problems: Problems) -> Spec:
    folder = path.absolute().parent.resolve()
    changes = override_nodes(overrides, problems)
    nodes = {"name": node_of(path.stem.strip(), start)} | dotted(root, problems)
    pinned = _apply(changes, nodes)
    has_command = "command.run" in nodes and not nodes["command.run"].is_null
    if has_command:
        objective = nodes.get("search.objective") or node_of("eval_loss", start)
        nodes["search.objective"] = reported_objectives(objective, problems)
    read = _read(nodes, problems)
    _read_shares(read, problems)
    if "model.name" not in nodes and "model.name" in read.cases:
        read.values["model.name"] = read.cases["model.name"][0][0].ends[0]
    for key, meaning in _REQUIRED.items():
        if key not in read.values and not read.is_wrong(key) and not has_command:
            problems.add(start, key, f"missing; give {meaning}")

    values = {key: absolute(key, value, folder) for key, value in read.values.items()}
    if has_command:
        values = dict.fromkeys(_REQUIRED, UNNAMED) | values
        values["command.folder"] = values.get("command.folder") or str(folder)
    entries = ({k: v for k, v in entry.items() if k not in pinned} for entry in values.get("search.start_with", ()))
    values["search.start_with"] = tuple(distinct(filter(None, entries)))
    space = _space(read, values, folder, {key.removeprefix("space.") for key in changes} | pinned, problems)
    for key, reason in _conflicts(read, space):
        problems.add(read.places.get(key, start), key, reason)
    problems.raise_any()
    try:
        spec = Spec.model_validate(nest(values) | {"space": space, "folder": folder, "notices": problems.notices})
    except ValidationError as error:
        for reason in own_reasons(error):
            problems.add(Place(start.source), "", reason)
        problems.raise_any()
        raise
    if has_command and spec.search.confirm and not takes_seed(spec, spec.space.keys):
        problems.add(start, "search.confirm", "needs a seed to reach the program; put {seed} in command.run")
    for key, reason in command_conflicts(spec, read.values, space):
        problems.add(read.places.get(key) or read.places.get(f"space.{key}", start), key, reason)
    problems.raise_any()
    return spec


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return valid keys with typed JSON values, in which paths are absolute."""
    problems = Problems()
    nodes = override_nodes(overrides, problems)
    removed = {key: None for key, node in nodes.items() if _removes(key, node)}
    read = _read({key: node for key, node in nodes.items() if key not in removed}, problems)
    problems.raise_any()
    return (
        read.values
        | {f"space.{key}": written(case for case, _ in cases) for key, cases in read.cases.items()}
        | removed
    )


def _removes(key: str, node: Node) -> bool:
    swept = key.removeprefix("space.")
    return swept != key and node.is_null and sweepable(swept, node, Problems(), key)


def _apply(changes: dict[str, Node], nodes: dict[str, Node]) -> set[str]:
    """Put the overrides in place of what the file says, and return the keys that they pin."""
    cleared = {EXCLUSIVE[key] for key, node in changes.items() if key in EXCLUSIVE and not node.is_null}
    for key in cleared:
        nodes.pop(key, None)
    nodes.update(changes)
    pinned = cleared | set(filter(is_setting, changes))
    for key in [f"space.{key}" for key in pinned] + [key for key, node in changes.items() if _removes(key, node)]:
        nodes.pop(key, None)
    return pinned


def _read(nodes: dict[str, Node], problems: Problems) -> _Read:
    read = _Read(places={key: node.place for key, node in nodes.items()})
    for key, node in nodes.items():
        if key.startswith("space."):
            swept = key.removeprefix("space.")
            cases = read_cases(swept, node, problems)
            if cases:
                read.cases[swept] = cases
        elif key == "search.start_with":
            read.values[key] = read_start_with(node, problems)
        elif not is_setting(key):
            problems.add(node.place, key, unknown_key(key))
        elif (value := read_setting(key, node, problems)) is not INVALID:
            read.values[key] = value
    refuse_both(read.values, read.places, problems)
    return read


def _read_shares(read: _Read, problems: Problems) -> None:
    """Give each source of `data.mix` its share under a key of its own, as any other setting has."""
    if read.is_wrong("data.mix"):
        return
    mix = read.values.get("data.mix", {})
    started = [key for entry in read.values.get("search.start_with", ()) for key in entry]
    for key in [*read.values, *read.cases, *started]:
        name = mixed_name(key)
        if name and name not in mix:
            place = read.places.get(key) or read.places.get(f"space.{key}") or read.places["search.start_with"]
            problems.add(place, key, f"data.mix has no source {name!r}; it has {', '.join(mix) or 'none'}")
    for name, source in mix.items():
        key = share_key(name)
        if "share" not in source and key not in read.places and f"space.{key}" not in read.places:
            problems.add(read.places["data.mix"], key, "missing; give its share of the examples, such as 0.2")
        read.values.setdefault(key, source.get("share", 0))


def _space(read: _Read, values: dict[str, Any], folder: Path, changed: set[str], problems: Problems) -> Space:
    trial_keys = [key for key in FIELDS if key.partition(".")[0] in TrialConfig.model_fields]
    settings = {key: values.get(key, None if key in _REQUIRED else FIELDS[key].default) for key in trial_keys}
    conditions = (key for key_cases in read.cases.values() for case, _ in key_cases for key in case.when)
    started = (key for entry in values["search.start_with"] for key in entry)
    settings |= {key: values.get(key) for key in (*values, *read.cases, *conditions, *started) if is_argument(key)}
    settings |= {key: values.get(key, 0) for key in (*values, *read.cases) if mixed_name(key)}

    def comparable(key: str, named: list[Any]) -> list[Any]:
        # Swept paths stay as written, while fixed ones are absolute by now.
        as_written = key in read.cases or any(key in entry for entry in values["search.start_with"])
        fixed = [settings[key] for value in named if absolute(key, value, folder) == settings[key]]
        if as_written:
            return distinct(named + fixed)
        return [absolute(key, value, folder) for value in named]

    cases = {
        key: [(replace(case, when={k: comparable(k, v) for k, v in case.when.items()}), at) for case, at in key_cases]
        for key, key_cases in read.cases.items()
    }
    excused = changed | set(filter(read.is_wrong, FIELDS))
    return build_space(cases, settings, values["search.start_with"], excused, problems)


def _conflicts(read: _Read, space: Space) -> Iterator[tuple[str, str]]:
    """Yield the settings that are each valid, but not together."""
    values = read.values
    search = SearchConfig.model_validate(nest(values).get("search", {}))
    names = [objective.name for objective in search.objectives]
    generated = [objective.name for objective in search.objectives if objective.metric.is_generated]
    if values.get("command.run") is None and any(objective.reported for objective in search.objectives):
        yield (
            "search.objective",
            "`reported` is for a metric that your own program reports, and there is no command.run",
        )
    if len(set(names)) < len(names):
        yield "search.objective", "names an objective twice"
    if len(names) > 1 and search.pruner not in ("auto", "none"):
        yield "search.pruner", f"{search.pruner} cannot prune with several objectives; leave it out, or use one"
    if search.confirm == 1:
        yield "search.confirm", "one new seed cannot show how much seeds differ; use 0, or at least 2"
    if search.sampler == "grid":
        for key in dict.fromkeys(case.key for case in space.dimensions if case.size is None):
            yield f"space.{key}", "a grid cannot cover a continuous range; list choices, or give a step"
    if values.get("data.eval") == "none" and not values.get("command.run"):
        if space:
            yield "data.eval", "none scores nothing, so a space cannot be ranked; hold data out, or drop the space"
        if generated:
            yield "data.eval", f"none leaves no held-out prompts for the objective {generated[0]}"
    if sum(max(space.extremes(key)) for key in space.settings if mixed_name(key)) >= 1:
        yield "data.mix", "the shares can add up to 1 or more, which leaves none for data.train"
    if "retain_loss" in names and values.get("data.retain") is None and not read.is_wrong("data.retain"):
        yield "search.objective", "retain_loss needs data.retain, a file of what the model should stay good at"
    if "judge_score" in names:
        for key in ("judge.url", "judge.model"):
            if values.get(key) is None and not read.is_wrong(key):
                yield key, "missing; the objective judge_score has no default judge"
    if generated and values.get("generation.examples") == 0:
        yield "generation.examples", f"0 leaves no answers for the objective {generated[0]}"
    prompts = space.extremes("data.prompt") if space.settings else [values.get("data.prompt")]
    if values.get("data.response") is None:
        if any(prompt is not None for prompt in prompts) and not read.is_wrong("data.response"):
            yield "data.prompt", "needs data.response too"
    elif None in prompts and not read.is_wrong("data.prompt"):
        yield "data.response", "needs data.prompt too"


def read_changes(overrides: Overrides, why_not: Callable[[str], str | None]) -> dict[str, Any]:
    """Return `--set` for a stored trial, with paths read from the working folder. `why_not` can refuse each key."""
    changes = parse_overrides(overrides)
    for key in changes:
        reason = why_not(key)
        if reason:
            raise InputError(f"--set {key}: {reason}")
    return {key: absolute(key, value, Path.cwd()) for key, value in changes.items()}
