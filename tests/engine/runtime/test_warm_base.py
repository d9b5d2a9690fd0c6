"""What a worker keeps between trials never changes a later trial's result."""

from types import SimpleNamespace

import pytest
import torch

from engine import protocol
from engine.config import DataConfig
from engine.data.split import prepare
from engine.evaluation.jobs import assess_baselines
from engine.failures.modes import FastPathError
from engine.model import attention
from engine.model.libraries import peft, transformers
from engine.model.tiny import save_random_model
from engine.runtime.cache import WorkerCache
from engine.training.loop import train
from tests.engine import plain

pytestmark = pytest.mark.e2e

PACKED = protocol.Plan(micro_batch_size=4, packed=True)


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("sharp"), initializer_range=0.2)


@pytest.fixture
def worker(tmp_path):
    def ignore(*_):
        return None

    channel = SimpleNamespace(
        enter=ignore,
        downloaded=ignore,
        heartbeat=ignore,
        send=ignore,
        receive=lambda: protocol.ContinueDecision(go_on=True),
    )
    return WorkerCache([torch.device("cpu")], channel, tmp_path, tmp_path / "cache")


@pytest.fixture
def files(data, tmp_path):
    found = prepare(DataConfig(train=str(data)), tmp_path / "cache")
    return {
        "train": protocol.DataFile(path=str(found.train), digest=found.train_digest),
        "held_out": protocol.DataFile(path=str(found.eval), digest=found.eval_digest),
    }


@pytest.fixture
def trial(worker, sharp, files):
    """Gives the held-out loss after a step that is too small to learn anything, and the base model's."""

    def run(settings=(), plan=PACKED):
        sent = []
        worker.channel.send = sent.append
        config = plain.config_for(sharp, {"train.steps": 1, "optimizer.lr": 1e-12} | dict(settings))
        result = train(protocol.Train(config=config, plan=plan, **files), worker)
        return result.metrics["eval_loss"], sent[0].metrics["base_eval_loss"]

    return run


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_base_that_a_trial_has_changed_is_not_used_again(trial, sharp, tmp_path, start):
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=start)
    model = transformers.AutoModelForCausalLM.from_pretrained(sharp)
    peft.get_peft_model(model, settings).save_pretrained(tmp_path / "start")
    expected, _ = trial()
    for _ in range(3):
        assert trial({"adapter.init_from": str(tmp_path / "start")}) == pytest.approx((expected, expected), abs=1e-4)
    assert trial() == pytest.approx((expected, expected), abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter.method": "dora"},
        {"adapter.method": "prefix"},
        {"adapter.train_tokens": ["<new>"]},
        {"model.quantization": "nf4"},
        {"model.quantization": "int8"},
    ],
    ids=str,
)
def test_an_unchanged_base_stays_warm(trial, worker, sharp, settings):
    model = plain.config_for(sharp, settings).model
    before = worker.base(model)
    trial(settings, protocol.Plan(micro_batch_size=4))
    assert worker.base(model) is before


def test_the_baselines_take_a_trials_scores_of_the_base_but_not_another_cutoffs(
    trial, worker, sharp, files, monkeypatch
):
    def base_loss(settings=()):
        config = plain.config_for(sharp, settings)
        job = protocol.AssessBaselines(
            config=config, data=files["held_out"], batch_size=4, answers=0, preferences=False, shots=[]
        )
        return assess_baselines(job, worker).base.summary()["eval_loss"]

    alone = base_loss()
    _, in_trial = trial()
    assert base_loss({"data.eval_cutoff_len": 48}) != pytest.approx(alone, abs=1e-3)
    monkeypatch.setattr(worker, "fresh_base", lambda *_: pytest.fail("the base model was loaded again"))
    assert base_loss() == in_trial == pytest.approx(alone, abs=1e-5)


def test_nothing_that_a_refused_plan_scored_is_kept(trial, monkeypatch):
    each = attention._each_example

    def across_examples(query, key, value, own, keys, *rest):
        return each(query, key, value, own[[0, -1]], keys[[0, -1]], *rest)

    with monkeypatch.context() as patch, pytest.raises(FastPathError):
        patch.setattr(attention, "_each_example", across_examples)
        trial()
    loss, base_loss = trial()
    assert base_loss == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("in_training", [True, False], ids=["a step", "an evaluation"])
def test_nan_that_the_plain_plan_does_not_have_is_not_blamed_on_the_settings(trial, monkeypatch, in_training):
    trial()  # so that the self-check has passed
    each = attention._each_example

    def spoiled(*arguments):
        return each(*arguments) * (torch.nan if torch.is_grad_enabled() == in_training else 1)

    monkeypatch.setattr(attention, "_each_example", spoiled)
    with pytest.raises(FastPathError, match="finite only on the plain plan") as raised:
        trial()
    assert raised.value.needs_plain_plan
