"""200 tiny trials: do the worker's memory, or the time that a trial takes, grow?"""

from statistics import median

from benchmarks.materials import header, pairs, random_model, row, spans, sweep, workplace


def main() -> None:
    with workplace() as folder:
        settings = {
            "model.name": random_model(folder, "narrow"),
            "data.train": pairs(folder / "data.jsonl", 400),
            "data.max_eval_examples": 8,
            "train.steps": 4,
            "train.batch_size": 4,
            "space.optimizer.lr": {"low": 1e-4, "high": 1e-2, "log": True},
            "space.adapter.rank": [2, 4, 8],
            "space.seed": {"low": 0, "high": 10_000},  # new batches, and so new shapes for oneDNN to keep
            "search.sampler": "random",
            "search.trials": 200,
            "search.pruner": "none",
        }
        trials, _ = sweep(folder, "endurance", settings)
        ends = [end for _, end in spans(folder, "endurance", trials)]
    print(f"The plan: {trials[-1].attempts[-1].plan}\n")
    header("Trials", "Median time from one to the next", "Median peak of the worker")
    for first in range(0, len(trials), 40):
        numbers = range(max(first, 1), first + 40)
        peak = median(trials[number].metrics["peak_memory_gib"] for number in numbers)
        row(
            f"{first} to {first + 39}",
            f"{median(ends[n] - ends[n - 1] for n in numbers):.2f} s",
            f"{peak * 1024:.0f} MiB",
        )


if __name__ == "__main__":
    main()
