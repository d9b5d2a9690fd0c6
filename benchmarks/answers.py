"""Generating answers behind a 200-word instruction, here and with the code of an earlier commit."""

import argparse
import csv
import subprocess
from pathlib import Path

from benchmarks.materials import E2E, INSTRUCTION, SMOL, header, row, sweep, workplace
from orchestrator.store.store import Store
from orchestrator.store.trial_files import ANSWERS, TrialFiles, read_answers


def _one_row_a_prompt(data: Path, path: Path) -> Path:
    """The data set repeats each prompt, and a prompt is answered only once."""
    with data.open(encoding="utf-8", newline="") as source, path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("mr", "ref"), *{one["mr"]: one["ref"] for one in csv.DictReader(source)}.items()])
    return path


def _answer(folder: Path, data: Path, count: int, code: Path | None) -> tuple[float, float, list[str]]:
    """The seconds of the whole process, and of what follows the trial's one evaluation."""
    settings = E2E | {
        "model.name": SMOL,
        "data.train": str(data),
        "data.eval": 0.3,
        "data.system": INSTRUCTION,
        "data.max_eval_examples": count,
        "generation.examples": count,
        "train.steps": 1,
        "train.batch_size": 8,
    }
    folder.mkdir()
    (trial,), seconds = sweep(folder, "answers", settings, code)
    files = TrialFiles(Store(folder / "mlruns").trial("answers", trial.number))
    events = [event for event, _ in files.journal.events()]
    scored = next(event for event in events if event.step and "eval_loss" in event.metrics)
    ended = next(event for event in events if event.status == "FINISHED")
    return seconds, (ended.time - scored.time) / 1000, [one.answer for one in read_answers(files.artifacts / ANSWERS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file of the E2E data set, with the columns mr and ref")
    parser.add_argument("--commit", default="63b27ac")
    parser.add_argument("--answers", type=int, default=64)
    arguments = parser.parse_args()
    with workplace() as folder:
        (earlier := folder / "code").mkdir()
        archive = subprocess.run(["git", "archive", arguments.commit], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        data = _one_row_a_prompt(arguments.data, folder / "data.csv")
        (*now, ours), (*before, theirs) = (
            _answer(folder / name, data, arguments.answers, code) for name, code in (("now", None), ("before", earlier))
        )
    header("", "Now", arguments.commit, "Ratio")
    for what, own, their in zip(("The whole process", "Answering alone"), now, before, strict=True):
        row(what, f"{own:.1f} s", f"{their:.1f} s", f"{their / own:.2f}×")
    print(f"\n{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} answers are the same")


if __name__ == "__main__":
    main()
