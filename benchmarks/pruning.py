"""A real 16-trial sweep that pauses at rungs, against the same trials unpruned. Start-up is part of both times."""

import argparse
from pathlib import Path

from benchmarks.materials import E2E, header, row, spans, sweep, workplace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file of the E2E data set, with the columns mr and ref")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--held-out", type=int, default=4)
    arguments = parser.parse_args()
    settings = {
        "model.name": arguments.model,
        "data.train": str(arguments.data.resolve()),
        **E2E,
        "data.max_train_examples": 2 * arguments.steps,
        "data.max_eval_examples": arguments.held_out,
        "adapter.alpha": 32,
        "train.steps": arguments.steps,
        "train.batch_size": 2,
        "space.optimizer.lr": {"low": 1e-4, "high": 1e-2, "log": True},
        "space.adapter.rank": [4, 16],
        "search.trials": 16,
        "search.sampler": "random",  # so that both sweeps are offered the same trials
    }
    header("Pruner", "Time", "From the first trial on", "Steps", "Complete trials", "Best `eval_loss`")
    times = []
    for pruner in ("auto", "none"):
        with workplace() as folder:
            trials, seconds = sweep(folder, pruner, settings | {"search.pruner": pruner})
            starts, ends = zip(*spans(folder, pruner, trials), strict=True)
        losses = [trial.metrics["eval_loss"] for trial in trials if trial.state == "complete"]
        steps = sum(trial.metrics.get("steps", 0) for trial in trials)
        times.append((seconds, max(ends) - min(starts)))
        row(f"`{pruner}`", *(f"{time:.0f} s" for time in times[-1]), f"{steps:.0f}", len(losses), f"{min(losses):.4f}")
    whole, trials_alone = (unpruned / paused for paused, unpruned in zip(*times, strict=True))
    print(f"\n{whole:.2f} times as fast in all, and {trials_alone:.2f} times from the first trial on")


if __name__ == "__main__":
    main()
