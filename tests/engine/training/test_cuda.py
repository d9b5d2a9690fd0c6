"""What only a CUDA device can show."""

import pytest
import torch

import finesweep
from engine.evaluation.decoding import is_exact
from engine.model.adapters import adapted
from engine.protocol import Plan
from engine.runtime.meter import Meter
from engine.training.backward import Passes
from engine.training.graphs import Graphs
from tests.engine import plain
from tests.engine.families import save_family
from tests.support import write_spec

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
PLANS = [
    Plan(micro_batch_size=4, packed=True),
    Plan(micro_batch_size=2, packed=True, checkpointing="offload"),
    Plan(micro_batch_size=4, pass_tokens=64, packed=True, shared=True),
    Plan(micro_batch_size=2, packed=True, compile="graphs"),
    Plan(micro_batch_size=4, packed=True, shared=True, compile="graphs"),
    Plan(micro_batch_size=4, packed=True, compile="full"),
    Plan(micro_batch_size=4, packed=True, shared=True, compile="full"),
]


@pytest.mark.parametrize(
    ("family", "shape", "plan"),
    [("llama", {}, plan) for plan in [*PLANS, Plan(micro_batch_size=2)]]
    + [("mistral", {}, plan) for plan in PLANS[:5]]
    + [("deepseek_v3", {"first_k_dense_replace": 2}, plan) for plan in PLANS[:3]],  # latent attention, and no routing
    ids=str,
)
def test_plans_match_the_plain_path_in_half_precision(family, shape, plan, tmp_path):
    folder = save_family(tmp_path / "model", family, initializer_range=0.1, **shape)
    config = plain.config_for(folder, {"model.precision": "fp16"})
    base = plain.load_base(config, "cuda")
    if plan.compile != "none" and not base.flash_attention:
        pytest.skip("graphs need an Ampere or newer card")
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        plain.stir(adapter)
        adapter.save(tmp_path / "adapter")
        stock, weights = plain.stock_model(folder, tmp_path / "adapter", device_map="cuda"), adapter.weights.clone()
        passes = Passes(base, adapter, plan, Graphs(Meter(base.model.device)) if plan.compile != "none" else None)
        for seed in range(3):  # the first captures, and the others replay
            examples = plain.alike(plain.random_examples((37, 5, 22, 50), seed))
            expected_loss, expected = plain.loss_and_gradient(stock, adapter, examples)
            adapter.gradients.zero_()
            with passes.training():
                assert passes.backward(examples, 256).item() == pytest.approx(expected_loss, rel=5e-3)
            assert plain.relative_error(adapter.gradients / 256, expected) < 0.03
        assert torch.equal(adapter.weights, weights)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_lean_answering_gives_the_plain_paths_logits(family, precision, tmp_path):
    config = plain.config_for(save_family(tmp_path, family, initializer_range=0.1), {"model.precision": precision})
    base = plain.load_base(config, "cuda")
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        plain.stir(adapter)
        assert is_exact(adapter.model, base, tuple(range(3, 40)))


def run(tmp_path, settings):
    spec = write_spec(tmp_path / "cuda.yaml", settings | {"search.sampler": "grid", "search.pruner": "none"})
    return finesweep.run(spec, tmp_path / "mlruns", devices=["cuda:0"])


def test_graphs_train_as_the_eager_path_does(tmp_path, basics, capsys):
    space = {"space.model.quantization": ["none", "nf4"], "space.execution.compile": ["none", "graphs"]}
    losses = [t["metrics"]["eval_loss"] for t in run(tmp_path, basics | space | {"train.steps": 30})]
    assert losses[1::2] == pytest.approx(losses[::2], rel=0.01)
    assert "a fast plan failed" not in capsys.readouterr().out


def test_the_int8_threshold_changes_training(tmp_path, basics):
    settings = {"model.quantization": "int8", "space.model.int8_threshold": [0, 1.0]}
    first, second = (trial["metrics"]["eval_loss"] for trial in run(tmp_path, basics | settings))
    assert first != second


def test_a_memory_limit_holds(tmp_path, basics):
    large = {"train.batch_size": 4000, "train.steps": 2, "limits.memory": "300MiB"}
    (trial,) = run(tmp_path, basics | large)
    assert trial["state"] == "complete"
    assert trial["metrics"]["peak_memory_gib"] * 1024 < 300
