"""`kill -9` of the sweep or its worker at random moments. The result must be that of an undisturbed sweep."""

import argparse
import contextlib
import random
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import Any

import optuna
import psutil
from safetensors import safe_open

from benchmarks.materials import FINESWEEP, GRID, pairs, random_model, sweep, workplace, write_spec
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import Trial
from orchestrator.store.store import Store
from orchestrator.tracking.connection import Tracking


def _workers(store: Path) -> list[psutil.Process]:
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if "engine.worker" in (line := p.info["cmdline"] or []) and str(store) in " ".join(line)]


def _wait_for_training(process: "subprocess.Popen[str]") -> None:
    assert process.stdout
    for line in process.stdout:
        if "eval_loss" in line:
            return


def _kill_once(folder: Path, spec: Path, chance: random.Random, kind: str) -> bool:
    """Kill it once. Return False if the sweep ended first."""
    process = subprocess.Popen([*FINESWEEP, "run", spec], cwd=folder, stdout=subprocess.PIPE, text=True)
    if kind == "starting":
        time.sleep(chance.uniform(0.3, 12))
    else:
        _wait_for_training(process)
        time.sleep(chance.uniform(0, 1.5))
    alive = process.poll() is None
    if kind == "worker":
        for worker in _workers(folder / "mlruns"):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
        _wait_for_training(process)
    process.kill()
    process.communicate()
    _, orphans = psutil.wait_procs(_workers(folder / "mlruns"), timeout=10)
    assert not [orphan for orphan in orphans if orphan.status() != psutil.STATUS_ZOMBIE], "a worker outlived its sweep"
    return alive


def check_store(store: Store, name: str, trials: list[Trial], expected: list[Trial]) -> None:
    assert [(t.state, t.params) for t in trials] == [("complete", t.params) for t in expected]
    assert [t.metrics["eval_loss"] for t in trials] == [t.metrics["eval_loss"] for t in expected]
    study = optuna.load_study(study_name=name, storage=f"sqlite:///{store.optuna_db}")
    assert [row.state.name for row in study.trials] == ["COMPLETE"] * len(trials)
    client = Tracking(store).client
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    assert sorted((run.info.run_id, run.info.status) for run in runs) == sorted((t.run_id, "FINISHED") for t in trials)
    for trial in trials:
        steps = [point.step for point in client.get_metric_history(trial.run_id, "train_loss")]
        assert sorted(steps) == list(range(1, trial.total_steps + 1))
        for folder in (store.trial(name, trial.number), store.artifacts / str(trial.run_id)):
            assert safe_open(folder / "artifacts" / "adapter" / "adapter_model.safetensors", "np").keys()
    assert not [*store.root.rglob("checkpoint.pt"), *store.sweep(name).rglob("*.partial")]


def survive(folder: Path, settings: dict[str, Any], kinds: list[str], seed: int) -> list[str]:
    """Return the kills that were made."""
    spec = write_spec(folder, "killed", settings)
    chance = random.Random(seed)
    store = Store(folder / "mlruns")
    made: list[str] = []
    finished: dict[int, Any] = {}
    for kind in kinds:
        if _kill_once(folder, spec, chance, kind):
            made.append(kind)
        now = {t.number: (t.metrics, t.attempts) for t in read_trials(store, "killed") if t.finished}
        assert finished.items() <= now.items(), "a finished trial was lost or run again"
        finished = now
    trials, _ = sweep(folder, "killed", settings)
    check_store(store, "killed", trials, sweep(folder, "undisturbed", settings)[0])
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with workplace() as folder:
        settings = {
            "model.name": random_model(folder, "tiny"),
            "data.train": pairs(folder / "data.jsonl", 80),
            "adapter.dropout": 0.1,
            "train.steps": 16,
            "train.batch_size": 4,
            "execution.save_every": "0.1s",
            "space.seed": list(range(3 * arguments.kills)),
        }
        later = random.Random(arguments.seed).choices(["starting", "sweep", "worker"], [1, 3, 2], k=arguments.kills)
        made = survive(folder, GRID | settings, (["starting"] * 4 + later)[: arguments.kills], arguments.seed)
    print(f"{len(made)} kills ({dict(Counter(made))}): every trial ended once, with its undisturbed loss")


if __name__ == "__main__":
    main()
