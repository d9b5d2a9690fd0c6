"""A model split over two devices learns what it learns on one.

PyTorch's `lazy` device stands in for a second GPU: it computes real values, and refuses to mix with the CPU's tensors.
It cannot run bitsandbytes or tiles, nor be saved from. Those tests name the CPU twice, and check only the device map.
"""

from types import SimpleNamespace

import pytest
import torch
import torch._lazy.ts_backend
from torch.utils._pytree import tree_map_only

from engine import protocol
from engine.config import DataConfig
from engine.data.split import prepare
from engine.export.job import export
from engine.model import attention, split
from engine.runtime import cache, hardware
from engine.runtime.cache import WorkerCache
from engine.training.loop import train
from tests.engine import plain
from tests.engine.families import save_family
from tests.support import write_jsonl

_NEEDS_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
_TWO_GPUS = pytest.param("cuda", marks=[pytest.mark.cuda, _NEEDS_GPUS])
beyond_lazy = pytest.mark.parametrize("worker", ["cpu", _TWO_GPUS], indirect=True)
PACKED = {"packed": True}


@pytest.fixture(scope="session")
def lazy_backend():
    torch._lazy.ts_backend.init()


@pytest.fixture
def lazy(lazy_backend, monkeypatch):
    """A few of its operations fall back to the CPU and stay there, and it has no random state for a checkpoint."""

    def by_way_of_the_cpu(function):
        def run(*arguments, **options):
            (device,) = {given.device for given in (*arguments, *options.values()) if torch.is_tensor(given)}
            arguments, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, (arguments, options))
            return function(*arguments, **options).to(device)

        return run

    for owner, name in [
        (torch.Tensor, "repeat_interleave"),
        (attention, "scaled_dot_product_attention"),
        (torch.nn.functional, "scaled_dot_product_attention"),
        (torch.nn.functional, "layer_norm"),
    ]:
        monkeypatch.setattr(owner, name, by_way_of_the_cpu(getattr(owner, name)))
    monkeypatch.setattr(torch.utils.checkpoint, "_infer_device_type", lambda *_: "cpu")
    return torch.device("lazy", 0)


@pytest.fixture(params=["lazy", _TWO_GPUS])
def worker(request, tmp_path):
    def ignore(*_):
        return None

    if request.param == "cuda":
        devices = hardware.choose("cuda:0,cuda:1")
    elif request.param == "lazy":
        devices = [torch.device("cpu"), request.getfixturevalue("lazy")]
    else:
        devices = [torch.device("cpu")] * 2
    channel = SimpleNamespace(enter=ignore, downloaded=ignore, heartbeat=ignore, send=ignore)
    channel.receive = lambda: protocol.ContinueDecision(go_on=True)
    return WorkerCache(devices, channel, tmp_path, tmp_path / "cache")


@pytest.fixture
def job(tmp_path):
    def make(family, settings, plan):
        rows = [
            {"prompt": f"Say what comes after {n}.", "chosen": f"{n + 1}", "rejected": f"not {n}"} for n in range(8)
        ]
        data = DataConfig(train=str(write_jsonl(tmp_path / "pairs.jsonl", rows)), eval=0.25)
        found = prepare(data, tmp_path / "cache", keep_bad="train.loss" in settings)
        folder = save_family(tmp_path / family, family)
        usual = {"train.steps": 2, "train.batch_size": 2, "train.eval_every": 2, "optimizer.lr": 3e-3}
        return protocol.Train(
            config=plain.config_for(folder, usual | settings),
            plan=protocol.Plan(micro_batch_size=2, **plan),
            train=protocol.DataFile(path=str(found.train), digest=found.train_digest),
            held_out=protocol.DataFile(path=str(found.eval), digest=found.eval_digest),
        )

    return make


def outcome(job, worker, layers):
    sent = []
    worker.channel.send = sent.append
    result = train(job.model_copy(update={"plan": job.plan.model_copy(update={"layers": layers})}), worker)
    steps = [event.metrics for event in sent if isinstance(event, protocol.Stepped)]
    figures = [step[name] for step in steps for name in ("train_loss", "grad_norm")]
    return [*figures, result.metrics["eval_loss"]], result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "plan"),
    [
        ("llama", {"generation.examples": 2, "generation.max_new_tokens": 4}, PACKED | {"shared": True}),
        ("llama", {"generation.examples": 2, "generation.max_new_tokens": 4}, {}),
        ("mistral", {}, PACKED | {"checkpointing": "recompute"}),
        ("llama", {"train.loss": "dpo"}, PACKED),
        ("llama", {"adapter.method": "dora"}, PACKED),
        ("llama", {"adapter.method": "prefix"}, {}),
        ("gpt2", {}, {}),
    ],
    ids=str,
)
def test_a_split_trial_has_the_losses_gradients_and_answers_of_a_whole_one(worker, job, family, settings, plan):
    trial = job(family, settings, plan)
    expected, whole = outcome(trial, worker, ())
    found, parted = outcome(trial, worker, (1, 1))
    held = {weight.device for weight in worker.base(trial.config.model, (1, 1)).model.parameters()}
    assert held == set(worker.torch_devices)
    assert found == pytest.approx(expected, rel=1e-3)
    assert parted.answers == whole.answers


@beyond_lazy
@pytest.mark.parametrize(("quantization", "checkpointing"), [("nf4", "none"), ("int8", "none"), ("none", "offload")])
def test_quantized_and_offloading_plans_are_split_too(worker, job, quantization, checkpointing):
    trial = job("llama", {"model.quantization": quantization}, PACKED | {"checkpointing": checkpointing})
    assert outcome(trial, worker, (1, 1))[0] == pytest.approx(outcome(trial, worker, ())[0], rel=1e-3)


def test_every_gradient_is_the_same(worker, job):
    config = job("llama", {}, PACKED).config
    whole, parted = (plain.own_gradient(worker.base(config.model, layers), config) for layers in ((), (1, 1)))
    assert plain.relative_error(parted, whole) < 1e-4


def test_a_missing_transfer_fails(worker, job, monkeypatch):
    def only_positional(device, _, arguments, options):
        return split._moved(arguments, device), options

    monkeypatch.setattr(split, "_bring_inputs", only_positional)
    with pytest.raises(RuntimeError, match=r"device|lazy"):
        outcome(job("llama", {}, PACKED), worker, (1, 1))


@beyond_lazy
def test_an_export_is_checked_and_merged_on_a_split_model(worker, job, monkeypatch):
    trial = job("llama", {}, PACKED)
    _, trained = outcome(trial, worker, ())
    monkeypatch.setattr(cache, "layers_for_inference", lambda *_: (1, 1))
    made_up = [{"role": "user", "content": "Hello"}]
    asked = protocol.Export(
        config=trial.config, adapter=trained.adapter, held_out=trial.held_out, merged=True, made_up=made_up
    )
    exported = export(asked, worker)
    assert [exported.loss, exported.merged_loss] == pytest.approx([trained.metrics["eval_loss"]] * 2, rel=1e-3)
