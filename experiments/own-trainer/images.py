"""Teaches SmolVLM to name an image's colour in one word. It knows nothing of finesweep."""

from typing import Any

from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, HfArgumentParser, Trainer, TrainingArguments

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which colour is this?"}]}

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
arguments.remove_unused_columns = False
processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
prompt = processor.apply_chat_template([QUESTION], add_generation_prompt=True)


def collate(colours: list[str]) -> Any:
    images = [[Image.new("RGB", (64, 64), colour)] for colour in colours]
    texts = [f"{prompt} {colour}<end_of_utterance>" for colour in colours]
    batch = processor(text=texts, images=images, return_tensors="pt", padding=True)
    prompt_length = processor(text=[prompt], images=images[:1], return_tensors="pt")["input_ids"].shape[1]
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][:, :prompt_length] = -100
    return batch


model = AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")
model = get_peft_model(model, LoraConfig(target_modules=r".*text_model.*\.(q_proj|v_proj)"))
trainer = Trainer(
    model=model,
    args=arguments,
    data_collator=collate,
    train_dataset=["red", "green", "blue", "yellow"],
    eval_dataset=["orange", "purple"],
)
trainer.train()
trainer.save_model()
