"""A script from a notebook: it takes no arguments, and its values are written in it. It runs beside `model`."""

import inspect

import peft
import transformers

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained("model")
model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM"))


def rows(count):
    sequences = ([10 + (n + at) % 7 for at in range(12)] for n in range(count))
    return [{"input_ids": tokens, "labels": tokens} for tokens in sequences]


assert "eval_strategy" in inspect.signature(transformers.TrainingArguments).parameters
args = transformers.TrainingArguments(
    "outputs", learning_rate=0.01, max_steps=4, per_device_train_batch_size=4, use_cpu=True, report_to=[]
)
trainer = transformers.Trainer(model, args, train_dataset=rows(16), eval_dataset=rows(4), processing_class=tokenizer)
trainer.train()
model.save_pretrained("lora_model")
print("the held-out loss:", trainer.evaluate()["eval_loss"])
