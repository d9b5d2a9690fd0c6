"""The parts of a spec that are for the user's own program: `args`, the objectives that it reports, and their checks."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from engine.command.launchers import deepspeed_gpus, find_launcher, why_out_of_reach
from engine.command.rendering import OUTPUT_ARGUMENT, PLACEHOLDER, hooked_args, placeholders_of, words_of
from engine.config import UNNAMED, TrialConfig
from orchestrator.metrics.table import RESOURCES
from orchestrator.spec.document import Node, node_of
from orchestrator.spec.objectives import direction_of, is_scored_only_by_us
from orchestrator.spec.problems import Problems
from orchestrator.spec.secrets import is_secret
from orchestrator.spec.space import Space

_SHELL_WORD = re.compile(r"\|\|?|&&?|;|\d?>>?.*|<")
_SHELL_VARIABLE = re.compile(r"\$\{?[A-Za-z_(]")
_PLACEHOLDERS = ("{args}", "{config}", "{output}", "{devices}", "{port}", "{seed}")


def reported_objectives(given: Node, problems: Problems) -> Node:
    """Return `search.objective` with the names marked that the program reports."""
    objectives = []
    for item in given.value if isinstance(given.value, list) else [given]:
        fields = dict(item.value) if isinstance(item.value, dict) else {"name": item}
        name = fields["name"].value if "name" in fields else None
        is_ours = "pattern" in fields or (isinstance(name, str) and is_scored_only_by_us(name))
        if isinstance(name, str) and name not in RESOURCES and not is_ours:
            if name == "loss":
                fields["name"] = node_of("train_loss", item.place)
            direction = direction_of(name)
            if not direction and "direction" not in fields:
                example = f"{{name: {name}, direction: maximize}}"
                problems.add(item.place, "search.objective", f"say which direction is better, as in {example}")
            fields = {"direction": node_of(direction or "maximize", item.place)} | fields
            fields["reported"] = node_of(True, item.place)
        objectives.append(Node(fields, item.place))
    return Node(objectives, given.place)


def command_conflicts(config: TrialConfig, given: Mapping[str, Any], space: Space) -> Iterator[tuple[str, str]]:
    """Yield each key that cannot take effect, with the reason. `given` are the settings that the spec wrote."""
    varied = [*space.keys, *(key for entry in space.start_with for key in entry)]
    keys = [key for key in dict.fromkeys([*given, *varied]) if key.partition(".")[0] in TrialConfig.model_fields]
    if config.command.run is None:
        for key in keys:
            is_default = (key not in varied and not given[key]) or given.get(key) in ("auto", 1)
            if not config.has_effect(key) and not (is_default and not key.startswith("args.")):
                yield key, "is for your own training program, and there is no command.run"
        return
    if (config.model.name == UNNAMED) != (config.data.train == UNNAMED):
        yield "command.run", "give both model.name and data.train, which `evaluate` and `export` use, or neither"
    for key in keys:
        if key in varied and not key.startswith(("args.", "seed")):
            yield f"space.{key}", "only `args` and `seed` can be swept for a command"
        elif not config.has_effect(key) and given.get(key) != UNNAMED:
            yield key, "is for finesweep's own engine, so the command would not get it. Use `args`"
        elif key in varied and is_secret(key):
            yield f"space.{key}", "is named like a secret, and swept values are recorded"
    try:
        words = words_of(config.command)
    except ValueError as error:
        yield "command.run", f"cannot be split into words: {str(error).lower()}"
        return
    yield from (("command.run", reason) for reason in _word_faults(config, words))
    yield from _gpu_faults(config, words)
    yield from _unplaced(config, [key for key in keys if key.startswith("args.")], "seed" in varied)


def _word_faults(config: TrialConfig, words: list[str]) -> Iterator[str]:
    if not words:
        yield "is empty"
        return
    if re.match(r"\w+=", words[0]):
        yield "starts with a variable, and no shell runs it. Put that in command.env"
    if reason := why_out_of_reach(words):
        yield reason
    bare_words = words
    if isinstance(config.command.run, str):
        unquoted = re.sub(r"'[^']*'", "''", config.command.run)
        bare_words = re.sub(r'"[^"]*"', '""', unquoted).split()
        if _SHELL_VARIABLE.search(unquoted) or any(map(_SHELL_WORD.fullmatch, bare_words)):
            yield "has a $variable, a pipe or a redirection, and no shell runs it. Write it out, or run a script"
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if re.fullmatch(r"\{\w+\}", word) and not PLACEHOLDER.fullmatch(word) and word in bare_words:
            for meant in difflib.get_close_matches(word, _PLACEHOLDERS, n=1, cutoff=0.8):
                yield f"{word} is no placeholder; did you mean {meant}? Put it in quotes if it is your own text"
        elif "args" in PLACEHOLDER.findall(word) and word != "{args}":
            yield "{args} has to be a word of its own"
        name, equals, value = word.lstrip("-").partition("=")
        if name.replace("-", "_") == OUTPUT_ARGUMENT and not (value if equals else following).startswith("{"):
            yield f"every trial would write to the same {OUTPUT_ARGUMENT}; make that {{output}}"


def _gpu_faults(config: TrialConfig, words: list[str]) -> Iterator[tuple[str, str]]:
    if config.command.env.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        yield "command.env", "CUDA_VISIBLE_DEVICES would put every trial on the same GPUs. Pass --devices to `run`"
    launcher = find_launcher(words)
    count = deepspeed_gpus(launcher) if launcher and launcher.name == "deepspeed" else None
    if count and count != config.devices:
        yield "command.run", f"deepspeed gets the trial's own GPUs, so set execution.devices_per_trial to {count}"


def _unplaced(config: TrialConfig, args: list[str], sweeps_seed: bool) -> Iterator[tuple[str, str]]:
    used = placeholders_of(config.command)
    if ("config" in used) != bool(config.command.config):
        yield "command.run", "{config} and command.config go together"
    for name in sorted(used - set(args)):
        if name.startswith("args."):
            yield "command.run", f"{{{name}}} has no value in `args` or the space"
    if (sweeps_seed or config.seed) and not takes_seed(config, args):
        yield "seed", "never reaches the program; put {seed}, {args} or {config} in command.run"
    output = config.args.get(OUTPUT_ARGUMENT, "{output}")
    if not str(output).startswith("{output}"):
        yield f"args.{OUTPUT_ARGUMENT}", 'every trial would write to this folder; make it "{output}"'


def takes_seed(config: TrialConfig, swept: Iterable[str] = ()) -> bool:
    """Return whether `seed` reaches the training. A script whose `args` the hook sets gets it in the same way."""
    names = [*config.args, *(key.removeprefix("args.") for key in swept if key.startswith("args."))]
    if config.command.run is None or hooked_args(config.command, names):
        return True
    return bool(placeholders_of(config.command) & {"seed", "args", "config", "args.seed"})
