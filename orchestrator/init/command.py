"""`init --command`: a spec that sweeps the line that the user runs today, around its present values."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.command.rendering import OUTPUT_ARGUMENT, config_values
from engine.errors import InputError
from orchestrator.init.draft import Draft
from orchestrator.init.script import UNKNOWN, commands_of
from orchestrator.runners.command.programs import LLAMA_FACTORY, PROGRAMS, TRAINER, Program, program_of_config
from orchestrator.spec.paths import relative
from orchestrator.spec.secrets import is_secret
from orchestrator.spec.values import number_of

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_PROCESS_FLAGS = ("nproc_per_node", "num_processes", "num_gpus")
_PORT_FLAGS = ("master_port", "main_process_port")
_RANKS = ("lora_r", "lora_rank")
_RATE_SPAN = 5
_OFF = ("", "0", "0.0", "no", "none", "null", "false")


@dataclass(frozen=True)
class _Argument:
    name: str
    """As the line spells it."""
    value: str
    words: range


class _Line:
    """A command line, from which arguments can be taken out."""

    def __init__(self, words: list[str]) -> None:
        self.words: list[str | None] = list(words)
        self.arguments: dict[str, _Argument] = {}
        for at, word in enumerate(words):
            name, equals, value = word.removeprefix("--").partition("=")
            if not (at and re.fullmatch(r"[\w-]+", name) and (equals or word.startswith("--"))):
                continue
            end = at + 1
            if not equals:
                has_value = end < len(words) and not words[end].startswith("--")
                value = words[end] if has_value else "true"
                end += has_value
            self.arguments[name.replace("-", "_")] = _Argument(name, value, range(at, end))

    def take(self, name: str) -> str:
        """Remove the argument if it is there, and return how the program spells it."""
        argument = self.arguments.get(name)
        if not argument:
            return name
        for at in argument.words:
            self.words[at] = None
        return argument.name

    def replace(self, name: str, value: str) -> None:
        at = self.arguments[name].words[0]
        self.words[at] = f"--{self.take(name)}={value}"

    def take_config(self) -> str | None:
        """Put `{config}` in the place of the program's own config, and not of DeepSpeed's or the launcher's."""
        others = {at for name, one in self.arguments.items() if name != "config" for at in one.words}
        for at, word in enumerate(self.words):
            if word and word.lower().endswith(_CONFIG_SUFFIXES) and at not in others:
                self.words[at] = "--config={config}" if word.startswith("--config=") else "{config}"
                return word.removeprefix("--config=")
        return None

    def text(self) -> str:
        words = (word for word in self.words if word is not None)
        return " ".join(word if re.fullmatch(r"[\w=-]*\{\w+\}", word) else shlex.quote(word) for word in words)


def command_starter(text: str, out: Path, given: dict[str, Any]) -> Draft:
    commands = commands_of(text, "--command")
    if len(commands) != 1:
        raise InputError("--command takes one command, with no pipe, && or cd. Run it from the folder that it needs")
    (command,) = commands
    words = [os.path.expanduser(word) for word in command.words if word != "nohup"]
    if any(UNKNOWN in value for value in (*words, *command.variables.values())):
        raise InputError("--command has a $variable or a $(command), and no shell will run it. Write the value out")
    line = _Line(words)
    draft = Draft(dict(given))
    settings = draft.settings

    config = line.take_config()
    present = {name: str(value) for name, value in config_values(config).items()}
    present |= {name: argument.value for name, argument in line.arguments.items()}
    if config:
        if Path(config).resolve() == out.resolve():
            raise InputError(f"{out} is the program's own config; give another --out")
        settings["command.config"] = relative(Path(config), out.parent)
    else:
        line.words.append("{args}")
    if out.parent.resolve() != Path.cwd().resolve():
        settings["command.folder"] = relative(Path.cwd(), out.parent)

    launched = (program for program in PROGRAMS if re.search(program.launcher, " ".join(words[:6])))
    program = next(launched, None) or (program_of_config(present) if config else None) or TRAINER
    draft.notes.append(f"This sweeps {program.name}. `finesweep plan` shows the first trial's exact command.")
    _devices(draft, line, command.variables, program)
    if program is not TRAINER or OUTPUT_ARGUMENT in present:
        settings[f"args.{_key(line, OUTPUT_ARGUMENT, config)}"] = "{output}"
    _space(draft, line, present, program, config)
    _objective(draft, present, program, words)
    settings["command.run"] = line.text()
    return draft


def _key(line: _Line, name: str, config: str | None) -> str:
    """Move an argument from the line to `args`. In a config it has underscores."""
    spelled = line.take(name)
    return name if config else spelled


def _devices(draft: Draft, line: _Line, variables: dict[str, str], program: Program) -> None:
    env = dict(variables)
    visible = env.pop("CUDA_VISIBLE_DEVICES", "")
    count = visible.count(",") + 1 if program is not TRAINER else 1
    if env.get("NPROC_PER_NODE", "").isdecimal():
        count = int(env["NPROC_PER_NODE"])
        env["NPROC_PER_NODE"] = "{devices}"
    env.pop("MASTER_PORT", None)
    for name, argument in line.arguments.items():
        if name in _PROCESS_FLAGS and argument.value.isdecimal():
            count = int(argument.value)
            line.replace(name, "{devices}")
        elif name in _PORT_FLAGS:
            line.replace(name, "{port}")
    if count > 1:
        draft.settings["execution.devices_per_trial"] = count
    elif program is not TRAINER:
        draft.notes.append("Each trial gets one GPU. If your command uses more today, set execution.devices_per_trial.")
    if visible:
        devices = ",".join(f"cuda:{index}" for index in visible.split(","))
        draft.notes.append(f"A sweep uses every GPU. To keep to yours, pass --devices {devices} to `run`.")
    for name in filter(is_secret, list(env)):
        del env[name]
        draft.notes.append(f"{name} is not written here. Export it before you run the sweep.")
    if env:
        draft.settings["command.env"] = env


def _space(draft: Draft, line: _Line, present: dict[str, str], program: Program, config: str | None) -> None:
    settings = draft.settings
    name = "lr" if "lr" in present and "learning_rate" not in present else "learning_rate"
    rate = number_of(present.get(name, ""))
    if not rate:
        if program is TRAINER and not config:
            raise InputError(
                "--command has no --learning_rate or --lr, so it is not known what the program takes. Add yours, or "
                "write the spec by hand: see docs/command.md"
            )
        rate = program.default_learning_rate
        draft.notes.append(f"The command sets no learning rate, so the range lies around {rate:g}.")
    key = f"args.{_key(line, name, config)}"
    low, high = (float(f"{rate * _RATE_SPAN**side:.3g}") for side in (-1, 1))
    settings |= {key: rate, f"space.{key}": {"low": low, "high": high, "log": True}}
    draft.comments[key] = "today's value, which the first trial has"

    name = next((name for name in _RANKS if name in present), program.rank)
    kinds = (present.get(key, "").lower() for key in ("finetuning_type", "adapter", "train_type", "tuner_type"))
    kind = next(filter(None, kinds), "lora" if program is LLAMA_FACTORY or program.name == "ms-swift" else "")
    if program.name == "TRL":
        kind = "lora" if present.get("use_peft", "").lower() == "true" else "full"
    if "lora" in kind or (not kind and name in present):
        rank = int(number_of(present.get(name, "")) or program.default_rank)
        key = f"args.{_key(line, name, config)}"
        settings |= {key: rank, f"space.{key}": sorted({max(1, rank // 2), rank, 2 * rank})}


def _objective(draft: Draft, present: dict[str, str], program: Program, words: list[str]) -> None:
    def is_on(*keys: str) -> bool:
        return any(present.get(key, "").lower() not in _OFF for key in keys)

    settings = draft.settings
    methods = [*words[:4], present.get("rl", ""), present.get("rlhf_type", "")]
    if any(re.search("grpo|rloo", word) for word in methods):
        settings["search.objective"] = "reward"
        return
    settings["search.objective"] = "eval_loss"
    draft.comments["search.objective"] = "or any metric that the program reports"
    if program.held_out_keys and not is_on(*program.held_out_keys):
        settings[f"args.{program.held_out_keys[0]}"] = 0.05
        draft.notes.append("The command evaluates nothing, so 5% of its training data is held out to rank the trials.")
    if is_on("eval_strategy", "evaluation_strategy", "do_eval") or program.name in ("Axolotl", "ms-swift"):
        return
    if program is TRAINER:
        draft.notes.append(
            "The command may not evaluate. The trials need it to report eval_loss, or another objective."
        )
    else:
        settings["args.eval_strategy"] = "epoch"
        needs = "" if program.held_out_keys else ", which needs a test split in the data set"
        draft.notes.append(f"Evaluation is turned on{needs}.")
