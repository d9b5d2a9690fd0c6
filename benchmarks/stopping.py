"""Whether a base model learns to end its answers, with and without `adapter.train_tokens`."""

import json
from pathlib import Path

import finesweep
from benchmarks.materials import SMOL, header, row, workplace, write_spec
from engine.model.libraries import peft, transformers

_BASE = "HuggingFaceTB/SmolLM2-135M"
_SETTINGS = {
    "model.name": _BASE,
    "model.chat_template": SMOL,
    "data.train": str(Path(__file__).parent.parent / "experiments/data/commands.csv"),
    "data.eval": 0.2,
    "data.system": "Give the shell command.",
    "data.prompt": "{request}",
    "data.response": "{command}",
    "optimizer.lr": 1e-3,
    "train.steps": 24,
    "train.batch_size": 4,
    "train.eval_every": 24,
    "space.adapter.train_tokens": [[], ["<|im_start|>", "<|im_end|>"]],
    "search.sampler": "grid",
    "search.pruner": "none",
}


def _answers(export: Path, held_out: Path) -> list[str]:
    """Return the answers: greedy, with stock libraries and the export's own stops."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    base = transformers.AutoModelForCausalLM.from_pretrained(_BASE, dtype="float32")
    prompts = [json.loads(line)["messages"][:-1] for line in held_out.read_text(encoding="utf-8").splitlines()]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = transformers.GenerationConfig.from_pretrained(export, max_new_tokens=24, pad_token_id=0)
    output = peft.PeftModel.from_pretrained(base, export).generate(**inputs, generation_config=settings)
    return [
        text.replace(tokenizer.eos_token, "")
        for text in tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :])
    ]


def main() -> None:
    with workplace() as folder:
        store = folder / "mlruns"
        found = []
        for trial in finesweep.run(write_spec(folder, "stopping", _SETTINGS), store):
            finesweep.export("stopping", out := folder / str(trial["number"]), store, trial=trial["number"])
            found.append((trial, _answers(out, next(store.rglob("held_out.jsonl")))))
    header("adapter.train_tokens", "eval_loss", "Answers that end", "First answer")
    for trial, answers in found:
        ended = f"{sum(answer.endswith('<|im_end|>') for answer in answers)} of {len(answers)}"
        row(
            str(trial["params"]["adapter.train_tokens"]),
            f"{trial['metrics']['eval_loss']:.3f}",
            ended,
            repr(answers[0]),
        )


if __name__ == "__main__":
    main()
