"""A plan's self-check passes correct code and catches planted faults, in every precision."""

import pytest
import torch

from engine.failures.modes import FastPathError, TrialError
from engine.model import attention, patches
from engine.model.adapters import adapted
from engine.protocol import Plan
from engine.training import self_check
from engine.training.backward import Passes
from engine.training.self_check import check_plan
from tests.engine import plain
from tests.engine.families import save_family

PACKED = Plan(micro_batch_size=2, packed=True)
TILED = Plan(micro_batch_size=1, packed=True, checkpointing="offload")
DEEP = {"num_hidden_layers": 4, "initializer_range": 0.1}  # deep and sharp enough for bf16's rounding to grow


def scaling_gradient(suffix, factor):
    """In the plan's passes only, the gradients of the tensors so named come out this many times their size."""

    def plant(patch):
        stock = Passes.backward

        def backward(self, *arguments):
            loss = stock(self, *arguments)
            for name, parameter in self._adapter.parameters.items():
                if name.endswith(f"{suffix}.default.weight"):
                    parameter.grad *= factor
            return loss

        patch.setattr(Passes, "backward", backward)

    return plant


def leaking_attention(patch):
    each = attention._each_example
    patch.setattr(
        attention, "_each_example", lambda q, k, v, own, keys, *rest: each(q, k, v, own[[0, -1]], keys[[0, -1]], *rest)
    )


def attention_to_the_future(patch):
    stock = attention.scaled_dot_product_attention
    patch.setattr(attention, "scaled_dot_product_attention", lambda *a, is_causal, **k: stock(*a, **k))


def tiles_with_no_gradient(patch):
    stock = patches._recompute

    def recompute(forward, reentrant, x, *arguments, **options):
        is_tile = type(getattr(forward, "__self__", None)).__name__ == "LlamaMLP"
        return stock(forward, reentrant, x.detach() if is_tile else x, *arguments, **options)

    patch.setattr(patches, "_recompute", recompute)


FAULTS = {
    "no gradient for A": (scaling_gradient("lora_A", 0), PACKED),
    "no gradient for one A": (scaling_gradient("layers.1.self_attn.k_proj.lora_A", 0), PACKED),
    "half the gradient for B": (scaling_gradient("lora_B", 0.5), PACKED),
    "attention across examples": (leaking_attention, PACKED),
    "attention to the future": (attention_to_the_future, PACKED),
    "tiles with no gradient": (tiles_with_no_gradient, TILED),
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("deep"), "llama", **DEEP)


def check(base, config, plan, seed=0):
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        weights, random = adapter.weights.clone(), torch.get_rng_state()
        try:
            check_plan(base, adapter, plan, plain.random_examples([40], seed)[0], None)
        finally:
            assert torch.equal(adapter.weights, weights)
            assert torch.equal(torch.get_rng_state(), random)
            assert not adapter.gradients.any()


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
def test_planted_faults_are_caught(deep, precision):
    config = plain.config_for(deep, {"model.precision": precision})
    base = plain.load_base(config)
    for fault, (plant, plan) in FAULTS.items():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(FastPathError, match="differs from the plain path"):
            plant(patch)
            check(base, config, plan)
            pytest.fail(f"it passed with {fault}")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_correct_code_passes_in_bf16(family, tmp_path):
    folder = save_family(tmp_path, family, **DEEP)
    base = plain.load_base(plain.config_for(folder, {"model.precision": "bf16"}))
    for seed in range(4):
        base.checked_plans.clear()
        config = plain.config_for(folder, {"model.precision": "bf16", "seed": seed, "adapter.dropout": 0.1})
        check(base, config, (PACKED, TILED)[seed % 2], seed)
        assert base.checked_plans


def test_a_token_that_changes_its_expert_excuses_no_fault(tmp_path, monkeypatch):
    config = plain.config_for(save_family(tmp_path, "gpt_oss"), {"model.precision": "bf16", "seed": 1})
    scaling_gradient("lora_A", 0)(monkeypatch)
    with pytest.raises(TrialError, match="lora_A"):  # the first draw's rounding error is over 100%
        check(plain.load_base(config), config, Plan(micro_batch_size=2), seed=1)


def test_only_the_same_plan_on_the_same_layers_is_spared_the_check(tiny, monkeypatch):
    config = plain.config_for(tiny, {"adapter.targets": "mlp"})
    base = plain.load_base(config)
    check(base, config, PACKED)
    scaling_gradient("lora_A", 0)(monkeypatch)
    check(base, config.with_values({"adapter.rank": 3}), PACKED)
    for change in ({"checkpointing": "recompute"}, {"micro_batch_size": 1}, {"compile": "graphs"}):
        with pytest.raises(FastPathError, match="lora_A"):
            check(base, config, PACKED.model_copy(update=change))
    with pytest.raises(FastPathError, match="lora_A"):
        check(base, config.with_values({"adapter.targets": "attention"}), PACKED)


def test_a_fault_that_the_padded_plan_shares_fails_the_trial(tiny, monkeypatch):
    config = plain.config_for(tiny)
    tiles_with_no_gradient(monkeypatch)
    with pytest.raises(TrialError) as raised:
        check(plain.load_base(config), config, TILED.model_copy(update={"packed": False}))
    assert raised.value.finding.mode == "unsupported"
    assert "execution.checkpointing: none" in raised.value.finding.remedy


def test_a_gradient_of_zero_fails_however_much_the_other_tensors_round(deep, monkeypatch):
    """With int8 on CUDA, the least that is allowed and the rounding together come to more than the whole gradient."""
    monkeypatch.setattr(self_check, "_LEAST_ALLOWED", 0.9)
    monkeypatch.setattr(self_check, "_ROUNDINGS", 30)
    config = plain.config_for(deep, {"model.precision": "bf16"})
    base = plain.load_base(config)
    check(base, config, PACKED)
    base.checked_plans.clear()
    scaling_gradient("", 0)(monkeypatch)
    with pytest.raises(FastPathError, match="differs from the plain path"):
        check(base, config, PACKED)
