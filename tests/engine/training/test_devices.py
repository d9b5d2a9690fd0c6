"""The device code, run by the real training loop at real widths on a pretend accelerator. It shows no values."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

from engine import protocol
from engine.data.conversation import Conversation
from engine.model import anatomy, attention, patches
from engine.model.libraries import bitsandbytes, transformers
from engine.model.loading import DTYPES
from engine.model.tiny import byte_tokenizer
from engine.protocol import Plan
from engine.runtime import cache as worker_cache
from engine.runtime import hardware
from engine.runtime.cache import WorkerCache
from engine.training import loop
from engine.training.graphs import Graphs
from tests.engine.plain import config_for
from tests.engine.pretend import A100, MAC, T4, Accelerator, Seen

pytestmark = pytest.mark.slow

_GROUPED = {"num_key_value_heads": 8}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
# With the defaults of each config, these are the sizes of a published model. Only the depth is cut, to two blocks.
SHAPES = {
    "llama": _GROUPED | {"intermediate_size": 14336, "vocab_size": 128256},
    "mistral": {},
    "qwen3": _GROUPED | {"intermediate_size": 12288},
    "gemma2": {},
    "gemma3_text": _ALTERNATING | {"sliding_window": 1024},
    "gemma4_text": _ALTERNATING,
    "phi3": {},
    "glm4": {},
    "qwen3_moe": {},
    "deepseek_v3": {"first_k_dense_replace": 1},
    "gpt_oss": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
# On an A100 and on a T4. `varlen` is FlashAttention over the packed row; with none, attention is written out.
KERNELS = {
    "llama": ({"varlen"}, {"efficient"}),
    "mistral": ({"varlen"}, {"efficient"}),
    "qwen3": ({"varlen"}, {"efficient"}),
    "gemma2": (set(), set()),
    "gemma3_text": ({"varlen"}, {"efficient"}),
    "gemma4_text": ({"efficient"}, {"efficient"}),
    "phi3": ({"varlen"}, {"efficient"}),
    "glm4": ({"varlen"}, {"efficient"}),
    "qwen3_moe": ({"varlen"}, {"efficient"}),
    "deepseek_v3": ({"varlen"}, {"efficient"}),
    "gpt_oss": (set(), set()),
    "lfm2": ({"flash"}, {"efficient"}),
}
PACKED, PADDED = Plan(micro_batch_size=2, packed=True), Plan(micro_batch_size=2)
GRAPHS = Plan(micro_batch_size=2, packed=True, compile="graphs")
SHARED = Plan(micro_batch_size=2, packed=True, shared=True)


class EnoughError(Exception):
    pass


class Line:
    """Stands for the orchestrator. It keeps what each step was seen to do, and stops the trial after the last."""

    def __init__(self, accelerator, steps, scored):
        self.accelerator, self.last, self.scored, self.steps = accelerator, steps, scored, []
        self.heartbeat = self.downloaded = lambda *_: None

    def enter(self, phase, step=0):
        if phase == "train":
            self.accelerator.seen = Seen(self.accelerator.seen.faults)

    def send(self, message):
        if isinstance(message, protocol.Stepped):
            self.steps.append(self.accelerator.seen)
            self.accelerator.seen = Seen(self.accelerator.seen.faults)
            if message.step == self.last and not self.scored:
                raise EnoughError

    def receive(self):
        raise EnoughError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    asked, worse = {"role": "user", "content": "?" * 9}, {"role": "assistant", "content": "b" * 50}
    rows = [Conversation([asked, worse | {"content": "a" * length}], rejected=worse) for length in (1100, 1000)]
    (folder / "pairs.jsonl").write_text("".join(f"{row.to_json()}\n" for row in rows))
    return folder


def four_bit(layer, kind):
    sizes, weight = (layer.in_features, layer.out_features), layer.weight
    packed = bitsandbytes.nn.Linear4bit(*sizes, False, weight.dtype, quant_type=kind, device=weight.device)
    packed.weight.data = packed.weight.data.to(weight.dtype)
    packed.weight._quantize(weight.device)  # moving to `meta` is the one move that does not do this
    return packed


def weightless(model, facts, devices, _):
    with devices[0]:
        config = transformers.AutoConfig.from_pretrained(model.name)
        built = getattr(transformers, facts.auto_class).from_config(config, dtype=DTYPES[model.precision])
    if model.quantization != "none":
        for block in anatomy.blocks(built):
            for name, layer in list(block.named_modules()):
                if isinstance(layer, torch.nn.Linear):
                    block.set_submodule(name, four_bit(layer, model.quantization))
        built.is_loaded_in_4bit = True
    return built.requires_grad_(False).eval()


@pytest.fixture
def train(folder):
    """Returns what the last step did, with the faults of the whole trial. `whole` adds the self-check and scoring."""

    def run(family, device, plan=None, settings=(), steps=1, whole=False, faulty=False, earlier=()):
        if not (folder / family).exists():
            transformers.AutoConfig.for_model(family, num_hidden_layers=2, **SHAPES[family]).save_pretrained(
                folder / family
            )
            byte_tokenizer().save_pretrained(folder / family)
        own = {"model.precision": device.default_precision, "train.batch_size": 2, "train.steps": steps}
        own |= {"train.eval_every": steps, "data.cutoff_len": 2048}
        configs = [config_for(folder / family, own | dict(trial)) for trial in (*earlier, settings)]
        accelerator = Accelerator(device)
        line, data = (
            Line(accelerator, steps, whole),
            protocol.DataFile(path=str(folder / "pairs.jsonl"), digest="pairs"),
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hardware, "describe", lambda _: device)
            patch.setattr(worker_cache, "Meter", lambda _: mock.Mock(peak=int))
            patch.setattr(worker_cache, "load_weights", weightless)
            patch.setattr(bitsandbytes.functional, "name2qmap", {})  # it keeps a table on the first device it sees
            if not whole:
                patch.setattr(loop, "check_plan", lambda *_: None)
            worker = WorkerCache([torch.device("meta")], line, folder, folder / "cache")
            plan = plan or (PACKED if worker.model_info(configs[0].model).facts.packable else PADDED)
            with accelerator.plugged_in(patch):
                for config in configs:
                    job = protocol.Train(config=config, plan=plan, train=data, held_out=data if whole else None)
                    with contextlib.suppress(EnoughError, *[RuntimeError] * faulty):  # some faults make `meta` raise
                        loop.train(job, worker)
        assert len(line.steps) == steps * len(configs) or faulty
        return line.steps[-1] if line.steps else accelerator.seen

    return run


def named(value):
    return getattr(value, "name", None) or str(value)


@pytest.mark.parametrize("device", [A100, T4], ids=named)
@pytest.mark.parametrize("family", SHAPES)
def test_each_family_gets_its_kernel_and_waits_once_a_step(train, family, device):
    step = train(family, device)
    assert not step.faults
    assert len([wait for wait in step.waits if not wait.startswith("the experts' shares")]) == 1, step.waits
    assert step.kernels == KERNELS[family][device is T4]
    assert step.squared == (family == "gpt_oss")  # its attention sinks need the model's own, written-out attention


@pytest.mark.parametrize(
    ("device", "plan", "settings"),
    [
        (A100, PACKED, {"model.precision": "fp32"}),
        (A100, PADDED, {"model.precision": "fp32"}),
        (A100, PACKED, {"adapter.method": "dora"}),
        (A100, PACKED, {"model.quantization": "nf4", "adapter.precision": "model"}),
        (T4, Plan(micro_batch_size=1, packed=True, checkpointing="recompute"), {"adapter.dropout": 0.1}),
        (T4, PADDED, {}),
        (T4, Plan(micro_batch_size=2, pass_tokens=1200, packed=True), {}),
        (T4, SHARED, {}),
        (MAC, SHARED, {}),
        (MAC, PACKED, {}),
        (MAC, Plan(micro_batch_size=2, packed=True, checkpointing="recompute"), {"adapter.dropout": 0.1}),
    ],
    ids=named,
)
def test_other_plans_and_settings(train, device, plan, settings):
    step = train("llama", device, plan, settings)
    assert (step.faults, len(step.waits), step.squared) == ([], 1, False), step


def test_offloading_waits_only_to_move_each_blocks_input(train):
    step = train("llama", A100, PACKED.model_copy(update={"checkpointing": "offload"}), whole=True)
    assert (step.faults, step.squared) == ([], False)
    assert 1 < len(step.waits) <= 1 + 2 * 2, step.waits  # out and back, for two blocks


def test_a_prefix_mixes_nothing(train):
    assert not train("llama", T4, PADDED, {"adapter.method": "prefix"}, whole=True).faults


@pytest.mark.parametrize(
    ("plan", "settings"),
    [(GRAPHS, {}), (GRAPHS, {"adapter.dropout": 0.1}), (GRAPHS.model_copy(update={"shared": True}), {})],
    ids=named,
)
def test_a_captured_pass_needs_nothing_from_the_host(train, plan, settings):
    step = train("llama", A100, plan, settings, steps=2, whole=True)
    assert (step.faults, len(step.waits), step.replays) == ([], 1, 1), step


def test_a_shared_start_keeps_flash_attention(train):
    step = train("mistral", A100, SHARED)
    assert (step.faults, len(step.waits), step.kernels, step.squared) == ([], 1, {"varlen"}, False), step


def test_a_rank_that_comes_again_finds_its_graphs(train):
    earlier = [{"adapter.rank": 16}, {"adapter.rank": 8}, {"adapter.rank": 16, "adapter.dropout": 0.1}]
    for rank, replays in ((16, 1), (8, 1), (4, 0)):
        step = train("llama", A100, GRAPHS, {"adapter.rank": rank, "adapter.alpha": 3}, earlier=earlier)
        assert (step.faults, step.replays) == ([], replays)


@pytest.mark.parametrize(
    ("loss", "device", "plan"),
    [("dpo", A100, GRAPHS), ("kto", T4, SHARED), ("orpo", A100, SHARED), ("simpo", MAC, PADDED)],
    ids=named,
)
def test_preference_losses(train, loss, device, plan):
    step = train("llama", device, plan, {"train.loss": loss}, steps=2)
    assert not step.faults
    # The loss, and straight after it the rewards. The reference is read back only for examples that are new to it.
    assert len([wait for wait in step.waits if "reference.py" not in wait]) == 2, step.waits


def after_lora(change):
    def plant(patch):
        stock = patches.LeanLora.forward
        patch.setattr(patches.LeanLora, "forward", lambda layer, x: change(stock(layer, x), layer))

    return plant


def as_transformers_decides(patch):
    patch.setattr(attention._stock_sdpa, "use_gqa_in_sdpa", attention._stock_keeps_groups)


@pytest.mark.parametrize(
    ("plant", "trial", "noticed"),
    [
        (after_lora(lambda y, _: y + torch.zeros(1).to(y.dtype).expand(y.shape[-1])), (A100,), "mixed devices"),
        (after_lora(lambda y, layer: y + (y @ layer.b).sum().to(y.dtype)), (A100,), "mixed types"),
        (after_lora(lambda y, layer: y * layer.scale.item()), (A100,), "waits=['_local_scalar_dense"),
        (after_lora(lambda y, _: y * torch.tensor(2, device=y.device)), (A100,), "waits=['a copy from the host"),
        (after_lora(lambda y, layer: y * layer.scale.item()), (A100, GRAPHS), "faults=['_local_scalar_dense"),
        (as_transformers_decides, (T4, PADDED), "kernels={'math'}, squared=True"),
    ],
)
def test_each_check_can_fail(train, monkeypatch, plant, trial, noticed):
    plant(monkeypatch)
    assert noticed in repr(train("llama", *trial, faulty=True))


def test_latent_heads_would_not_fit_flash_attention_unpadded(train, monkeypatch):
    monkeypatch.setattr(attention, "pad", lambda tensor, _: tensor)
    assert "FlashAttention cannot take" in train("deepseek_v3", A100, faulty=True).faults[0]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("ending", ["collected late", "failed capture"])
def test_graphs_are_safe_only_if_dropped_together(ending, together, monkeypatch):
    if not together:
        monkeypatch.setattr(Graphs, "drop", lambda _: None)

    def inputs(size):
        return {"x": torch.ones(size, device="meta")}

    def work(given):
        if accelerator.capturing and len(given["x"]) == 3:
            raise RuntimeError("operation not permitted when stream is capturing")
        return given["x"].sum()

    with Accelerator(A100).plugged_in(monkeypatch) as accelerator:
        kept, other = Graphs(mock.Mock()), Graphs(mock.Mock())
        kept.run(work, inputs(1))
        if ending == "failed capture":
            with pytest.raises(RuntimeError):
                kept.run(work, inputs(3))
        else:
            other.run(work, inputs(1))
            kept.run(work, inputs(2))
        del other
        gc.collect()
        for _ in range(2):
            kept.run(work, inputs(1))
    assert accelerator.seen.replays
    assert any("freed workspace" in fault for fault in accelerator.seen.faults) != together
