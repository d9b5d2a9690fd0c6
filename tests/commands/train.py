"""An ordinary Trainer script that knows nothing of finesweep. Its own options make it fail in chosen ways."""

import os
import sys
import time
from dataclasses import dataclass

os.environ["HF_HUB_OFFLINE"] = "1"  # on some processors, importing bitsandbytes asks the Hub for a kernel

import peft
import torch
import transformers


@dataclass
class Options:
    model: str
    lora_r: int = 4
    unused: int = 0
    sleep: float = 0.0
    fault: str = ""
    note: str = ""


options, args = transformers.HfArgumentParser([Options, transformers.TrainingArguments]).parse_args_into_dataclasses()
print("token", args.hub_token, os.environ.get("MY_SECRET"))
transformers.set_seed(args.seed)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
model = peft.get_peft_model(model, peft.LoraConfig(r=options.lora_r, lora_dropout=0.1, task_type="CAUSAL_LM"))
rows = [{"input_ids": (ids := [10 + (n + at) % 7 for at in range(12)]), "labels": ids} for n in range(40)]


class Faults(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        time.sleep(options.sleep)
        if state.global_step != 3:
            return
        if options.fault == "nan":
            with torch.no_grad():
                next(weight for weight in model.parameters() if weight.requires_grad).fill_(float("nan"))
        elif options.fault == "exit":
            sys.exit(0)
        elif options.fault == "stuck" and args.process_index == 1:
            time.sleep(3600)


trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:8], callbacks=[Faults()])
trainer.train()
trainer.save_model("my-own-output")
