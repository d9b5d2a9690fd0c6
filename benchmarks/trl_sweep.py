"""The other side of `versus_trl`: TRL's `SFTTrainer` inside Optuna, at its fastest settings.

It is handed tokenized examples, and it tracks and saves nothing, all of which favours it.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import optuna
import torch

from engine.model.libraries import peft, transformers


class Clock(transformers.TrainerCallback):
    """Adds up the time from each step's start to its end."""

    seconds = began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self.began


def train(job: dict[str, Any], rank: int, lr: float) -> dict[str, float]:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    began, cuda = time.time(), torch.cuda.is_available()
    dtype = torch.bfloat16 if cuda else torch.float32
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": "cuda" if cuda else "cpu"}}
    if job["quantization"] == "nf4":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    base = transformers.AutoModelForCausalLM.from_pretrained(job["model"], **options)
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    settings = SFTConfig(
        output_dir=str(Path(sys.argv[1]).parent),
        max_steps=job["steps"],
        per_device_train_batch_size=job["batch"],
        per_device_eval_batch_size=job["batch"] * (4 if cuda else 1),
        train_sampling_strategy="sequential",
        learning_rate=lr,
        lr_scheduler_type="cosine",
        bf16=cuda,
        use_cpu=not cuda,
        gradient_checkpointing=False,
        eval_strategy="steps",
        eval_steps=job["eval_every"],
        logging_steps=job["eval_every"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    clock, held_out = Clock(), Dataset.from_list(job["held_out"])
    trainer = SFTTrainer(
        peft.get_peft_model(base, lora),
        settings,
        train_dataset=Dataset.from_list(job["train"]),
        eval_dataset=held_out,
        callbacks=[clock],
    )
    trainer.train()
    loss = min(entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    return {"eval_loss": loss, "began": began, "ended": time.time(), "train_seconds": clock.seconds}


def main() -> None:
    job, results = json.loads(Path(sys.argv[1]).read_bytes()), []

    def objective(trial: optuna.Trial) -> float:
        results.append(train(job, trial.suggest_int("rank", 1, 256), trial.suggest_float("lr", 0, 1)))
        return results[-1]["eval_loss"]

    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    for rank, lr in job["trials"]:
        study.enqueue_trial({"rank": rank, "lr": lr})
    study.optimize(objective, n_trials=len(job["trials"]), gc_after_trial=True)
    Path(sys.argv[2]).write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main()
