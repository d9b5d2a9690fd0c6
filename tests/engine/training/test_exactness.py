"""Every execution plan computes what plain `transformers` + `peft` computes."""

from types import SimpleNamespace

import pytest
import torch

from engine.evaluation.scoring import score
from engine.facts import Device
from engine.failures.modes import FastPathError
from engine.model import attention, head, matmul, patches
from engine.model.adapters import adapted
from engine.model.libraries import transformers
from engine.model.tiny import save_random_model
from engine.protocol import Plan
from engine.training.backward import Passes
from engine.training.self_check import check_plan
from tests.engine import plain
from tests.engine.families import SHARP, SMALL_FAMILIES

pytestmark = pytest.mark.slow

LENGTHS = (37, 5, 22, 50, 13)
PLANS = [
    *(Plan(micro_batch_size=size, packed=packed) for size in (1, 2, 3, 5) for packed in (True, False)),
    *(Plan(micro_batch_size=2, packed=p, checkpointing=c) for c in ("recompute", "offload") for p in (True, False)),
    *(Plan(micro_batch_size=size, packed=True, compile="graphs") for size in (2, 5)),
    *(
        Plan(micro_batch_size=5, pass_tokens=60, packed=p, shared=s)
        for p, s in ((True, True), (True, False), (False, False))
    ),
    *(Plan(micro_batch_size=5, packed=True, shared=True, checkpointing=c) for c in ("none", "recompute", "offload")),
    Plan(micro_batch_size=5, pass_tokens=64, packed=True, shared=True, compile="graphs"),
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Short examples then cross the edges of tiles, attention blocks and chunks of the loss."""
    monkeypatch.setattr(patches, "TILE_TOKENS", 16)
    monkeypatch.setattr(attention, "ATTENTION_BLOCK", 12)
    monkeypatch.setattr(head, "loss_rows", lambda *_: 7)


def compare(folder, tmp_path, plans, settings=(), tolerance=1e-4, **loading):
    config = plain.config_for(folder, settings)
    base, examples = plain.load_base(config), plain.alike(plain.random_examples(LENGTHS))
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        plain.stir(adapter)
        adapter.save(tmp_path / "adapter")
        stock = plain.stock_model(folder, tmp_path / "adapter", **loading)
        expected_loss, expected = plain.loss_and_gradient(stock, adapter, examples)
        assert expected.count_nonzero() > 0.5 * len(expected)
        for plan in plans:
            check_plan(base, adapter, plan, examples[0], None)
            passes = Passes(base, adapter, plan)
            adapter.gradients.zero_()
            with passes.training():
                loss = passes.backward(examples).item()
            nats, tokens = score(adapter.model, base, plan, examples, lambda: None)
            assert (loss, nats / tokens) == pytest.approx((expected_loss, expected_loss), rel=1e-5), plan
            assert plain.relative_error(adapter.gradients, expected) < tolerance, plan
    return base


@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_every_plan_matches_the_plain_path(family, tmp_path):
    base = compare(save_random_model(tmp_path / "model", family, **SHARP | SMALL_FAMILIES[family]), tmp_path, PLANS)
    assert base.model_info.facts.packable
    assert base.head.linear is not None, "the loss would be computed on the full logits"


@pytest.mark.parametrize(
    "settings",
    [{"adapter.method": "dora"}, {"adapter.rslora": True, "adapter.alpha": 3}, {"adapter.targets": ["v_proj"]}],
    ids=str,
)
def test_adapter_variants_match(settings, tiny, tmp_path):
    compare(tiny, tmp_path, PLANS[2:4] + PLANS[8:], settings)


def test_prefix_tuning_matches(tiny, tmp_path):
    compare(tiny, tmp_path, [p for p in PLANS[:8] if not p.packed], {"adapter.method": "prefix"})


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_a_four_bit_base_matches(kind, tiny, tmp_path):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)
    compare(tiny, tmp_path, PLANS, {"model.quantization": kind}, quantization_config=bits, device_map="cpu")


ON_ONEDNN = [plan.model_copy(update={"kernel": "onednn"}) for plan in (PLANS[3], PLANS[17], PLANS[18], PLANS[19])]


@pytest.fixture
def onednn_calls(monkeypatch):
    """Even a tiny model's multiplications go to oneDNN. This lists the shapes of their weights."""
    if matmul.multiply_with("onednn") is torch.nn.functional.linear:
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(matmul, "_LEAST_WORK", 0)
    shapes = []
    operator = torch.ops.mkldnn._linear_pointwise
    stock = operator.default

    def listen(x, weight, *others):
        shapes.append(tuple(weight.shape))
        return stock(x, weight, *others)

    monkeypatch.setattr(operator, "default", listen)
    return shapes


@pytest.mark.parametrize(
    ("family", "shape", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"adapter.targets": ["v_proj", "down_proj"]}),
        ("llama", {}, {"adapter.method": "dora"}),
        ("gpt2", SMALL_FAMILIES["gpt2"], {}),
    ],
)
def test_onednn_matches_and_leaves_the_base_as_it_was(family, shape, settings, onednn_calls, tmp_path):
    folder = save_random_model(tmp_path / "model", family, **SHARP | shape)
    base = compare(folder, tmp_path, ON_ONEDNN, settings)
    assert {(264, 64), (64, 264), (64, 64)} <= set(onednn_calls), "the head in both directions, and a block's layer"
    onednn_calls.clear()
    plain.own_gradient(base, plain.config_for(folder, settings))
    assert not onednn_calls


def test_a_plan_for_onednn_runs_where_pytorch_lacks_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "_LEAST_WORK", 0)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert matmul.fastest_kernel.__wrapped__() == "stock"
    compare(tiny, tmp_path, ON_ONEDNN[:2])


@pytest.mark.parametrize("plan", ON_ONEDNN[:2], ids=str)
def test_a_kernel_that_multiplies_wrongly_is_not_chosen_and_fails_the_self_check(plan, tiny, monkeypatch):
    monkeypatch.setattr(matmul, "_onednn_linear", lambda *given: 1.02 * torch.nn.functional.linear(*given))
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None, raising=False)
    assert matmul.fastest_kernel.__wrapped__() == "stock"
    config = plain.config_for(tiny)
    base = plain.load_base(config)
    with adapted(base.model, base.model_info.facts, config, []) as adapter, pytest.raises(FastPathError):
        check_plan(base, adapter, plan, plain.random_examples([30])[0], None)


@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, "onednn"), (0.95, "stock"), (2, "stock")])
def test_the_kernel_is_chosen_by_its_time(seconds, chosen, monkeypatch):
    now = [0.0]

    def taking(seconds):
        def multiply(x, weight):
            now[0] += seconds
            return torch.ones(len(x), len(weight))

        return multiply

    monkeypatch.setattr(matmul, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(matmul, "functional", SimpleNamespace(linear=taking(1)))
    monkeypatch.setattr(matmul, "multiply_with", lambda _: taking(seconds))
    assert matmul.fastest_kernel.__wrapped__() == chosen


def test_a_recurrent_model_is_padded(tmp_path):
    folder = save_random_model(tmp_path / "model", "mamba", state_size=4)
    plans = [Plan(micro_batch_size=2), Plan(micro_batch_size=5, checkpointing="recompute")]
    assert not compare(folder, tmp_path, plans, {"adapter.targets": ["in_proj"]}).model_info.facts.packable


@pytest.mark.parametrize("shared", [False, True])
def test_fused_kernels_match_and_a_usual_sweep_compiles_once(shared, tiny, tmp_path, monkeypatch):
    # Tracing is ours to get right. Generating C++ is PyTorch's, and takes minutes.
    compile_, stats = torch.compile, torch._dynamo.utils.counters["stats"]
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend="eager", **options))
    plan = Plan(micro_batch_size=5, packed=True, shared=shared, compile="full")

    def compilations(settings):
        before = stats["unique_graphs"]
        if "adapter.dropout" not in settings:
            compare(tiny, tmp_path / str(len(list(tmp_path.iterdir()))), [plan], settings)
        else:
            config = plain.config_for(tiny, settings)
            plain.own_gradient(plain.load_base(config), config, plan=plan)
        return stats["unique_graphs"] - before

    assert compilations({"adapter.rank": 4})
    assert not compilations({"adapter.rank": 12, "adapter.alpha": 5})
    assert not compilations({"adapter.rank": 32, "adapter.rslora": True})
    if not shared:
        assert compilations({"adapter.dropout": 0.05})
        assert not compilations({"adapter.dropout": 0.2, "adapter.rank": 6})
        assert not compilations({"adapter.rank": 8})


def test_dropout_in_a_fixed_pass_drops_its_share_and_keeps_the_mean(tiny):
    config = plain.config_for(tiny, {"adapter.dropout": 0.25, "adapter.targets": ["q_proj"]})
    base = plain.load_base(config)
    with adapted(base.model, base.model_info.facts, config, []) as adapter, torch.no_grad():
        plain.stir(adapter)
        name, stock = next(iter(adapter.layers.items()))
        x = torch.eye(stock.in_features)[0].expand(20_000, -1)  # one input, so each row is dropped or kept whole
        whole = (stock(x) - stock.base_layer(x))[0]
        adapter.set_training(True)
        with patches.lean_lora(base.model, Plan(micro_batch_size=1, packed=True, compile="graphs"), adapter):
            shares = (base.model.get_submodule(name.removeprefix("base_model.model."))(x) - stock.base_layer(x)) @ whole
    shares /= whole @ whole
    assert (shares.abs() < 1e-3).float().mean() == pytest.approx(0.25, abs=0.015)
    assert shares.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_lengths_that_are_rounded_for_mps_change_nothing(family, tmp_path, monkeypatch):
    shapes, example = set(), attention._example
    monkeypatch.setattr(
        attention, "_example", lambda q, k, *rest: shapes.add((q.shape[2], k.shape[2])) or example(q, k, *rest)
    )
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda tensor: tensor.dim() == 4))
    monkeypatch.setattr(Device, "plans_each_shape", True)
    plans = [Plan(micro_batch_size=3, packed=packed, shared=shared) for packed, shared in ((1, 1), (1, 0), (0, 0))]
    compare(save_random_model(tmp_path / "model", family, **SHARP | SMALL_FAMILIES[family]), tmp_path, plans)
    assert shapes == {(64, 64)}


def test_the_self_check_catches_attention_that_leaks_between_examples(tiny, monkeypatch):
    each = attention._each_example
    monkeypatch.setattr(
        attention, "_each_example", lambda q, k, v, own, keys, *rest: each(q, k, v, own[[0, -1]], keys[[0, -1]], *rest)
    )
    config = plain.config_for(tiny)
    base = plain.load_base(config)
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        before = adapter.weights.clone()
        with pytest.raises(FastPathError, match="differs from the plain path"):
            check_plan(base, adapter, PLANS[0], plain.random_examples([30])[0], None)
        assert torch.equal(adapter.weights, before)
        assert not adapter.gradients.any()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_a_lean_plan_keeps_nothing_the_size_of_the_logits_or_of_a_mask(family, shared, tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    length = 400
    config = plain.config_for(save_random_model(tmp_path, family, **SMALL_FAMILIES[family]))
    base, examples = plain.load_base(config), plain.random_examples([length] * (1 + shared))
    examples[-1].ids[:300] = examples[0].ids[:300]
    plan = Plan(micro_batch_size=len(examples), packed=True, shared=shared, checkpointing="offload")
    with adapted(base.model, base.model_info.facts, config, []) as adapter, Largest() as largest:
        passes = Passes(base, adapter, plan)
        with passes.training():
            passes.backward(examples)
        score(adapter.model, base, plan, examples, lambda: None)
    assert largest.size <= len(examples) * length * base.model_info.facts.hidden


@pytest.mark.parametrize(
    ("family", "attention_layers", "mlp_layers"),
    [
        ("llama", {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"}),
        ("glm4", {"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_up_proj", "down_proj"}),
        ("phi3", {"qkv_proj", "o_proj"}, {"gate_up_proj", "down_proj"}),
        ("gpt2", {"c_attn", "c_proj"}, {"c_fc", "c_proj"}),
    ],
)
def test_target_groups_resolve(family, attention_layers, mlp_layers, tmp_path):
    folder = save_random_model(tmp_path, family, **SMALL_FAMILIES[family])
    base = plain.load_base(plain.config_for(folder))
    for group, expected, parent in (("attention", attention_layers, "attn"), ("mlp", mlp_layers, "mlp")):
        config = plain.config_for(folder, {"adapter.targets": group})
        with adapted(base.model, base.model_info.facts, config, []) as adapter:
            assert {name.split(".")[-1] for name in adapter.layers} == expected
            assert all(name.split(".")[-2].endswith(parent) for name in adapter.layers)
