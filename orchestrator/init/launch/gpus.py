"""How many GPUs the user's command takes today, and what of its environment a trial keeps."""

import os
import re
from pathlib import Path

from engine.command.launchers import DEEPSPEED_GPU_OPTIONS, Launcher, deepspeed_gpus
from engine.command.rendering import config_values, escaped
from engine.errors import InputError
from orchestrator.init.draft import Draft
from orchestrator.init.launch.line import Line
from orchestrator.init.launch.shell import Invocation
from orchestrator.init.machine import visible_gpus
from orchestrator.init.script import UNKNOWN
from orchestrator.runners.command.programs import TRAINER, Program
from orchestrator.spec.secrets import is_secret

_PROCESSES = ("nproc_per_node", "num_processes")
_PORTS = ("master_port", "main_process_port")
_MACHINES = ("nnodes", "num_nodes", "num_machines", "trainer.nnodes")
# A program that starts its own processes takes their number by one of these. In a script, `num_processes` is often
# that of the data's workers.
_OWN_PROCESSES = ("trainer.n_gpus_per_node", "num_gpus", "nproc_per_node")


def add_gpus(draft: Draft, line: Line, invocation: Invocation, program: Program) -> None:
    env = dict(invocation.env)
    env.pop("MASTER_PORT", None)
    visible = env.pop("CUDA_VISIBLE_DEVICES", "")
    if not re.fullmatch(r"\d+(,\d+)*", visible):
        visible = ""
    every_gpu = visible.count(",") + 1 if visible else len(visible_gpus())

    count = visible.count(",") + 1
    if "NPROC_PER_NODE" in env:
        count = _count(env.pop("NPROC_PER_NODE"), every_gpu)
        draft.settings["command.env"] = {"NPROC_PER_NODE": "{devices}"}
    if line.launcher:
        count = _of_launcher(line, line.launcher, invocation.folder, every_gpu)
    else:
        count = _of_program(line, invocation.folder, program, every_gpu) or count
    if count > 1:
        draft.settings["execution.devices_per_trial"] = count
    elif program is not TRAINER or line.launcher:
        draft.notes.append("Each trial gets one GPU. If your command uses more today, set execution.devices_per_trial.")
    if visible:
        devices = ",".join(f"cuda:{index}" for index in visible.split(","))
        draft.notes.append(f"A sweep uses every GPU. To keep to yours, pass --devices {devices} to `run`.")

    for name, value in env.items():
        if is_secret(name) or UNKNOWN in value:
            draft.notes.append(f"{name} is not written here. Export it before you run the sweep.")
        else:
            draft.settings.setdefault("command.env", {})[name] = escaped(os.path.expanduser(value))


def _count(value: str, every_gpu: int) -> int:
    """Read a number of processes. `auto`, `gpu`, and a value that a shell works out all mean every GPU."""
    return int(value) if value.isdecimal() else every_gpu


def _refuse_several_machines(values: dict[str, str]) -> None:
    for name in _MACHINES:
        if values.get(name, "").isdecimal() and int(values[name]) > 1:
            raise InputError(f"--command: {name} is {values[name]}, and a trial runs on one machine. Make that 1")


def _of_launcher(line: Line, launcher: Launcher, folder: Path, every_gpu: int) -> int:
    options = launcher.options
    values = {name: option.value for name, option in options.items()}
    if launcher.name == "accelerate":
        values = _accelerate_config(values.get("config_file"), folder) | values
    _refuse_several_machines(values)
    for name, option in options.items():
        if name in _PROCESSES:
            line.replace(option, "{devices}")
        elif name in _PORTS:
            line.replace(option, "{port}")
        elif name == "gpu_ids" or (launcher.name == "deepspeed" and name in DEEPSPEED_GPU_OPTIONS):
            line.remove(option)

    if launcher.name == "torchrun":
        return _count(values.get("nproc_per_node", "1"), every_gpu)
    if launcher.name == "deepspeed":
        excluded = values.get("exclude", "")
        return deepspeed_gpus(launcher) or every_gpu - (excluded.count(",") + 1 if ":" in excluded else 0)
    chosen = values.get("gpu_ids", "all")
    return _count(values.get("num_processes", ""), every_gpu if chosen == "all" else chosen.count(",") + 1)


def _accelerate_config(name: str | None, folder: Path) -> dict[str, str]:
    """Return the values of the config that `accelerate` would read: this one, or else the user's default."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    path = Path(os.environ.get("HF_HOME", cache)).expanduser() / "accelerate" / "default_config.yaml"
    if name:
        if UNKNOWN in name:
            return {}  # the line is refused once all of its words have been read
        path = folder / Path(name).expanduser()
        if not path.is_file():
            raise InputError(f"--command: there is no {path}, from which `accelerate` takes its number of processes")
    elif not path.is_file():
        return {}
    return {key: str(value) for key, value in config_values(str(path)).items()}


def _of_program(line: Line, folder: Path, program: Program, every_gpu: int) -> int | None:
    """Return how many GPUs the program's own options ask for, if they say.

    TRL's and Axolotl's own commands call `accelerate launch`, and pass its options on.
    """
    values = line.values()
    _refuse_several_machines(values)
    calls_accelerate = program.name in ("TRL", "Axolotl") and not line.positional()[-1].endswith(".py")
    for name in (*_OWN_PROCESSES, *(["num_processes"] if calls_accelerate else [])):
        if name in line.arguments:
            line.replace(line.arguments[name], "{devices}")
        if name in values:
            return _count(values[name], every_gpu)
    if not calls_accelerate:
        return None
    name = values.get("accelerate_config", "")
    config = _accelerate_config(name if name.endswith((".yaml", ".yml")) else None, folder)
    return _count(config["num_processes"], every_gpu) if "num_processes" in config else None
