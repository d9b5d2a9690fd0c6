"""Checkpoints that are quantized, incomplete or not models at all, and tokenizers that have outgrown theirs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.errors import InputError
from engine.failures.modes import TrialError
from engine.model.libraries import bitsandbytes, transformers
from engine.model.loading import DTYPES, load_model_info
from engine.model.tiny import byte_tokenizer
from tests.engine import plain
from tests.engine.families import save_family, save_quantized

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def change(file, **values):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values))


def model_info(folder, settings=()):
    return load_model_info(plain.config_for(folder, settings).model)


@pytest.mark.parametrize(("kind", "precision"), [("nf4", "fp32"), ("nf4", "fp16"), ("int8", "fp32")])
def test_a_quantized_checkpoint_follows_the_precision(kind, precision, tmp_path):
    save_quantized(tmp_path, kind)
    config = plain.config_for(tmp_path, {"model.precision": precision})
    base = plain.load_base(config)
    assert plain.own_gradient(base, config).isfinite().all()
    types = {m.compute_dtype for m in base.model.modules() if isinstance(m, bitsandbytes.nn.Linear4bit)}
    assert types | {p.dtype for p in base.model.parameters() if p.is_floating_point()} == {DTYPES[precision]}


def test_an_fp8_checkpoint_trains_as_its_expanded_weights_do(folder, tmp_path):
    stored, expanded = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        stored[name] = expanded[name] = weight.bfloat16()
        if "_proj" in name:
            stored[name] = (weight * 256).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = torch.full((len(weight) // 32, weight.shape[1] // 32), 1 / 256)
            expanded[name] = stored[name].float() / 256
    other = shutil.copytree(folder, tmp_path / "expanded")
    save_file(expanded, other / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    change(
        folder / "config.json",
        dtype="bfloat16",
        quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]},
    )
    ours, theirs = (plain.config_for(folder, {"model.quantization": "nf4"}), plain.config_for(other))
    base = plain.load_base(ours)
    assert (base.model_info.facts.expanded, base.model_info.facts.quantization(ours)) == ("fp8", "none")
    torch.testing.assert_close(plain.own_gradient(base, ours), plain.own_gradient(plain.load_base(theirs), theirs))


def test_an_mxfp4_checkpoint_is_expanded_to_the_precision(tmp_path):
    save_family(tmp_path, "gpt_oss")
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    change(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    config = plain.config_for(tmp_path, {"adapter.targets": ["all", "experts"]})
    base = plain.load_base(config)
    assert {parameter.dtype for parameter in base.model.parameters()} == {torch.float32}
    assert plain.own_gradient(base, config).count_nonzero()


@pytest.mark.parametrize(
    "settings", [{"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4}, {"group_size": 64, "bits": 4}]
)
def test_a_format_that_cannot_train_is_refused_without_its_weights(settings, folder):
    (folder / "model.safetensors").unlink()
    change(folder / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=r"is quantized with .* original, unquantized checkpoint"):
        model_info(folder)


@pytest.mark.parametrize(
    ("file", "advice"),
    [("model.gguf", "GGUF files"), ("adapter_config.json", "set model.name to org/base, and adapter.init_from")],
)
def test_a_repository_with_no_config_is_explained(file, advice, tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--org--name"
    snapshot, absent = repository / "snapshots" / commit, repository / ".no_exist" / commit
    for made in (snapshot, absent):
        made.mkdir(parents=True)
    (snapshot / file).write_text('{"base_model_name_or_path": "org/base"}')
    for name in {"config.json", "adapter_config.json"} - {file}:
        (absent / name).touch()  # how the Hub's cache remembers an answer of 404
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("org/name", snapshot):
        with pytest.raises(InputError, match=f"has no config.json.*{advice}"):
            model_info(name, {"model.revision": commit})


def test_a_checkpoint_without_an_output_layer_is_not_given_a_random_one(folder):
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder.parent / "headless")
    byte_tokenizer().save_pretrained(folder.parent / "headless")
    with pytest.raises(TrialError, match=r"lm_head\.weight"):
        plain.load_base(plain.config_for(folder.parent / "headless"))


def test_a_model_that_stops_on_its_end_of_turn_needs_no_tokens(tiny):
    assert model_info(tiny).facts.tokens.untrained == ()


def test_a_base_model_is_noticed(folder):
    for name in ("config.json", "generation_config.json"):
        change(folder / name, eos_token_id=0)
    change(folder / "tokenizer_config.json", eos_token="<begin>")
    assert model_info(folder).facts.tokens.untrained == ("<turn>", "<end>")
    change(folder / "generation_config.json", eos_token_id=[0, 1])  # as Gemma's and Phi's chat models have it
    assert model_info(folder).facts.tokens.untrained == ()


def test_a_borrowed_templates_markers_are_noticed_and_added(tiny):
    borrowed = {"model.chat_template": CHATML}
    markers = model_info(tiny, borrowed).facts.tokens.untrained
    assert markers == ("<|im_start|>", "<|im_end|>")
    found = model_info(tiny, borrowed | {"adapter.train_tokens": [*markers, "<city>", "a"]})
    assert found.facts.tokens.added == (*markers, "<city>")
    assert found.chat.end_of_turn == "<|im_end|>"
    tokenizer = found.chat.tokenizer
    assert tokenizer.decode(tokenizer.encode("<city>a<|im_end|>"), skip_special_tokens=True) == "<city>a"


def test_rows_between_the_checkpoints_and_a_trained_tokens_are_trained_too(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<new{n}>" for n in range(8)])
    tokenizer.save_pretrained(folder)
    config = plain.config_for(folder, {"adapter.train_tokens": ["<new7>"]})
    base = plain.load_base(config)
    assert base.model_info.facts.tokens.trained_rows(config.adapter) == [264, 265, 266]
    table = base.model.get_input_embeddings().weight
    torch.testing.assert_close(table[264:], table[:264].mean(0).expand(3, -1))


def test_new_rows_that_an_adapter_could_not_hold_are_refused(tmp_path):
    save_family(tmp_path, "gemma4_text")
    with pytest.raises(InputError, match="embed_tokens_per_layer"):
        model_info(tmp_path, {"adapter.train_tokens": [f"<new{n}>" for n in range(7)]})
