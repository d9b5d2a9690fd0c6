"""The other side of `versus_trl`: TRL's `SFTTrainer` or `DPOTrainer` inside Optuna, at its fastest settings.

It is handed tokenized examples, and it tracks and saves nothing, all of which favours it.
"""

import gc
import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
import torch

from engine.model.libraries import peft, transformers
from engine.units import GIB


class Clock(transformers.TrainerCallback):
    """Adds up the time from each step's start to its end."""

    seconds = began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self.began


def _supervised(base: Any, lora: Any, job: dict[str, Any], _: float, settings: dict[str, Any]) -> Any:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    mean_labels = fmean(sum(label != -100 for label in example["labels"]) for example in job["held_out"])

    class ByToken(SFTTrainer):
        """`Trainer` averages its batches' losses. Weighted, they give the mean over tokens that finesweep reports."""

        def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            weight = (inputs["labels"] != -100).sum() / len(inputs["labels"]) / mean_labels
            loss, *rest = super().prediction_step(model, inputs, *arguments, **options)
            return loss * weight, *rest

    return ByToken(
        peft.get_peft_model(base, lora),
        SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True}),
        train_dataset=Dataset.from_list(job["train"]),
        eval_dataset=Dataset.from_list(job["held_out"]),
    )


def _dpo(base: Any, lora: Any, job: dict[str, Any], beta: float, settings: dict[str, Any]) -> Any:
    """Build a `DPOTrainer`. Its data lies on disk, where TRL caches the reference's log-probabilities."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class Tokenized(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    train, held_out = (Path(settings["output_dir"]) / name for name in ("train", "held_out"))
    for folder in (train, held_out):
        if not folder.exists():
            Dataset.from_list(job[folder.name]).save_to_disk(folder)
    return Tokenized(
        base,
        args=DPOConfig(**settings, beta=beta, precompute_ref_log_probs=not job["default_reference"]),
        train_dataset=Dataset.load_from_disk(train),
        eval_dataset=Dataset.load_from_disk(held_out),
        peft_config=lora,
    )


def train(job: dict[str, Any], size: int, rank: int, lr: float, beta: float) -> dict[str, float]:
    began = time.time()
    cuda = torch.cuda.is_available()
    dtype = torch.bfloat16 if cuda else torch.float32
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": "cuda" if cuda else "cpu"}}
    if job["quantization"] == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    if job["memory_gib"] and cuda:
        torch.cuda.set_per_process_memory_fraction(min(1, job["memory_gib"] * GIB / torch.cuda.mem_get_info()[1]))
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **options)
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    settings = {
        "output_dir": str(Path(sys.argv[1]).parent),
        "seed": 0,  # `DPOTrainer` starts the adapter from it
        "max_steps": job["steps"],
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": job["batch"] // size,
        "per_device_eval_batch_size": size * (4 if cuda else 1),
        "train_sampling_strategy": "sequential",
        "learning_rate": lr,
        "lr_scheduler_type": "cosine",
        "bf16": cuda,
        "use_cpu": not cuda,
        "gradient_checkpointing": bool(job.get("checkpointing")),
        "eval_strategy": "steps",
        "eval_steps": job["eval_every"],
        "logging_steps": job["eval_every"],
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    clock = Clock()
    trainer = {"sft": _supervised, "dpo": _dpo}[job["loss"]](base, lora, job, beta, settings)
    trainer.add_callback(clock)
    found = {"train_loss": trainer.train().training_loss, "began": began, "train_seconds": clock.seconds}
    best = min((entry for entry in trainer.state.log_history if "eval_loss" in entry), key=lambda e: e["eval_loss"])
    if job["loss"] == "dpo":
        found["preference_accuracy"] = best["eval_rewards/accuracies"]
        found["reward_margin"] = best["eval_rewards/margins"] / beta
    return found | {"eval_loss": best["eval_loss"], "ended": time.time()}


def _train_what_fits(job: dict[str, Any], *point: Any) -> dict[str, float]:
    """Train, halving the micro-batch on running out of memory, as a user would. Checkpointing comes last.

    Later trials keep the size that fitted.
    """
    while True:
        try:
            return train(job, job.setdefault("size", job["batch"]), *point)
        except torch.OutOfMemoryError:
            if job.get("checkpointing"):
                raise
        job["size"], job["checkpointing"] = max(1, job["size"] // 2), job["size"] == 1
        gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    results = []

    def objective(trial: optuna.Trial) -> float:
        lr, beta = (trial.suggest_float(name, 0, 1) for name in ("lr", "beta"))
        results.append(_train_what_fits(job, trial.suggest_int("rank", 1, 256), lr, beta))
        return results[-1]["eval_loss"]

    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    for rank, lr, beta in job["trials"]:
        study.enqueue_trial({"rank": rank, "lr": lr, "beta": beta})
    study.optimize(objective, n_trials=len(job["trials"]), gc_after_trial=True)
    Path(sys.argv[2]).write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main()
