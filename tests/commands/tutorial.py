"""A Trainer script with the habits of public tutorials. `--habits` names those that it follows."""

import json
import os
from dataclasses import dataclass

import peft
import torch
import transformers


@dataclass
class Options:
    model: str
    habits: str = ""
    max_length: int = 12


options, args = transformers.HfArgumentParser([Options, transformers.TrainingArguments]).parse_args_into_dataclasses()
habits = options.habits.split("+")
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
base = transformers.AutoModelForCausalLM.from_pretrained(options.model)
model = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))


def rows(stride, count):
    sequences = ([10 + (n + stride * at) % 7 for at in range(options.max_length)] for n in range(count))
    return [{"input_ids": tokens, "labels": tokens} for tokens in sequences]


class StopsEarly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 3


held_out = rows(1, 4)
if "own-rate" in habits:
    args.learning_rate = 0.01
    transformers.set_seed(os.getpid())
trainer = transformers.Trainer(
    model,
    args,
    train_dataset=rows(1, 16),
    eval_dataset={"news": held_out, "chat": rows(2, 4)} if "named-sets" in habits else held_out,
    processing_class=tokenizer,
    callbacks=[StopsEarly()] if "stops-early" in habits else [],
)
trainer.train()
if "second-trainer" in habits:
    again = transformers.TrainingArguments("stage-two", max_steps=3, learning_rate=0.05, use_cpu=True, report_to=[])
    transformers.Trainer(model, again, train_dataset=rows(3, 16)).train()
if "test-set" in habits:
    trainer.evaluate(rows(5, 4))
if "saves" in habits:
    model.save_pretrained("lora_model")
    tokenizer.save_pretrained("lora_model")
    fresh = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model = peft.PeftModel.from_pretrained(fresh, "lora_model")
    transformers.AutoTokenizer.from_pretrained("./lora_model")
if "uploads" in habits:
    model.push_to_hub("someone/adapter")
    tokenizer.push_to_hub("someone/adapter")
    trainer.push_to_hub()

tokens = torch.tensor([row["input_ids"] for row in held_out])
print("the held-out loss:", json.dumps(model.eval()(input_ids=tokens, labels=tokens).loss.item()))
