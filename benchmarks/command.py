"""A sweep of LLaMA-Factory through `command`, against Optuna calling the same command, on a CPU."""

import argparse
import csv
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

import optuna

from benchmarks.llamafactory_runs import save_in_fp32
from benchmarks.materials import SMOL, header, row, sweep, workplace
from orchestrator.spec.writing import dump_yaml

_RATES = (1e-4, 1e-2)
_RANKS = [4, 16]
_TRIALS = 16


def _prepare(folder: Path, data: Path, steps: int) -> dict[str, Any]:
    """Write the model and the data, and return LLaMA-Factory's config."""
    save_in_fp32(folder / "fp32", SMOL)
    with data.open(encoding="utf-8", newline="") as file:
        one_each = {record["mr"]: record["ref"] for record in csv.DictReader(file)}
    rows = [{"instruction": prompt, "input": "", "output": answer} for prompt, answer in one_each.items()]
    (folder / "e2e.json").write_text(json.dumps(rows), encoding="utf-8")
    (folder / "dataset_info.json").write_text(json.dumps({"e2e": {"file_name": "e2e.json"}}), encoding="utf-8")
    return {
        "model_name_or_path": str(folder / "fp32"),
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": 16,
        "lora_alpha": 32,
        "template": "chatml",
        "dataset_dir": str(folder),
        "dataset": "e2e",
        "val_size": 8,
        "eval_strategy": "steps",
        "eval_steps": steps,
        "output_dir": "output",
        "use_cpu": True,
        "disable_gradient_checkpointing": True,
        "max_steps": steps,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "cosine",
        "report_to": "none",
    }


def _train(program: str, folder: Path, config: dict[str, Any]) -> dict[str, float]:
    """Run the program unwatched, and return the figures that it saves."""
    output = folder / f"output-{time.monotonic_ns()}"
    (folder / "plain.yaml").write_text(dump_yaml(config | {"output_dir": str(output)}), encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([program, "train", "plain.yaml"], cwd=folder, env=environment, capture_output=True, check=True)
    return dict(json.loads((output / "all_results.json").read_bytes()))


def _processor_seconds() -> float:
    """Return the time of this process and of its children that have ended, which other work does not add to."""
    return sum(os.times()[:4])


def _optuna(program: str, folder: Path, config: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds and the best loss of a study with Optuna's defaults. A command cannot be pruned by it."""

    def objective(trial: optuna.Trial) -> float:
        rate = trial.suggest_float("learning_rate", *_RATES, log=True)
        rank = trial.suggest_categorical("lora_rank", _RANKS)
        return _train(program, folder, config | {"learning_rate": rate, "lora_rank": rank})["eval_loss"]

    began = _processor_seconds()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.enqueue_trial({"learning_rate": config["learning_rate"], "lora_rank": config["lora_rank"]})
    study.optimize(objective, n_trials=_TRIALS)
    return _processor_seconds() - began, study.best_value


def _compare_sweeps(program: str, folder: Path, config: dict[str, Any], command: dict[str, Any]) -> None:
    space = {
        "space.args.learning_rate": {"low": _RATES[0], "high": _RATES[1], "log": True},
        "space.args.lora_rank": _RANKS,
    }
    began = _processor_seconds()
    trials, _ = sweep(folder, "ours", command | space)
    seconds = _processor_seconds() - began
    best = min(trial.metrics["eval_loss"] for trial in trials if trial.state == "complete")
    header("", "Processor time", "Steps", "Best `eval_loss`")
    row("finesweep", f"{seconds:.0f} s", f"{sum(trial.metrics['steps'] for trial in trials):.0f}", f"{best:.4f}")
    their_seconds, their_best = _optuna(program, folder, config)
    row("Optuna", f"{their_seconds:.0f} s", _TRIALS * config["max_steps"], f"{their_best:.4f}")
    print(f"\n{seconds / their_seconds:.2f} of Optuna's time, with a best loss {best / their_best - 1:+.2%} from its")


def _compare_watching(program: str, folder: Path, config: dict[str, Any], command: dict[str, Any]) -> None:
    """Time the program with and without finesweep watching, by the Trainer's own `train_runtime`.

    The runs alternate, since the machine's speed drifts.
    """
    header("Unwatched", "Watched", "Difference", "Unwatched `eval_loss`", "Watched `eval_loss`")
    for repeat in range(2):
        plain = _train(program, folder, config)
        sweep(folder, f"watched-{repeat}", command)
        saved = next((folder / "mlruns" / "sweeps" / f"watched-{repeat}").rglob("all_results.json"))
        watched = json.loads(saved.read_bytes())
        times = plain["train_runtime"], watched["train_runtime"]
        losses = (f"{one['eval_loss']:.6f}" for one in (plain, watched))
        row(*(f"{seconds:.1f} s" for seconds in times), f"{times[1] / times[0] - 1:+.1%}", *losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["sweeps", "watching"])
    parser.add_argument("program", type=Path, help="llamafactory-cli, in an environment of its own")
    parser.add_argument("data", type=Path, help="a CSV file of the E2E data set, with the columns mr and ref")
    parser.add_argument("--steps", type=int, default=48)
    arguments = parser.parse_args()
    program = str(arguments.program.absolute())
    with workplace() as folder:
        config = _prepare(folder, arguments.data, arguments.steps)
        (folder / "train.yaml").write_text(dump_yaml(config), encoding="utf-8")
        command = {"command.run": [program, "train", "{config}"], "command.config": "train.yaml"}
        compare = _compare_sweeps if arguments.part == "sweeps" else _compare_watching
        compare(program, folder, config, command)


if __name__ == "__main__":
    main()
