"""The yardstick: `transformers` and `peft` as anyone would call them."""

import numpy as np
import torch

from engine.config import TrialConfig, nest
from engine.data.cutting import ANSWER, CONTEXT, Example
from engine.model.adapters import adapted
from engine.model.base import Base
from engine.model.libraries import peft, transformers
from engine.model.loading import load_model_info, load_weights
from engine.protocol import Plan
from engine.runtime import hardware
from engine.training.backward import Passes

BASE = TrialConfig.model_validate({"model": {"name": "m", "precision": "fp32"}, "data": {"train": "d.csv"}})


def config_for(folder, settings=()):
    given = {"model.name": str(folder), "model.precision": "fp32", "data.train": "unused"}
    return TrialConfig.model_validate(nest(given | dict(settings)))


def load_base(config, device="cpu"):
    device, model_info = hardware.choose(device)[0], load_model_info(config.model)
    return Base(load_weights(config.model, model_info.facts, [device]), model_info, hardware.describe(device))


def random_examples(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [
        Example(random.integers(3, 259, n), np.where(np.arange(n) < random.integers(1, n), CONTEXT, ANSWER))
        for n in lengths
    ]


def alike(examples):
    """They now all begin the same, and some go on alike for longer, into their answers too."""
    longest = max(examples, key=len).ids.copy()
    for at, example in enumerate(examples):
        common = min(len(example) - 1, (20, 3, 20, 30, 7)[at % 5])
        example.ids[:common] = longest[:common]
    return examples


def stock_answer(model, prompt, most, stops):
    """Alone, and with no cache."""
    ids = list(prompt)
    with torch.no_grad():
        while len(ids) < len(prompt) + most:
            token = int(
                model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits[0, -1].argmax()
            )
            if token in stops:
                break
            ids.append(token)
    return ids[len(prompt) :]


def stir(adapter):
    """A fresh LoRA has B = 0, and so no gradient for A."""
    noise = torch.randn(len(adapter.weights), generator=torch.Generator().manual_seed(1))
    adapter.weights += (0.05 * noise).to(adapter.weights)
    adapter.spread()


def own_gradient(base, config, checkpointing="none", plan=None):
    plan = plan or Plan(micro_batch_size=2, packed=base.model_info.facts.packable, checkpointing=checkpointing)
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        stir(adapter)
        passes = Passes(base, adapter, plan)
        with passes.training():
            passes.backward(random_examples([9, 14]))
        return adapter.gradients.clone()


def padded(examples, device="cpu"):
    def rows(values, filler):
        tensors = [torch.as_tensor(row).long() for row in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler).to(device)

    return {
        "input_ids": rows([e.ids for e in examples], 1),
        "attention_mask": rows([np.ones(len(e)) for e in examples], 0),
        "labels": rows([np.where(e.kinds >= ANSWER, e.ids, -100) for e in examples], -100),
    }


def stock_model(folder, adapter_folder, **options):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, **{"dtype": torch.float32} | options)
    for layer in base.modules():
        layer.support_avx512bf16_for_cpu = False
    return peft.PeftModel.from_pretrained(base, adapter_folder).eval()


def loss_and_gradient(model, adapter, examples):
    """The gradient is laid out as the adapter's own."""
    theirs = [model.get_parameter(name).requires_grad_() for name in adapter.parameters]
    loss = model(**padded(examples, model.device)).loss
    return loss.item(), torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, theirs)])


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()
