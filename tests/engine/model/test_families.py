"""Each family trains as plain `transformers` + `peft` would, and its adapter acts on the class that it names."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from engine.config import AdapterConfig
from engine.errors import InputError
from engine.evaluation.generation import generate_all, generate_stock
from engine.evaluation.scoring import score
from engine.facts import Device, Lengths
from engine.failures.modes import TrialError
from engine.model.adapters import adapted
from engine.model.libraries import peft, transformers
from engine.model.loading import load_model_info
from engine.model.saved_adapters import load_exactly, refit
from engine.planning import sizes
from engine.planning.applicability import unsupported
from engine.planning.plans import Planner
from engine.planning.predict import adapter_parameters
from engine.planning.workload import Workload
from engine.training.backward import Passes
from engine.training.self_check import check_plan
from tests.engine import plain
from tests.engine.families import FAMILIES, save_family
from tests.support import ROOT

pytestmark = pytest.mark.slow


LENGTHS = (37, 5, 22)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda kind: root / kind if (root / kind).exists() else save_family(root / kind, kind)


def named_class(folder):
    (name,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)


def fastest_and_leanest(config, base):
    lengths = Lengths(total=3, lengths=list(LENGTHS), floors=[2] * 3, plain=[False] * 3, trained_share=0.5, alike=20)
    ladder = Planner(Workload(config, base.model_info.facts, lengths, None), base.device).ladder()
    return ladder[0], ladder[-1]


def conform(folder, tmp_path, settings=()):
    """Returns the first plan that a trial would get, and the names of what it trains."""
    config = plain.config_for(folder, {"train.batch_size": 3} | dict(settings))
    base, examples = plain.load_base(config), plain.alike(plain.random_examples(LENGTHS))
    facts, plans = base.model_info.facts, fastest_and_leanest(config, base)
    tokens = list(facts.tokens.ids.values())
    examples[0].ids[-1 - len(tokens) : -1] = tokens
    untouched = {name: tensor.clone() for name, tensor in base.model.state_dict().items()}
    assert base.head.linear is not None, "the loss would be computed on the full logits"
    with adapted(base.model, facts, config, []) as adapter:
        assert len(adapter.weights) == adapter_parameters(config, facts)
        plain.stir(adapter)
        adapter.save(tmp_path / "adapter")
        stock = named_class(folder)
        if facts.vocabulary > facts.tokens.stored_rows:
            stock.resize_token_embeddings(facts.vocabulary)
        before = stock(**plain.padded(examples)).logits
        stock = peft.PeftModel.from_pretrained(stock, tmp_path / "adapter").eval()
        expected_loss, expected = plain.loss_and_gradient(stock, adapter, examples)
        assert plain.relative_error(stock(**plain.padded(examples)).logits, before) > 0.01
        assert all(part.any() for part in expected.split([p.numel() for p in adapter.parameters.values()]))
        assert peft.get_peft_model_state_dict(stock, save_embedding_layers=False).keys() == (
            peft.load_peft_weights(str(tmp_path / "adapter")).keys()
        )
        check_plan(base, adapter, plans[0], examples[0], None)
        for plan in plans:
            passes = Passes(base, adapter, plan)
            adapter.gradients.zero_()
            with sizes.small_pieces(16), passes.training():
                loss = passes.backward(examples).item()
            nats, tokens = score(adapter.model, base, plan, examples, lambda: None)
            assert (loss, nats / tokens) == pytest.approx((expected_loss, expected_loss), rel=1e-5), plan
            assert plain.relative_error(adapter.gradients, expected) < 2e-4, plan
        prompts = [tuple(example.ids[:length].tolist()) for example, length in zip(examples, (24, 5, 22), strict=True)]
        decode = partial(base.model_info.chat.tokenizer.decode, skip_special_tokens=True)
        theirs = [decode(plain.stock_answer(stock, prompt, 3, {1})) for prompt in prompts]
        assert generate_stock(adapter.model, base, prompts[1:2], 3) == theirs[1:2]
        ours = generate_all(adapter.model, base, plans[0], prompts, 3, lambda _: None)
        assert [ours[prompt][0] for prompt in prompts] == theirs
        assert base.answers_leanly == ({True: True} if plans[0].packed else {})
        names = [name.removeprefix(f"base_model.model.{facts.blocks}.") for name in adapter.parameters]
    torch.testing.assert_close(base.model.state_dict(), untouched, rtol=0, atol=0)
    return plans[0], names


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_conforms(kind, checkpoints, tmp_path):
    plan, names = conform(checkpoints(kind), tmp_path)
    assert plan.packed == plan.shared == FAMILIES[kind].packed
    assert all(name[0].isdigit() for name in names), "only the language model's blocks are adapted"
    assert not any(part in name for name in names for part in (".experts.", "router", ".gate.", "expert_gate"))


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_oss", "llama4"])
def test_routed_experts_train_when_asked(kind, checkpoints, tmp_path):
    _, names = conform(checkpoints(kind), tmp_path, {"adapter.targets": ["all", "experts"]})
    assert any(".experts." in name for name in names)
    assert any("attn" in name for name in names)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi", "gemma3"])  # apart, tied and scaled, biased, multimodal
def test_old_and_new_tokens_train(kind, checkpoints, tmp_path):
    tokens = ["<end>", *(f"<new{n}>" for n in range(7))]  # the first five get spare rows
    _, names = conform(checkpoints(kind), tmp_path, {"adapter.train_tokens": tokens})
    assert any("trainable_tokens" in name for name in names)


def test_blocks_that_share_their_keys_conform(tmp_path):
    shape = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    folder = save_family(tmp_path / "model", "gemma4_text", num_kv_shared_layers=2, **shape)
    conform(folder, tmp_path)
    config = plain.config_for(folder, {"model.quantization": "int8"})
    base = plain.load_base(config)
    torch.testing.assert_close(plain.own_gradient(base, config, "recompute"), plain.own_gradient(base, config))


def test_a_name_reaches_routed_experts_only_when_it_says_so(checkpoints):
    facts = load_model_info(plain.config_for(checkpoints("qwen2_moe")).model).facts

    def paths(targets):
        return {layer.path for layer in facts.targets(AdapterConfig(targets=targets))}

    assert paths(["down_proj"]) == {"mlp.shared_expert.down_proj"}
    assert paths(["experts.down_proj"]) == {"mlp.experts.down_proj"}
    assert paths("experts") == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert paths(["attention", "mlp"]) == paths("all")
    with pytest.raises(InputError, match=r"gate_up_proj matches no .* experts"):
        paths(["gate_up_proj"])


@pytest.mark.parametrize(
    ("kind", "settings", "refusal"),
    [
        ("qwen3_moe", {"adapter.targets": "experts", "adapter.dropout": 0.1}, "routed experts"),
        ("qwen3_moe", {"adapter.targets": "experts", "adapter.method": "dora"}, "routed experts"),
        ("qwen3_moe", {"adapter.dropout": 0.1}, None),
        ("lfm2", {"adapter.method": "prefix"}, "recurrent"),
        ("deepseek_v3", {"adapter.method": "prefix"}, "latent"),
        ("llama", {"adapter.method": "prefix", "adapter.train_tokens": ["<end>"]}, "no tokens"),
    ],
)
def test_what_peft_cannot_do_is_known_beforehand(kind, settings, refusal, checkpoints):
    config = plain.config_for(checkpoints(kind), settings)
    finding = unsupported(
        config, load_model_info(config.model).facts, Device(backend="cpu", name="", memory=1, host_memory=1)
    )
    assert refusal in finding.evidence if refusal else finding is None


@pytest.mark.parametrize("kind", ["qwen3_5", "llama4"])
def test_an_adapter_of_the_language_model_alone_is_renamed_to_fit(kind, checkpoints, tmp_path):
    """The first release trained these checkpoints through `AutoModelForCausalLM`."""
    folder, inputs = checkpoints(kind), plain.padded(plain.random_examples([20]))
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    alone = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), settings).eval()
    alone.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = alone(**inputs).logits
    with pytest.raises(TrialError, match="weights that this model does not use"), pytest.warns(UserWarning):
        load_exactly(named_class(folder), tmp_path)

    config = plain.config_for(folder, {"adapter.init_from": str(tmp_path)})
    base = plain.load_base(config)
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        torch.testing.assert_close(adapter.model(**inputs).logits, expected)
    refit(tmp_path, base.model_info.facts.blocks)
    torch.testing.assert_close(load_exactly(named_class(folder), tmp_path).eval()(**inputs).logits, expected)


def test_an_adapter_with_a_weight_missing_is_refused(checkpoints, tmp_path):
    peft.get_peft_model(named_class(checkpoints("llama")), peft.LoraConfig()).save_pretrained(tmp_path)
    weights = {key: value.clone() for key, value in peft.load_peft_weights(str(tmp_path)).items()}
    lost, _ = weights.popitem()
    save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.raises(TrialError, match=f"1 weights missing, such as {lost}"), pytest.warns(UserWarning):
        load_exactly(named_class(checkpoints("llama")), tmp_path)


def test_the_manual_lists_every_family():
    rows = re.findall(
        r"^\|[^|]*\|([^|]*)\| (packed|padded)", (ROOT / "docs/models.md").read_text(encoding="utf-8"), re.M
    )
    listed = {kind: plan == "packed" for kinds, plan in rows for kind in re.findall("`(.*?)`", kinds)}
    assert listed == {kind: family.packed for kind, family in FAMILIES.items()}
