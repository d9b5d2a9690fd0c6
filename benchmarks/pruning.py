"""A 16-trial sweep of SmolLM2 with the default pruner, against the same sweep with none."""

import argparse
import time
from pathlib import Path
from statistics import median

from benchmarks.materials import SMOL, header, row, spans, sweep, workplace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file of the E2E data set, with the columns mr and ref")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--eval-every", type=int, default=3)
    arguments = parser.parse_args()
    settings = {
        "model.name": SMOL,
        "data.train": str(arguments.data.resolve()),
        "data.prompt": "Describe: {mr}",
        "data.response": "{ref}",
        "data.max_eval_examples": 8,
        "train.steps": arguments.steps,
        "train.batch_size": 4,
        "train.eval_every": arguments.eval_every,
        "space.optimizer.lr": {"low": 2e-5, "high": 1e-2, "log": True},
        "space.adapter.rank": [4, 16],
        "space.adapter.targets": [["q_proj", "v_proj"], "all"],
        "search.trials": 16,
        "search.sampler": "random",  # so that both sweeps are offered the same trials
    }
    header("Pruner", "Time", "Steps", "Complete trials", "Best eval_loss", "Until the best has ended")
    for pruner in ("auto", "none"):
        with workplace() as folder:
            began = time.time()
            trials, seconds = sweep(folder, pruner, settings | {"search.pruner": pruner})
            ends = [end - began for _, end in spans(folder, pruner, trials)]
        complete = [(t.metrics["eval_loss"], ends[t.number]) for t in trials if t.state == "complete"]
        best, found = min(complete)
        steps = sum(trial.metrics.get("steps", 0) for trial in trials)
        row(pruner, f"{seconds:.0f} s", f"{steps:.0f}", len(complete), f"{best:.4f}", f"{found:.0f} s")
    warm = [trial for trial in trials[1:] if trial.state == "complete"]
    outside = median(
        ends[t.number] - ends[t.number - 1] - t.metrics["train_seconds"] - t.metrics["eval_seconds"] for t in warm
    )
    print(f"\nOutside training and evaluation, the median warm trial took {outside:.2f} s")


if __name__ == "__main__":
    main()
