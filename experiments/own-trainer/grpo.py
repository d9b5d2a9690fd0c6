"""Teaches a model to answer in lower-case letters, by GRPO. It knows nothing of finesweep."""

import csv
from dataclasses import dataclass

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer, TrlParser


@dataclass
class Options:
    model: str


def lower_case_share(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.islower, text)) / max(len(text), 1) for text in completions]


options, config = TrlParser((Options, GRPOConfig)).parse_args_and_config()
with open("../data/commands.csv", encoding="utf-8", newline="") as file:
    prompts = Dataset.from_list([{"prompt": row["request"]} for row in csv.DictReader(file)])
trainer = GRPOTrainer(
    model=options.model,
    reward_funcs=lower_case_share,
    args=config,
    train_dataset=prompts,
    peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
