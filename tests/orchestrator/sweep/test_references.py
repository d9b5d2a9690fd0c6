"""Whole trials and sweeps against PyTorch's, peft's, transformers' and Optuna's own ways of doing the same."""

import math
import random

import optuna
import pytest
import torch
from safetensors.torch import load_file

from engine.config import OptimizerConfig, TrainConfig
from engine.model.libraries import peft, transformers
from engine.training.state import learning_rate
from orchestrator.search.pruning import choose_pruner
from orchestrator.spec.loading import load_spec
from orchestrator.store.records import Trial
from tests.engine.plain import stock_model
from tests.orchestrator.trials import TRAIN, WORSENING, interrupt, write_pairs

# So unlike the training answers that its loss soon rises again.
HELD_OUT = [("Say it.", "1 ézqxwkjyvbcdfghlmnp"), ("Say more.", "ABCDEFGHIJKLMNOPQRSTUVWXYZ")]
STEPS = 8


def stock_batch(tokenizer, pairs):
    rows = []
    for prompt, answer in pairs:
        asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        asked, said = asked["input_ids"], tokenizer(answer + tokenizer.eos_token)["input_ids"]
        rows.append({"input_ids": asked + said, "labels": [-100] * len(asked) + said})
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.DataCollatorForSeq2Seq(tokenizer)(rows)


def loraplus(model, kind, **options):
    from peft.optimizers import create_loraplus_optimizer

    return create_loraplus_optimizer(model, kind, loraplus_lr_ratio=4, **options)


OPTIMIZERS = {
    "adamw": (
        {"beta1": 0.8, "beta2": 0.95, "eps": 1e-4, "weight_decay": 0.5, "schedule": "linear"},
        lambda model: torch.optim.AdamW(model.parameters(), 0.03, (0.8, 0.95), 1e-4, 0.5),
    ),
    "adam": (
        {"eps": 1e-4, "weight_decay": 0.01, "schedule": "cosine"},
        lambda model: torch.optim.Adam(model.parameters(), 0.03, eps=1e-4, weight_decay=0.01),
    ),
    "sgd": ({"loraplus_ratio": 4, "schedule": "constant"}, lambda model: loraplus(model, torch.optim.SGD, lr=0.03)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_trial_is_a_plain_training_loop_that_keeps_its_best_step(sweeps, tiny, name):
    settings, make_optimizer = OPTIMIZERS[name]
    (trial,) = sweeps.run(
        {f"optimizer.{key}": value for key, value in (settings | {"name": name, "lr": 0.03}).items()}
        | {"data.train": write_pairs(sweeps.folder / "train.jsonl", TRAIN), "optimizer.max_grad_norm": 0.3}
        | {"data.eval": write_pairs(sweeps.folder / "eval.jsonl", HELD_OUT), "seed": 5, "adapter.rank": 4}
        | {"train.steps": STEPS, "train.eval_every": 1, "execution.micro_batch_size": 3}
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    train, held_out = stock_batch(tokenizer, TRAIN), stock_batch(tokenizer, HELD_OUT)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    base_loss = base(**held_out).loss.item()
    torch.manual_seed(5)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    optimizer = make_optimizer(model)
    schedule = transformers.get_scheduler(settings["schedule"], optimizer, 0, STEPS)
    curves, weights = {"train_loss": {}, "grad_norm": {}, "eval_loss": {}}, {}
    for step in range(1, STEPS + 1):
        (loss := model(**train).loss).backward()
        curves["train_loss"][step] = loss.item()
        curves["grad_norm"][step] = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        curves["eval_loss"][step] = model(**held_out).loss.item()
        weights[step] = {key: value.clone() for key, value in peft.get_peft_model_state_dict(model).items()}

    assert max(curves["grad_norm"].values()) > 0.3
    for metric in ("train_loss", "grad_norm"):
        assert sweeps.curve(trial, metric) == pytest.approx(curves[metric], rel=1e-3)
    assert trial.evaluations == pytest.approx(curves["eval_loss"], abs=1e-4)
    best = min(curves["eval_loss"], key=curves["eval_loss"].get)
    assert trial.metrics["best_step"] == best
    assert best < STEPS or name == "sgd"
    torch.testing.assert_close(
        load_file(sweeps.adapter(trial) / "adapter_model.safetensors"), weights[best], atol=2e-4, rtol=0
    )
    loss = stock_model(tiny, sweeps.adapter(trial))(**held_out).loss.item()
    bits = loss * (held_out["labels"] >= 0).sum().item() / math.log(2)
    assert (trial.metrics["eval_loss"], trial.metrics["base_eval_loss"]) == pytest.approx((loss, base_loss), abs=1e-5)
    assert trial.metrics["eval_bits_per_byte"] == pytest.approx(bits / sum(len(a.encode()) for _, a in HELD_OUT))


def test_a_trial_that_is_resumed_after_its_best_step_still_ends_with_it(sweeps, monkeypatch):
    data = {"data.train": write_pairs(sweeps.folder / "train.jsonl", TRAIN), "adapter.dropout": 0.2}
    data |= {"data.eval": write_pairs(sweeps.folder / "eval.jsonl", WORSENING), "execution.save_every": 1e-9}
    settings = data | {"train.steps": 12, "train.eval_every": 1, "optimizer.lr": 0.002}
    (unbroken,) = sweeps.run(settings, name="unbroken")
    assert unbroken.metrics["best_step"] < 9
    interrupt(sweeps, settings, monkeypatch, 0, 10)
    (resumed,) = sweeps.run(settings)
    assert "from its checkpoint at step 9" in sweeps.output
    assert resumed.evaluations == unbroken.evaluations
    files = (sweeps.adapter(resumed, name) / "adapter_model.safetensors" for name in ("sweep", "unbroken"))
    assert len({file.read_bytes() for file in files}) == 1


def test_loss_scaling_leaves_the_gradient_as_it_is_in_fp32(sweeps):
    full, half = sweeps.run({"space.model.precision": ["fp32", "fp16"], "search.sampler": "grid", "train.steps": 1})
    assert sweeps.curve(half, "grad_norm") == pytest.approx(sweeps.curve(full, "grad_norm"), rel=0.01)


def test_dropout_drops_something_else_at_each_step(sweeps):
    one = {"data.train": write_pairs(sweeps.folder / "one.jsonl", TRAIN[:1]), "data.eval": "none"}
    (trial,) = sweeps.run(one | {"adapter.dropout": 0.5, "optimizer.lr": 1e-12, "train.batch_size": 1})
    assert len({round(norm, 4) for norm in sweeps.curve(trial, "grad_norm").values()}) == 4


def rates(make_schedule, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    schedule, found = make_schedule(optimizer), []
    for _ in range(steps):
        found.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    return found


@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "step"])
def test_the_schedules_are_the_usual_ones(name, warmup):
    settings = OptimizerConfig(lr=0.5, schedule=name, warmup=warmup / 21, step_size=4, gamma=0.3)
    rising = rates(lambda o: torch.optim.lr_scheduler.LinearLR(o, 1 / (warmup + 1), total_iters=warmup), warmup)
    if name == "step":
        falling = rates(lambda o: torch.optim.lr_scheduler.StepLR(o, 4, 0.3), 21 - warmup)
    else:
        falling = rates(lambda o: transformers.get_scheduler(name, o, warmup, 21), 21)[warmup:]
    assert [learning_rate(settings, step, 21) for step in range(1, 22)] == pytest.approx(rising + falling)


@pytest.mark.parametrize(("examples", "epochs", "steps"), [(10, 1, 3), (8, 1, 2), (10, 2.5, 7), (1, 0.1, 1)])
def test_epochs_see_every_example(examples, epochs, steps):
    assert TrainConfig(epochs=epochs, batch_size=4).total_steps(examples) == steps


def test_a_resumed_tpe_sweep_goes_on_as_an_unbroken_one(sweeps, monkeypatch):
    space = {"space.optimizer.lr": {"low": 1e-5, "high": 0.1, "log": True}, "space.optimizer.eps": [0.0, 1e-8, 1e-4]}
    settings = space | {"search.trials": 10, "train.steps": 8, "search.pruner": "median"}
    unbroken = sweeps.run(settings, name="unbroken")
    assert {trial.state for trial in unbroken} == {"complete", "pruned", "failed"}
    assert sum(trial.draw is None for trial in unbroken) >= 5

    for number in (2, 5, 7):
        interrupt(sweeps, settings, monkeypatch, number, 1)
    resumed = sweeps.run(settings)
    assert [(t.params, t.state, t.evaluations) for t in resumed] == [
        (t.params, t.state, t.evaluations) for t in unbroken
    ]


PRUNERS = {
    "median": lambda: optuna.pruners.MedianPruner(n_startup_trials=2),
    "halving": lambda: optuna.pruners.SuccessiveHalvingPruner(25, 2),
    "hyperband": lambda: optuna.pruners.HyperbandPruner(25, 100, 2),
}


@pytest.mark.parametrize("name", PRUNERS)
def test_a_named_pruner_stops_what_optuna_would_whatever_the_trials_lengths(name):
    draw = random.Random(0)
    shapes = [(draw.uniform(1, 2), draw.uniform(0, 2)) for _ in range(30)]
    curves = [{mark: end + gain / math.sqrt(mark) for mark in range(5, 101, 5)} for end, gain in shapes]

    def objective(asked):
        for mark, loss in curves[asked.number].items():
            asked.report(loss, mark)
            if mark < 100 and asked.should_prune():
                raise optuna.TrialPruned
        return loss

    study = optuna.create_study(study_name="sweep", pruner=PRUNERS[name]())
    study.optimize(objective, len(curves))

    spec = load_spec({"model.name": "a/b", "data.train": "d.csv", "search.pruner": name})
    pruner, trials = choose_pruner(spec), []
    for number, curve in enumerate(curves):
        scale = draw.choice([1, 3])
        trial = Trial(number=number, params={}, config=spec.trial({}), config_digest="", data_digest="")
        trials.append(trial)
        trial.total_steps = 100 * scale
        for mark, loss in curve.items():
            trial.evaluations[mark * scale] = loss
            if mark < 100 and pruner(trial, trials):
                break
        trial.state = "complete" if mark == 100 else "pruned"
    assert [5 * len(trial.evaluations) for trial in trials] == [theirs.last_step for theirs in study.trials]
    assert 5 < sum(trial.state == "pruned" for trial in trials) < 28
