"""Generating answers behind a 200-word instruction, with our engine and with `transformers`' `generate`."""

import argparse
import csv
import time
from pathlib import Path

import torch

from benchmarks.materials import E2E, INSTRUCTION, SMOL, header, row, sweep, workplace
from engine.model.libraries import peft, transformers
from engine.protocol import Answer
from orchestrator.store.store import Store
from orchestrator.store.trial_files import ANSWERS, TrialFiles, read_answers

_MAX_NEW_TOKENS = 64
_STOCK_BATCH = 16


def _one_row_a_prompt(data: Path, path: Path) -> Path:
    """The data set repeats each prompt, and a prompt is answered only once."""
    with data.open(encoding="utf-8", newline="") as source, path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("mr", "ref"), *{one["mr"]: one["ref"] for one in csv.DictReader(source)}.items()])
    return path


def _ours(folder: Path, data: Path, count: int) -> tuple[float, list[Answer], Path]:
    """Return the seconds of all that follows the trial's one evaluation, its answers, and its adapter."""
    settings = E2E | {
        "model.name": SMOL,
        "data.train": str(data),
        "data.eval": 0.3,
        "data.system": INSTRUCTION,
        "data.max_eval_examples": count,
        "generation.examples": count,
        "generation.max_new_tokens": _MAX_NEW_TOKENS,
        "train.steps": 1,
        "train.batch_size": 8,
    }
    (trial,), _ = sweep(folder, "answers", settings)
    files = TrialFiles(Store(folder / "mlruns").trial("answers", trial.number))
    events = [event for event, _ in files.journal.events()]
    scored = next(event for event in events if event.step and "eval_loss" in event.metrics)
    ended = next(event for event in events if event.status == "FINISHED")
    return (ended.time - scored.time) / 1000, read_answers(files.artifacts / ANSWERS), files.adapter


def _stock(adapter: Path, prompts: list[str]) -> tuple[float, list[str]]:
    """Return the seconds that `generate` takes in batches, loading aside, and its answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter).eval()
    chats = [[{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": prompt}] for prompt in prompts]
    answers = []
    began = time.perf_counter()
    for start in range(0, len(chats), _STOCK_BATCH):
        inputs = tokenizer.apply_chat_template(
            chats[start : start + _STOCK_BATCH], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
        answers += tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return time.perf_counter() - began, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file of the E2E data set, with the columns mr and ref")
    parser.add_argument("--answers", type=int, default=64)
    arguments = parser.parse_args()
    with workplace() as folder:
        data = _one_row_a_prompt(arguments.data, folder / "data.csv")
        our_seconds, ours, adapter = _ours(folder, data, arguments.answers)
        stock_seconds, theirs = _stock(adapter, [answer.prompt for answer in ours])
    header("finesweep", "`generate`", "Ratio")
    row(f"{our_seconds:.1f} s", f"{stock_seconds:.1f} s", f"{stock_seconds / our_seconds:.2f}×")
    same = sum(answer.answer == text for answer, text in zip(ours, theirs, strict=True))
    print(f"\n{same} of {len(ours)} answers are the same")


if __name__ == "__main__":
    main()
