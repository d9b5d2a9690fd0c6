"""A third side of `versus_trl`: one `llamafactory-cli train` for each supervised trial, on a CPU.

It is handed tokenized examples, has checkpointing off and tracks nothing, all of which favours it.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks.materials import header, row, usage
from engine.units import GIB
from orchestrator.spec.writing import dump_yaml


def _save_examples(folder: Path, job: dict[str, Any]) -> None:
    import pyarrow
    from datasets import Dataset, DatasetDict

    parts = {"train": job["train"], "validation": job["held_out"]}
    rows = {name: [e | {"attention_mask": [1] * len(e["input_ids"])} for e in own] for name, own in parts.items()}
    DatasetDict({name: Dataset(pyarrow.Table.from_pylist(own)) for name, own in rows.items()}).save_to_disk(folder)


def save_in_fp32(folder: Path, model: str) -> None:
    """Copy the model, with a config that says fp32.

    LLaMA-Factory trains in the checkpoint's own precision, and most CPUs only emulate bf16, many times as slowly.
    """
    # The files are copied, since its transformers 4 cannot read a tokenizer or a config that 5 has saved.
    original = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    config = Path(shutil.copytree(original, folder)) / "config.json"
    in_fp32 = json.loads(config.read_bytes()) | {"torch_dtype": "float32", "dtype": "float32"}
    config.write_text(json.dumps(in_fp32), encoding="utf-8")


def _train(program: Path, folder: Path, job: dict[str, Any], rank: int, lr: float) -> dict[str, float]:
    output = folder / f"llamafactory-{rank}-{lr}"
    settings = {
        "model_name_or_path": str(folder / "fp32"),
        "stage": "sft",
        "do_train": True,
        "do_eval": True,
        "finetuning_type": "lora",
        "lora_target": "all",
        "lora_rank": rank,
        "lora_alpha": 2 * rank,
        "template": "empty",
        "dataset": "train",
        "eval_dataset": "validation",
        "tokenized_path": str(folder / "tokenized"),
        "disable_shuffling": True,
        "disable_gradient_checkpointing": True,
        "output_dir": str(output),
        "seed": 0,
        "use_cpu": True,
        "max_steps": job["steps"],
        "per_device_train_batch_size": job["batch"],
        "per_device_eval_batch_size": job["batch"],
        "learning_rate": lr,
        "lr_scheduler_type": "cosine",
        "save_strategy": "no",
        "report_to": "none",
    }
    (folder / "llamafactory.yaml").write_text(dump_yaml(settings), encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [str(program.absolute()), "train", "llamafactory.yaml"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return dict(json.loads((output / "all_results.json").read_bytes()))


def compare(program: Path, folder: Path, job: dict[str, Any], our_seconds: float) -> None:
    _save_examples(folder / "tokenized", job)
    save_in_fp32(folder / "fp32", job["model"])
    began = time.perf_counter()
    with usage() as used:
        results = [_train(program, folder, job, rank, lr) for rank, lr, _ in job["trials"]]
    seconds = time.perf_counter() - began
    print(f"\nLLaMA-Factory: {seconds:.1f} s, {seconds / our_seconds:.2f}×; {used.peak_bytes / GIB:.2f} GiB of RAM\n")
    header("Rank", "Learning rate", "Its train_loss", "Its eval_loss", "Its training steps")
    for (rank, lr, _), found in zip(job["trials"], results, strict=True):
        row(rank, lr, f"{found['train_loss']:.4f}", f"{found['eval_loss']:.4f}", f"{found['train_runtime']:.1f} s")
