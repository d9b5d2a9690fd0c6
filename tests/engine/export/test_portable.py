"""Exported files in transformers 4.57, which runs in a process of its own."""

import json
import os
import subprocess
import sys

import pytest
import torch

from engine.config import ModelConfig
from engine.export.portable import complete_model, complete_tokenizer, fold_rslora
from engine.model.libraries import peft, transformers
from tests.engine.families import auto_class, save_family
from tests.programs import TRANSFORMERS_4, needs_programs, save_sentencepiece_tokenizer

pytestmark = [pytest.mark.xdist_group("portable"), pytest.mark.e2e]


def _rope(kind="default", **more):
    return {"rope_type": kind, "rope_theta": 100.0} | more


_LLAMA3 = _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
_LONG = _rope("longrope", short_factor=[1.5] * 8, long_factor=[3.0] * 8)
_TWO_BASES = {"full_attention": _rope("linear", factor=4.0), "sliding_attention": _rope(rope_theta=7.0)}
ROPES = {
    "llama": _LLAMA3,
    "mistral": _rope(),
    "qwen2": _rope("yarn", factor=4.0, original_max_position_embeddings=8192),
    "qwen3": _rope(),
    "qwen3_moe": _rope(),
    "mixtral": _rope(),
    "gemma2": _rope(),
    "gemma3_text": _TWO_BASES,
    "gemma3": _TWO_BASES,
    "mistral3": _rope(),
    "granitemoehybrid": _rope(),
    "glm4": _rope(partial_rotary_factor=0.25),
    "phi3": _LONG,
    "gpt_neox": _rope(partial_rotary_factor=0.5),
}
CHAT = [{"role": "user", "content": " Count  to 12, é中."}]
IN_VERSION_4 = f"""
import json, sys, peft, torch, transformers
assert transformers.__version__.startswith("4.57.")
for folder, auto_class, adapter in json.loads(sys.argv[1]):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer.apply_chat_template({CHAT!r}, return_dict=True, return_tensors="pt")
        model = getattr(transformers, auto_class).from_pretrained(folder, attn_implementation="eager")
        model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
        found = dict(inputs, plain=tokenizer("a b")["input_ids"], logits=model(**inputs).logits.detach())
    except Exception as error:
        found = repr(error)
    torch.save(found, (adapter or folder) + "/found.pt")
"""


def _exported(base, kind, folder):
    """Returns the model and the tokenizer as this version loads them from the base."""
    model = auto_class(kind).from_pretrained(base, attn_implementation="eager")
    tokenizer, named = transformers.AutoTokenizer.from_pretrained(base), ModelConfig(name=str(base))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    complete_model(folder, named)
    complete_tokenizer(folder, tokenizer, named, True)
    return model, tokenizer


def _outcome(model, tokenizer):
    inputs = tokenizer.apply_chat_template(CHAT, return_tensors="pt")
    return dict(inputs, plain=tokenizer("a b")["input_ids"], logits=model(**inputs).logits.detach())


def _assert_same(found, wanted):
    assert isinstance(found, dict), found
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root, wanted = tmp_path_factory.mktemp("portable"), {}
    for kind, rope in ROPES.items():
        base = save_family(root / f"base-{kind}", kind, rope_parameters=json.loads(json.dumps(rope)))
        if kind == "llama":
            save_sentencepiece_tokenizer(save_family(base, kind, rope_parameters=rope, vocab_size=320))
        if kind == "qwen2":
            settings = json.loads((base / "tokenizer_config.json").read_text())
            settings |= {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<turn>"]}
            (base / "tokenizer_config.json").write_text(json.dumps(settings))
        model, tokenizer = _exported(base, kind, root / kind)
        wanted[kind] = _outcome(model, tokenizer)
        if kind == "llama":
            settings = peft.LoraConfig(r=8, lora_alpha=3, use_rslora=True, init_lora_weights=False)
            tuned = peft.get_peft_model(model, settings)
            tuned.save_pretrained(root / "rslora", save_embedding_layers=False)
            fold_rslora(root / "rslora")
            wanted["rslora"] = _outcome(tuned, tokenizer)
    return root, wanted


@pytest.fixture(scope="module")
def in_version_4(exports):
    root, wanted = exports
    jobs = [(str(root / kind), auto_class(kind).__name__, None) for kind in ROPES]
    jobs.append((str(root / "llama"), "AutoModelForCausalLM", str(root / "rslora")))
    env = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", IN_VERSION_4, json.dumps(jobs)], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return {name: torch.load(root / name / "found.pt") for name in wanted}


@needs_programs
@pytest.mark.parametrize("name", [*ROPES, "rslora"])
def test_transformers_4_gives_the_same_tokens_and_logits(exports, in_version_4, name):
    _assert_same(in_version_4[name], exports[1][name])


@pytest.mark.parametrize("kind", ROPES)
def test_the_added_keys_change_nothing_in_this_version(exports, kind):
    root, wanted = exports
    model = auto_class(kind).from_pretrained(root / kind, attn_implementation="eager")
    _assert_same(_outcome(model, transformers.AutoTokenizer.from_pretrained(root / kind)), wanted[kind])


def test_rslora_becomes_a_plain_alpha(exports):
    settings = json.loads((exports[0] / "rslora" / "adapter_config.json").read_text())
    assert not settings["use_rslora"]
    assert settings["lora_alpha"] / settings["r"] == pytest.approx(3 / 8**0.5)
