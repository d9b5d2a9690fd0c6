"""A spec that sweeps the line that the user runs today, around its present values."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from engine.errors import InputError
from orchestrator.init.draft import Draft
from orchestrator.init.launch.gpus import add_gpus
from orchestrator.init.launch.line import Line
from orchestrator.init.launch.probe import start_trainer, uses_trainer
from orchestrator.init.launch.shell import find_invocation
from orchestrator.init.script import UNKNOWN
from orchestrator.runners.command.programs import LLAMA_FACTORY, PROGRAMS, TRAINER, Program, program_of_config
from orchestrator.spec.paths import relative
from orchestrator.spec.values import number_of

# These match a whole dotted key. Of several patterns, the first that matches any key is taken.
_LEARNING_RATES = (
    re.compile(r"(.*\.)?(learning_rate|lr)"),
    re.compile(r"(.*\.)?(actor|policy|max|peak|base|init|initial|optim|optimizer|train|lora)_(learning_rate|lr)"),
)
_RANK = re.compile(r"(.*\.)?(lora_r|lora_rank|lora_dim|(lora|peft|adapter)(_config|_parameters)?\.(r|rank))")
_OUTPUTS = (
    re.compile(
        r"(.*\.)?((output|out|save|saved|exp|experiment|work|results?|dump|default_local|default_root)"
        r"_?(dir|path|folder|directory|root)|output_model_(dir|path)|(model|checkpoint|ckpt)_(save|output)_(dir|path))"
    ),
    re.compile(r"output|out|o|save|save_to|adapter_path|log_path|log_?dir"),
)
# A program may as well read from these.
_PERHAPS_OUTPUT = re.compile(r"(.*\.)?(checkpoints?|ckpt|model)_(dir|folder)|ckpt_path")
_OTHER_MODEL = re.compile(r"critic|reward|teacher|(^|\.)ref\.")
_REINFORCEMENT = re.compile(r"(?<![a-z])(grpo|rloo|gspo|dapo|ppo|reinforce)(?![a-z])", re.IGNORECASE)
_METHOD_KEY = re.compile(r"(.*\.)?(rl|rlhf_type|stage|algorithm|algo|method|adv_estimator|advantage_estimator)")
_REINFORCEMENT_KEY = re.compile(r"(.*\.)?(num_generations|reward_funcs)")
_RATE_SPAN = 5
_OFF = ("", "0", "0.0", "no", "none", "null", "false")


def command_starter(text: str, out: Path, given: dict[str, Any]) -> Draft:
    invocation = find_invocation(text)
    line = Line(invocation)
    draft = Draft(dict(given))
    settings = draft.settings

    program = _read_config(line)
    if line.config and line.config.resolve() == out.resolve():
        raise InputError(f"{out} is the program's own config; give another --out")
    draft.notes.append(f"This sweeps {program.name}. `finesweep plan` shows the first trial's exact command.")
    draft.notes.extend(invocation.notes)
    add_gpus(draft, line, invocation, program)

    rate_key = _learning_rate_key(line)
    if rate_key or line.takes_any_key:
        _add_outputs(draft, line, program)
        _add_space(draft, line, program, rate_key)
        _add_objective(draft, line, program)
    else:
        _add_values_of_script(draft, line, invocation.folder)
    if line.config:
        settings["command.config"] = relative(line.config, out.parent)
    if out.parent.resolve() != invocation.folder.resolve():
        settings["command.folder"] = relative(invocation.folder, out.parent)
    settings["command.run"] = line.text()
    return draft


def _read_config(line: Line) -> Program:
    """Read the program's config if it has one, and return which program it is."""
    named = " ".join(line.positional()[:6])
    program = next((program for program in PROGRAMS if re.search(program.launcher, named)), None)
    candidate = line.config_candidate()
    if candidate:
        try:
            line.use_config(*candidate)
        except InputError:
            # It may be data, or a name that the program looks up by itself.
            if program or not _learning_rate_key(line):
                raise
    # A script of the user's may share one name with a known program. It hardly shares two.
    program = program or program_of_config(line.values(), fewest=2) or TRAINER
    line.takes_any_key = program is not TRAINER and program.has_trainer
    return program


def _best_key(line: Line, pattern: re.Pattern[str]) -> str | None:
    """Return the key of this kind that holds a positive number: the trained model's, on the line, and least nested."""
    values = line.values()
    keys = [key for key, value in values.items() if pattern.fullmatch(key) and (UNKNOWN in value or _positive(value))]

    def order(key: str) -> tuple[bool, bool, int]:
        return bool(_OTHER_MODEL.search(key)), key not in line.arguments, key.count(".")

    return min(keys, key=order, default=None)


def _positive(text: str) -> float | None:
    number = number_of(text)
    return number if number and number > 0 else None


def _learning_rate_key(line: Line) -> str | None:
    return next(filter(None, (_best_key(line, pattern) for pattern in _LEARNING_RATES)), None)


def _add_outputs(draft: Draft, line: Line, program: Program) -> None:
    """Give each trial its own output folder, under whatever name the program takes it."""

    def is_path(value: str) -> bool:
        # A config may refer to another of its keys, as in `${output_dir}`.
        return value.lower() not in (*_OFF, "true") and not number_of(value) and not value.startswith(("${", "["))

    paths = {key: value for key, value in line.values().items() if is_path(value)}
    if program is not TRAINER:
        paths = {program.output: ""} | {key: value for key, value in paths.items() if key != program.output}
    keys = next(filter(None, ([key for key in paths if pattern.fullmatch(key)] for pattern in _OUTPUTS)), [])
    if program is not TRAINER:
        keys = [program.output]
    for key in keys:
        name = PurePosixPath(paths[key].replace(UNKNOWN, "")).name
        place = "{output}"
        if re.search(r"\.(pt|pth|bin|ckpt|safetensors|jsonl?|csv|txt)$", name):
            place += f"/{name}"
        elif key != keys[0]:
            place += f"/{key}"
        draft.settings[line.take_over(key)] = place
    for key in filter(_PERHAPS_OUTPUT.fullmatch, paths):
        if not keys or key == "ckpt_path":
            draft.notes.append(f"If the program writes to {key}, make that {{output}}, or all trials share it.")


def _sweep_learning_rate(draft: Draft, key: str, rate: float) -> None:
    low, high = (float(f"{rate * _RATE_SPAN**side:.3g}") for side in (-1, 1))
    draft.settings.update({key: rate, f"space.{key}": {"low": low, "high": high, "log": True}})
    draft.comments[key] = "today's value, which the first trial has"


def _sweep_rank(draft: Draft, key: str, rank: int) -> None:
    draft.settings.update({key: rank, f"space.{key}": sorted({max(1, rank // 2), rank, 2 * rank})})


def _add_space(draft: Draft, line: Line, program: Program, rate_key: str | None) -> None:
    values = line.values()
    rate = program.default_learning_rate
    if rate_key:
        line.require_known(rate_key)
        rate = float(values[rate_key])
    else:
        draft.notes.append(f"The command sets no learning rate, so the range lies around {rate:g}.")
    _sweep_learning_rate(draft, line.take_over(rate_key or "learning_rate"), rate)

    rank_key = _best_key(line, _RANK)
    kinds = (values.get(key, "").lower() for key in ("finetuning_type", "adapter", "train_type", "tuner_type"))
    kind = next(filter(None, kinds), "lora" if program is LLAMA_FACTORY or program.name == "ms-swift" else "")
    if program.name == "TRL" or "use_peft" in values:
        kind = "lora" if values.get("use_peft", "").lower() == "true" else "full"
    if rank_key and ("lora" in kind or not kind):
        line.require_known(rank_key)
        _sweep_rank(draft, line.take_over(rank_key), int(float(values[rank_key])))
    elif "lora" in kind and line.takes_any_key:
        _sweep_rank(draft, line.take_over(program.rank), program.default_rank)


def _is_reinforcement(line: Line) -> bool:
    values = line.values()
    names = [PurePosixPath(word).name for word in line.positional()]
    names += [value for key, value in values.items() if _METHOD_KEY.fullmatch(key)]
    return any(map(_REINFORCEMENT.search, names)) or any(map(_REINFORCEMENT_KEY.fullmatch, line.arguments))


def _add_objective(draft: Draft, line: Line, program: Program) -> None:
    values = line.values()

    def is_on(*keys: str) -> bool:
        return any(values.get(key, "").lower() not in _OFF for key in keys)

    settings = draft.settings
    objective = "reward" if _is_reinforcement(line) else "eval_loss"
    settings["search.objective"] = objective
    draft.comments["search.objective"] = "or any metric that the program reports"
    strategy = "evaluation_strategy" if "evaluation_strategy" in values else "eval_strategy"
    if not line.takes_any_key:
        if not is_on(strategy, "do_eval"):
            draft.notes.append(
                f"The trials have to report {objective}, or another objective: through a transformers.Trainer, or in "
                "the file that FINESWEEP_METRICS names."
            )
        return
    if objective == "reward":
        return
    if program.held_out_keys and not is_on(*program.held_out_keys):
        settings[line.take_over(program.held_out_keys[0])] = 0.05
        draft.notes.append("The command evaluates nothing, so 5% of its training data is held out to rank the trials.")
    evaluates_by_default = program.name in ("Axolotl", "ms-swift") and strategy not in values
    if not (evaluates_by_default or is_on(strategy, "do_eval")):
        settings[line.take_over(strategy)] = "epoch"
        needs = "" if program.held_out_keys else ", which needs a test split in the data set"
        draft.notes.append(f"Evaluation is turned on{needs}.")


def _script_of(line: Line, folder: Path) -> Path | None:
    words = line.positional()
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(".py"):
            return folder / word
        if before in ("-m", "--module") and (folder / f"{word.replace('.', '/')}.py").is_file():
            return folder / f"{word.replace('.', '/')}.py"
    return None


def _add_values_of_script(draft: Draft, line: Line, folder: Path) -> None:
    """Sweep a script that takes no learning rate on its command line. The hook sets it in the script's own objects."""
    settings = draft.settings
    line.drop_config()
    line.keeps_order = True
    _add_outputs(draft, line, TRAINER)
    run = line.text()
    script = _script_of(line, folder)
    if script and not script.is_file():
        raise InputError(f"--command: there is no {script}")
    if not script or not uses_trainer(script, folder):
        raise InputError(
            "--command shows no learning rate, on the line or in a config, and runs no script with a "
            "transformers.Trainer in which one could be set. Add yours as the program takes it, such as --lr 1e-4"
        )
    own = {key: value for key, value in settings.items() if key.startswith(("command.", "args.", "execution."))}
    started = start_trainer(own | {"command.run": run}, folder)
    got = started.settings
    draft.notes.append("The script stays as it is. Each of `args` is set in its TrainingArguments or its peft config.")
    _sweep_learning_rate(draft, "args.learning_rate", started.hyperparameters["learning_rate"])
    if "lora_rank" in started.hyperparameters and "peft.r" in started.fields:
        _sweep_rank(draft, "args.peft.r", int(started.hyperparameters["lora_rank"]))
    draft.comments["search.objective"] = "or any metric that the program reports"
    if "num_generations" in got:
        settings["search.objective"] = "reward"
    elif started.has_held_out:
        settings["search.objective"] = "eval_loss"
        if got.get("eval_strategy") == '"no"':
            settings["args.eval_strategy"] = "epoch"
            draft.notes.append("Evaluation is turned on.")
    else:
        settings["search.objective"] = "train_loss"
        draft.notes.append(
            "The script holds no data out, so trials are ranked by their last training losses, which favours those "
            "that memorise. Give its Trainer an eval_dataset, and make the objective eval_loss."
        )
