"""`torchrun`, `deepspeed` and `accelerate launch` on a command line, held to a trial's GPUs and port."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

LauncherName = Literal["torchrun", "deepspeed", "accelerate"]

_NAMES: dict[tuple[str, ...], LauncherName] = {
    ("torchrun",): "torchrun",
    ("-m", "torch.distributed.run"): "torchrun",
    ("-m", "torch.distributed.launch"): "torchrun",
    ("tune", "run"): "torchrun",
    ("deepspeed",): "deepspeed",
    ("-m", "deepspeed.launcher.runner"): "deepspeed",
    ("accelerate", "launch"): "accelerate",
    ("accelerate-launch",): "accelerate",
    ("-m", "accelerate.commands.launch"): "accelerate",
}
# After one of these, a launcher's name is only a value, as in `conda run -n deepspeed`.
_TAKES_A_NAME = re.compile(r"-[np]|--(name|prefix|with|extra|group|launcher|backend|strategy)")
_SWITCH = re.compile(
    r"m|q|module|standalone|run_path|cpu|tpu|multi_gpu|debug|quiet|same_network|force_multi|bind_cores_to_rank|save_pid|"
    r"(no|use|enable|dynamo_use)_\w+"
)
_SCRIPT_SUFFIXES = (".py", ".sh")
# With any of these, deepspeed deletes CUDA_VISIBLE_DEVICES and counts the machine's GPUs from 0.
DEEPSPEED_GPU_OPTIONS = ("num_gpus", "num_accelerators", "include", "i", "exclude", "e", "num_nodes")
_ELSEWHERE = {
    r"(docker|podman|nerdctl)( container| compose|-compose)? (run|exec|up)": "in a container",
    r"sbatch|ray job submit": "as a job of a scheduler",
}


@dataclass(frozen=True)
class Option:
    flag: str
    """As the line spells it."""
    value: str
    words: range


@dataclass(frozen=True)
class Launcher:
    name: LauncherName
    options: dict[str, Option]
    """By their names in snake case."""
    end: int
    """Where the words of the launched program begin."""


def find_launcher(words: Sequence[str]) -> Launcher | None:
    for at, word in enumerate(words):
        if word.endswith(_SCRIPT_SUFFIXES):
            break
        if at and _TAKES_A_NAME.fullmatch(words[at - 1]):
            continue
        for spelling, name in _NAMES.items():
            if (PurePosixPath(word).name, *words[at + 1 : at + len(spelling)]) == spelling:
                return _with_options(name, words, start=at + len(spelling))
    return None


def _with_options(launcher: LauncherName, words: Sequence[str], start: int) -> Launcher:
    options = {}
    at = start
    while at < len(words) and words[at].startswith("-"):
        flag, equals, value = words[at].partition("=")
        name = flag.lstrip("-").replace("-", "_")
        following = words[at + 1] if at + 1 < len(words) else "-"
        if name in ("m", "module") and not following.startswith("-"):
            break
        end = at + 1
        if not (equals or _SWITCH.fullmatch(name) or following.startswith("-") or following.endswith(_SCRIPT_SUFFIXES)):
            value = following
            end += 1
        options[name] = Option(flag, value, range(at, end))
        at = end
    return Launcher(launcher, options, end=at)


def deepspeed_gpus(launcher: Launcher) -> int | None:
    """Return how many GPUs the options of `deepspeed` ask for, if they say."""
    for name, option in launcher.options.items():
        if name in ("num_gpus", "num_accelerators") and option.value.isdecimal():
            return int(option.value)
        if name in ("include", "i") and ":" in option.value:
            return option.value.count(",") + 1
    return None


def confined(words: Sequence[str], devices: int, port: int | str) -> list[str]:
    """Return the words, with a launcher that keeps to CUDA_VISIBLE_DEVICES and to this port."""
    launcher = find_launcher(words)
    if not launcher:
        return list(words)
    options = launcher.options
    changes: dict[str, str | None] = {}
    if launcher.name == "deepspeed":
        changes = dict.fromkeys(DEEPSPEED_GPU_OPTIONS)
        changes["master_port"] = str(port)  # it ignores MASTER_PORT
    elif launcher.name == "accelerate":  # what the line leaves out, it takes from a config file
        if "num_processes" not in options:
            changes["num_processes"] = str(devices)
        changes |= {"main_process_port": str(port), "gpu_ids": "all"}
    else:
        if "master_port" in options:
            changes["master_port"] = str(port)
        if "rdzv_endpoint" in options:
            host = re.sub(r":\w*$", "", options["rdzv_endpoint"].value)
            changes["rdzv_endpoint"] = f"{host}:{port}"
        elif "rdzv_backend" in options and options["rdzv_backend"].value == "c10d":
            changes["rdzv_endpoint"] = f"localhost:{port}"
    return _changed(words, launcher, changes)


def _changed(words: Sequence[str], launcher: Launcher, changes: Mapping[str, str | None]) -> list[str]:
    """Return the words with these options of the launcher set. A value of None removes the option."""
    kept: list[str | None] = list(words[: launcher.end])
    for name, value in changes.items():
        option = launcher.options.get(name)
        if option:
            for at in option.words:
                kept[at] = None
            if value is not None:
                kept[option.words[0]] = f"{option.flag}={value}"
        elif value is not None:
            kept.append(f"--{name}={value}")
    return [*(word for word in kept if word is not None), *words[launcher.end :]]


def why_out_of_reach(words: Sequence[str]) -> str | None:
    """Return why this command cannot be a trial, if it only asks something else to run the training."""
    head = [PurePosixPath(word).name for word in words[:5] if word != "sudo" and not word.startswith("-")]
    for pattern, where in _ELSEWHERE.items():
        found = re.match(rf"({pattern})( |$)", " ".join(head))
        if found:
            return (
                f"`{found[1]}` runs the training {where}, where finesweep can neither watch it nor end it. "
                "Run finesweep itself there, with the training command alone"
            )
    return None
