"""A TRL script that trains on prompts and answers of its own. `--form` says how they are batched."""

import json
import os
from dataclasses import dataclass

os.environ["HF_HUB_OFFLINE"] = "1"  # on some processors, importing bitsandbytes asks the Hub for a kernel

import datasets
import peft
import transformers
import trl


@dataclass
class Options:
    model: str
    form: str = "padded"


options, args = transformers.HfArgumentParser([Options, trl.SFTConfig]).parse_args_into_dataclasses()
transformers.set_seed(args.seed)
rows = [{"prompt": f"{n} {'xy'[n % 2]}=", "completion": "ab"[n % 2], "number": n} for n in range(60)]
if options.form == "text":
    rows = [{"text": row["prompt"] + row["completion"]} for row in rows]
args.padding_free = args.eval_packing = options.form == "packed"
args.max_length = 32
trainer = trl.SFTTrainer(
    options.model,
    args,
    train_dataset=datasets.Dataset.from_list(rows[:48]),
    eval_dataset=datasets.Dataset.from_list(rows[48:]),
    peft_config=peft.LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear", modules_to_save=["lm_head"]),
)
trainer.train()
trainer.save_model()
print("losses:", json.dumps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
