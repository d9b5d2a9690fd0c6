"""Predicted against measured peak memory. Each row is a new process, so no earlier trial corrects its prediction."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.materials import GRID, forecast, header, one_sequence, pairs, random_model, row, sweep, workplace
from orchestrator.store.records import Trial

# Shape, quantization, tokens in an example, examples in a pass, checkpointing, and anything else.
Row = tuple[str, str, int, int, str, dict[str, Any]]
CPU: list[Row] = [
    ("30M", "none", 256, 4, "none", {}),
    ("30M", "none", 1024, 4, "none", {}),
    ("30M", "none", 1024, 4, "recompute", {}),
    ("30M", "none", 4096, 1, "offload", {}),
    ("30M", "none", 512, 4, "none", {"adapter.method": "dora"}),
    ("30M", "none", 512, 4, "none", {"adapter.method": "prefix"}),
    ("135M", "none", 128, 4, "none", {}),
    ("135M", "none", 512, 2, "none", {"adapter.targets": ["q_proj", "v_proj"]}),
    ("135M", "none", 1024, 1, "recompute", {"adapter.rank": 64}),
    ("135M", "none", 256, 2, "none", {"model.precision": "bf16"}),
    ("135M", "int8", 256, 2, "none", {}),
    ("135M", "nf4", 256, 2, "none", {}),
    ("135M", "nf4", 1024, 1, "recompute", {}),
    ("360M", "none", 256, 1, "none", {}),
    ("360M", "nf4", 256, 1, "none", {}),
]
CUDA: list[Row] = [
    ("135M", "none", 1024, 8, "none", {}),
    ("1B", "none", 256, 4, "none", {"execution.compile": "graphs"}),
    ("1B", "none", 2048, 4, "none", {}),
    ("1B", "int8", 2048, 2, "none", {}),
    ("1B", "nf4", 8192, 1, "recompute", {}),
    ("1B", "nf4", 32768, 1, "offload", {}),
    ("8B", "none", 1024, 2, "none", {}),
    ("8B", "nf4", 8192, 1, "recompute", {}),
]


def _figures(trial: Trial) -> tuple[str, ...]:
    if trial.failure:
        return "", f"{trial.failure.mode}: {trial.failure.evidence}", ""
    predicted = trial.metrics["predicted_memory_gib"]
    measured = trial.metrics["peak_memory_gib"]
    return f"{predicted:.2f}", f"{measured:.2f}", f"{predicted / measured - 1:+.0%}"


def table(folder: Path, rows: list[Row]) -> None:
    set_up = "Model", "Base", "Tokens a pass", "Checkpointing", "Other"
    header(*set_up, "Predicted GiB", "Measured GiB", "Error", "Time, of that predicted")
    for number, (shape, quantization, length, examples, checkpointing, others) in enumerate(rows):
        settings = {
            "model.name": random_model(folder, shape),
            "model.quantization": quantization,
            "data.train": pairs(folder / "data.jsonl", 8, (length // 4, length // 4), (length, length)),
            "data.eval": "none",
            "data.cutoff_len": length,
            "train.steps": 2,
            "train.batch_size": examples,
            "execution.checkpointing": checkpointing,
            "execution.compile": "none",
        }
        (trial,), _ = sweep(folder, f"row-{number}", settings | others)
        other = ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in others.items())
        slower = trial.metrics.get("train_seconds", 0) / forecast(folder, f"row-{number}")["time"]["trial_seconds"]
        row(shape, quantization, f"{examples} × {length:,}", checkpointing, other, *_figures(trial), f"{slower:.1f}×")


def repeats(folder: Path) -> None:
    """Print how well a measured peak repeats. Examples have one length, so trials of one LoRA rank need the same."""
    settings = GRID | {
        "model.name": random_model(folder, "135M"),
        "data.train": pairs(folder / "data.jsonl", 20, (32, 32), (128, 128)),
        "data.max_eval_examples": 2,
        "data.cutoff_len": 96,
        "train.steps": 2,
        "train.batch_size": 2,
        "space.seed": [0, 1, 2],
        "space.adapter.rank": [4, 64],
    }
    header("Objective", "Rank", "Each trial's peak, GiB", "Spread", "Training")
    for objective in ("eval_loss", "peak_memory_gib"):
        trials, _ = sweep(folder, objective, settings | {"search.objective": objective})
        for rank in (4, 64):
            own = [trial.metrics for trial in trials if trial.config.adapter.rank == rank]
            peaks = [one["peak_memory_gib"] for one in own]
            seconds = sum(one["train_seconds"] for one in own)
            each = ", ".join(f"{peak:.3f}" for peak in peaks)
            row(f"`{objective}`", rank, each, f"{max(peaks) / min(peaks) - 1:.1%}", f"{seconds:.1f} s")


def long_sequences(folder: Path, shape: str, lengths: list[int], others: dict[str, Any]) -> None:
    header("Tokens", "Plan", "Predicted GiB", "Measured GiB", "Error", "Step")
    for tokens in lengths:
        settings = one_sequence(folder, tokens) | others | {"model.name": random_model(folder, shape)}
        (trial,), _ = sweep(folder, f"long-{tokens}", settings)
        plan = trial.attempts[-1].plan if trial.attempts else ""
        row(f"{tokens:,}", plan, *_figures(trial), f"{trial.metrics.get('train_seconds', 0):.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cpu", "cpu-long", "cpu-repeats", "gpu", "gpu-long"])
    what = parser.parse_args().what
    with workplace() as folder:
        if what == "cpu-long":
            lengths = [2048, 4096, 8192, 16384, 20480]
            long_sequences(folder, "wide-vocabulary", lengths, {"limits.memory": "3GiB"})
        elif what == "cpu-repeats":
            repeats(folder)
        elif what == "gpu-long":
            long_sequences(folder, "8B", [102400], {"model.quantization": "nf4", "limits.memory": "22GiB"})
        else:
            table(folder, CPU if what == "cpu" else CUDA)


if __name__ == "__main__":
    main()
