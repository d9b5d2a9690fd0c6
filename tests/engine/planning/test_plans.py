"""Choosing plans for a described device, which takes no GPU."""

import numpy as np
import pytest
import torch

from engine.facts import Device, Lengths
from engine.model import anatomy
from engine.model.libraries import transformers
from engine.planning.advice import memory_remedy
from engine.planning.plans import Planner
from engine.planning.predict import predict_each
from engine.planning.workload import Passes, Workload
from engine.units import GIB
from orchestrator.runners.engine.plan import imagined_gpu
from tests.engine.plain import config_for


@pytest.fixture(scope="module")
def planner():
    with torch.device("meta"):
        shape = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
        facts = anatomy.describe(transformers.LlamaForCausalLM(shape), None)
    lengths = Lengths(total=100, lengths=[500] * 100, floors=[10] * 100, plain=[False] * 100, trained_share=0.5)

    def make(settings=(), gib=80, history=(), trials=1, gpus=1, **data):
        config = config_for(
            "any", {"model.precision": "bf16", "train.steps": 100, "train.batch_size": 4} | dict(settings)
        )
        return Planner(
            Workload(config, facts, *[lengths.model_copy(update=data)] * 2),
            imagined_gpu(int(gib * GIB), gpus),
            history,
            trials,
        )

    return make


def plans_until_none_is_left(planner, outcome):
    attempts = []
    while len(attempts) < 10 and (choice := planner.next_plan(attempts)):
        attempts.append(planner.attempt(choice).model_copy(update={"outcome": outcome}))
    return [str(attempt.plan) for attempt in attempts]


def test_each_oom_leads_to_a_leaner_plan_and_graphs_go_first(planner):
    assert plans_until_none_is_left(planner(), "oom") == [
        "micro-batch 4, graphs",
        "micro-batch 4",
        "micro-batches of 1,024 tokens",
        "micro-batches of 500 tokens",
        "micro-batches of 500 tokens, recompute",
        "micro-batches of 500 tokens, offload and tiles",
    ]


def test_fixed_keys_are_never_changed(planner):
    fixed = planner({"execution.micro_batch_size": 2, "execution.checkpointing": "recompute"})
    assert plans_until_none_is_left(fixed, "oom") == ["micro-batch 2, recompute"]


def test_a_failed_fast_path_leads_to_a_plainer_one(planner):
    assert plans_until_none_is_left(planner(trials=100), "fast_path")[:3] == [
        "micro-batch 4, graphs",
        "micro-batch 4",
        "micro-batch 4, padded",
    ]


def test_a_hang_leads_straight_to_the_plain_plan_and_later_trials_give_up_only_what_hung(planner):
    first = planner()
    assert plans_until_none_is_left(first, "suspect")[:2] == ["micro-batch 4, graphs", "micro-batch 4, padded"]
    hung = first.attempt(first.next_plan()).model_copy(update={"outcome": "suspect"})
    done = first.attempt(first.next_plan([hung])).model_copy(update={"outcome": "done"})
    assert str(planner(history=[[hung, done]]).next_plan().plan) == "micro-batch 4"


@pytest.fixture
def on_cpu(planner):
    def make(kernel, settings=(), **options):
        cpu = Device(backend="cpu", name="a CPU", memory=200 * GIB, host_memory=200 * GIB, kernel=kernel)
        return planner({"model.precision": "fp32"} | dict(settings), **options).on(cpu)

    return make


def test_a_cpu_plan_takes_the_measured_kernel_in_fp32_and_uncompiled(on_cpu):
    assert str(on_cpu("onednn").next_plan().plan) == "micro-batch 4, oneDNN"
    assert on_cpu("stock").next_plan().plan.kernel == "stock"
    assert on_cpu("onednn", {"model.precision": "bf16"}).next_plan().plan.kernel == "stock"
    assert on_cpu("onednn", {"execution.compile": "full"}).next_plan().plan.kernel == "stock"


@pytest.mark.parametrize(("first", "later"), [("onednn", "stock"), ("stock", "onednn")])
@pytest.mark.parametrize("outcome", ["other", "done", "oom"])
def test_a_trial_and_its_sweep_keep_their_kernel_when_a_new_worker_measures_otherwise(on_cpu, first, later, outcome):
    attempt = on_cpu(first).attempt(on_cpu(first).next_plan()).model_copy(update={"outcome": outcome})
    assert on_cpu(later).next_plan([attempt]).plan.kernel == first
    assert on_cpu(later, history=[[attempt]]).next_plan().plan.kernel == first


def test_a_failed_plan_gives_up_onednn_first_and_gets_it_back_if_packing_was_at_fault(on_cpu):
    assert plans_until_none_is_left(on_cpu("onednn"), "fast_path")[:4] == [
        "micro-batch 4, oneDNN",
        "micro-batch 4",
        "micro-batch 4, padded, oneDNN",
        "micro-batch 4, padded",
    ]
    assert plans_until_none_is_left(on_cpu("onednn"), "suspect")[1] == "micro-batch 4, padded"


@pytest.mark.parametrize(("gib", "gpus"), [(80, 1), (4.5, 1), (3, 2), (2.4, 3)])
def test_auto_takes_the_fewest_gpus_that_fit(planner, gib, gpus):
    choice = planner(gib=gib, gpus=8).next_plan()
    assert (choice.fits, choice.plan.devices, len(choice.peaks)) == (True, gpus, gpus)
    assert sum(choice.plan.layers) in (0, 16)
    assert gpus == 1 or not planner(gib=gib, gpus=gpus - 1).next_plan().fits


def test_more_gpus_are_the_last_step_and_the_only_one_if_the_weights_do_not_load(planner):
    two = planner({"execution.micro_batch_size": 1}, gpus=2)
    assert ["split" in plan for plan in plans_until_none_is_left(two, "oom")] == [False] * 4 + [True] * 3
    assert ["split" in plan for plan in plans_until_none_is_left(two, "load_oom")] == [False, True]


def test_a_split_has_no_graphs_and_its_gpus_hold_the_whole_model_once(planner):
    whole, parted = (planner({"execution.devices_per_trial": count}, gpus=4) for count in (1, 4))
    plan = parted.next_plan().plan
    parts = predict_each(parted.config, parted.work.facts, parted.device, plan, parted.work.training_pass(plan))
    assert (plan.compile, plan.devices) == ("none", 4)
    assert sum(part.weights for part in parts) == whole.next_plan().estimate.weights


def test_the_remedy_says_how_many_gpus_would_do(planner):
    assert " it on 2 such GPUs" in memory_remedy(planner(gib=3), ran_out=False)


@pytest.mark.parametrize(
    "settings", [{"model.quantization": "int8"}, {"model.precision": "fp32"}, {"adapter.method": "dora"}]
)
def test_graphs_are_left_out_where_they_cannot_be_captured(planner, settings):
    assert str(planner(settings).next_plan().plan) == "micro-batch 4"


@pytest.mark.parametrize(
    ("settings", "common", "shared"),
    [
        ({}, 300, True),
        ({"execution.checkpointing": "recompute"}, 300, True),
        ({}, 8, False),
        ({"adapter.dropout": 0.05}, 300, False),
        ({"model.quantization": "int8"}, 300, False),
        ({"execution.micro_batch_size": 1}, 300, False),
    ],
)
def test_a_common_start_is_shared_only_where_that_is_exact_and_pays(planner, settings, common, shared):
    own = planner(settings, common=common, alike=common)
    choice = own.next_plan()
    assert choice.plan.shared == shared
    if shared:
        assert own.work.passes(choice.plan) == Passes(1, 300 + 4 * 200)
        assert choice.estimate.activations < 0.8 * planner(settings).next_plan().estimate.activations


def test_an_8b_model_on_24_gib_gets_full_passes_of_uneven_examples():
    with torch.device("meta"):
        shape = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
        facts = anatomy.describe(transformers.LlamaForCausalLM(shape), None)
    lengths = np.random.default_rng(0).lognormal(5.3, 0.9, 2000).clip(20, 2048).astype(int).tolist()
    data = Lengths(total=2000, lengths=lengths, floors=[10] * 2000, plain=[False] * 2000, trained_share=0.5)
    settings = {"model.precision": "bf16", "model.quantization": "nf4", "train.batch_size": 32, "data.cutoff_len": 2048}
    work = Workload(config_for("any", settings), facts, data, data)
    choice = Planner(work, imagined_gpu(24 * GIB)).next_plan()
    assert (choice.fits, choice.plan.checkpointing, work.examples_that_fit(choice.plan)) == (True, "none", 1)
    passes = work.passes(choice.plan)
    assert passes.a_step < 6 and passes.tokens > 0.85 * choice.plan.pass_tokens


def test_a_measured_peak_corrects_the_next_prediction(planner):
    first = planner()
    choice = first.next_plan()
    measured = first.attempt(choice).model_copy(update={"outcome": "done", "peak": 2 * choice.peak})
    assert planner(history=[[measured]]).next_plan().peak == 2 * choice.peak
    assert planner(gib=40, history=[[measured]]).next_plan().peak == choice.peak
