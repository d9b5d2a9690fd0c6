"""What one busy process costs a sweep on a CPU: `python -m benchmarks.contention [SHAPE [ROUNDS [SPIN_COUNT...]]]`.

Run it on a quiet Linux machine, with OMP_NUM_THREADS unset. It compares the worker's spin count with others.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import product
from statistics import median
from unittest import mock

from benchmarks.materials import header, pairs, random_model, row, sweep, workplace

_GNU_DEFAULT = "300000"


@contextmanager
def _busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main(shape: str = "135M", rounds: str = "3", *spin_counts: str) -> None:
    counts = [None, *(spin_counts or [_GNU_DEFAULT])]
    seconds: dict[tuple[str | None, bool], list[float]] = {case: [] for case in product(counts, (False, True))}
    with workplace() as folder:
        settings = {
            "model.name": random_model(folder, shape),
            "data.train": pairs(folder / "data.jsonl", 20),
            "data.eval": "none",
            "train.steps": 3,
            "train.batch_size": 2,
        }
        # In turns, so that a machine whose speed drifts treats all cases alike.
        for number, (_, (count, busy)) in enumerate(product(range(int(rounds)), seconds)):
            given = mock.patch.dict(os.environ, {"GOMP_SPINCOUNT": count} if count else {})
            with given, _busy_neighbour() if busy else nullcontext():
                (trial,), _ = sweep(folder, f"contention-{number}", settings)
            seconds[count, busy].append(trial.metrics["train_seconds"])
    header("GOMP_SPINCOUNT", "Training alone", "Beside a busy process", "Ratio")
    for count in counts:
        alone = median(seconds[count, False])
        beside = median(seconds[count, True])
        row(count or "The worker's", f"{alone:.1f} s", f"{beside:.1f} s", f"{beside / alone:.1f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
