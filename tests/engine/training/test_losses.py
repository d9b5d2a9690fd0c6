"""The preference losses against TRL's trainers, under every execution plan."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.data.batches import labelled_tokens
from engine.data.cutting import ANSWER, CONTEXT, Example
from engine.failures.modes import FastPathError
from engine.model import attention
from engine.model.adapters import adapted
from engine.model.tiny import save_random_model
from engine.planning.sizes import small_pieces
from engine.protocol import Plan
from engine.scores import summarize_rewards
from engine.training import reference
from engine.training.backward import Passes
from engine.training.losses import LOSSES
from engine.training.self_check import check_plan
from tests.engine import plain

BETA = 0.3
SHARED = Plan(micro_batch_size=5, packed=True, shared=True)
PLANS = [
    SHARED,
    Plan(micro_batch_size=2, packed=True, shared=True, checkpointing="offload"),
    Plan(micro_batch_size=1, packed=True, checkpointing="recompute"),
    Plan(micro_batch_size=3, packed=True, compile="graphs"),
    Plan(micro_batch_size=2),
]


def joined(prompt, answer, **marks):
    return Example(np.array(prompt + answer), np.array([CONTEXT] * len(prompt) + [ANSWER] * len(answer)), **marks)


def rows():
    """The prompts begin alike, and so do a pair's answers."""
    random = np.random.default_rng(0)
    return [
        {
            name: start + random.integers(3, 259, random.integers(1, 16)).tolist()
            for name, start in (("prompt_ids", [7, 8, 9]), ("chosen_ids", [5]), ("rejected_ids", [5]))
        }
        for _ in range(5)
    ]


ROWS = rows()
PAIRS = [joined(r["prompt_ids"], r["chosen_ids"], rejected=joined(r["prompt_ids"], r["rejected_ids"])) for r in ROWS]
THUMBS = [joined(row["prompt_ids"], row["chosen_ids"], bad=at in (0, 3)) for at, row in enumerate(ROWS)]


def trl_trainer(loss, model, folder, tmp_path):
    import trl
    from datasets import Dataset
    from trl.experimental import cpo, orpo

    trainer, settings, options = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {}),
        "kto": (trl.KTOTrainer, trl.KTOConfig, {}),
        "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {}),
        "simpo": (cpo.CPOTrainer, cpo.CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0.0}),
    }[loss]
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    return trainer(
        model,
        args=settings(output_dir=str(tmp_path), beta=BETA, **options),
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 2),
        processing_class=plain.transformers.AutoTokenizer.from_pretrained(folder),
    )


def trl_loss(loss, trainer, examples):
    """Of one batch, taken whole."""
    if loss == "dpo":
        return trainer.compute_loss(trainer.model, trainer.data_collator(ROWS))
    if loss == "kto":
        sides = ("chosen_ids", "rejected_ids") if examples is PAIRS else ("chosen_ids",)
        answers = [(row["prompt_ids"], row[side]) for side in sides for row in ROWS]
        labels = [True] * 5 + [False] * 5 if examples is PAIRS else [not example.bad for example in examples]
        unpaired = [
            {"prompt_ids": prompt, "completion_ids": answer, "KL_completion_ids": answers[at - 1][1], "label": label}
            for at, ((prompt, answer), label) in enumerate(zip(answers, labels, strict=True))
        ]
        found = trainer.compute_loss(trainer.model, trainer.data_collator(unpaired))
        assert trainer._metrics["eval"]["kl"][-1] > 0.1, "a baseline of 0 would prove little"
        return found
    chosen, rejected = plain.padded(examples), plain.padded([example.rejected for example in examples])
    batch = {f"chosen_{k}": v for k, v in chosen.items()} | {f"rejected_{k}": v for k, v in rejected.items()}
    if loss == "simpo":
        return trainer.get_batch_loss_metrics(trainer.model, batch)[0]
    # TRL's cross-entropy takes in the prompt. Ours is the stock one, of the answer.
    trainer.padding_value = 1
    ratio = trainer.odds_ratio_loss(*trainer.concatenated_forward(trainer.model, batch)[:2])[0]
    return trainer.model(**chosen).loss - ratio.mean()


@contextmanager
def moved(base, config, examples):
    """An adapter that has left its start and likes all of these answers more, and its reference under each plan."""
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        references = {plan: reference.Reference(base, adapter, plan, config, lambda: None) for plan in PLANS}
        start = adapter.weights.clone()
        adapter.weights += 0.02 * torch.randn(len(start), generator=torch.Generator().manual_seed(2))
        Passes(base, adapter, PLANS[-1]).backward([replace(e, rejected=None, bad=False) for e in examples])
        adapter.weights -= 0.003 * adapter.gradients.sign()
        yield adapter, references, start


def step(base, adapter, plan, config, references, examples):
    passes = Passes(base, adapter, plan, train=config.train)
    with small_pieces(7), passes.training():
        anchor = references[plan].log_probs(examples) if LOSSES[config.train.loss].needs_reference else None
        adapter.gradients.zero_()
        return passes.backward(examples, known=anchor).item(), passes.rewards.numpy()


def compare(loss, examples, folder, tmp_path, settings=()):
    config = plain.config_for(folder, {"train.loss": loss, "train.beta": BETA} | dict(settings))
    base = plain.load_base(config)
    with moved(base, config, examples) as (adapter, references, start):
        now = adapter.weights.clone()
        adapter.weights.copy_(start)
        adapter.save(tmp_path / "start")
        adapter.weights.copy_(now)
        stock = plain.stock_model(folder, tmp_path / "start")
        trainer = trl_trainer(loss, stock, folder, tmp_path)  # takes its reference from the adapter as it is
        stock.eval()
        theirs = [stock.get_parameter(name).requires_grad_() for name in adapter.parameters]
        for parameter, ours in zip(theirs, adapter.parameters.values(), strict=True):
            parameter.data = ours.data.clone()
        expected_loss = trl_loss(loss, trainer, examples)
        expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(expected_loss, theirs)])
        for plan in PLANS:
            for known in base.scores._values.values():
                known.clear()
            found, rewards = step(base, adapter, plan, config, references, examples)
            assert found == pytest.approx(expected_loss.item(), rel=1e-4), plan
            assert plain.relative_error(adapter.gradients, expected) < 1e-3, plan
            assert torch.equal(adapter.weights, now)
    return trainer, summarize_rewards(rewards, labelled_tokens(examples) > 0)


@pytest.mark.parametrize(
    ("loss", "examples"),
    [("orpo", PAIRS), ("simpo", PAIRS), ("kto", PAIRS), ("kto", THUMBS)],
    ids=["orpo", "simpo", "kto on pairs", "kto on thumbs"],
)
def test_loss_and_gradient_are_trls_however_the_batch_is_split(loss, examples, tiny, tmp_path):
    compare(loss, examples, tiny, tmp_path)


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("mistral", {"sliding_window": 6})])
def test_dpo_and_its_rewards_are_trls(family, options, tmp_path):
    folder = save_random_model(tmp_path / "model", family, initializer_range=0.2, **options)
    trainer, ours = compare("dpo", PAIRS, folder, tmp_path)
    theirs = {name: values[-1] for name, values in trainer._metrics["eval"].items()}
    assert ours["preference_accuracy"] == pytest.approx(theirs["rewards/accuracies"])
    for own, their in (("chosen", "chosen"), ("rejected", "rejected"), ("margin", "margins")):
        assert BETA * ours[f"reward_{own}"] == pytest.approx(theirs[f"rewards/{their}"], abs=1e-3)


def test_a_continued_adapter_is_its_own_reference_as_in_trl(tiny, tmp_path):
    config = plain.config_for(tiny)
    base = plain.load_base(config)
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        plain.stir(adapter)
        adapter.save(tmp_path / "first")
    compare("dpo", PAIRS, tiny, tmp_path, {"adapter.init_from": str(tmp_path / "first")})


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter.method": "dora"},
        {"model.quantization": "int8"},
        {"model.quantization": "nf4"},
        {"adapter.dropout": 0.5},
    ],
    ids=str,
)
def test_dpo_starts_at_log_two(settings, tiny):
    config = plain.config_for(tiny, {"train.loss": "dpo"} | settings)
    base = plain.load_base(config)
    with moved(base, config, PAIRS) as (adapter, references, start):
        assert abs(step(base, adapter, SHARED, config, references, PAIRS)[1]).max() > 0.1
        adapter.weights.copy_(start)
        loss, rewards = step(base, adapter, SHARED, config, references, PAIRS)
    assert loss == pytest.approx(np.log(2), abs=1e-5)
    assert abs(rewards).max() < 1e-4


def test_the_reference_of_a_prefix_is_the_base_and_is_computed_once_for_all_trials(tiny):
    base, rows_seen, found = plain.load_base(plain.config_for(tiny)), [], []
    base.model.get_input_embeddings().register_forward_hook(lambda _, given, __: rows_seen.append(len(given[0])))
    for settings, batch in (({"adapter.method": "prefix"}, PAIRS[:3]), ({"adapter.rank": 2, "seed": 1}, PAIRS[::-1])):
        config = plain.config_for(tiny, {"train.loss": "dpo"} | settings)
        with adapted(base.model, base.model_info.facts, config, []) as adapter:
            found.append(reference.Reference(base, adapter, PLANS[-1], config, lambda: None).log_probs(batch).reference)
    assert sum(rows_seen) == 2 * len(PAIRS)
    with torch.no_grad():
        stock = [[-base.model(**plain.padded([side])).loss.item() for side in pair.sides] for pair in PAIRS[::-1]]
    assert found[1] == pytest.approx(stock * labelled_tokens(PAIRS[::-1]), rel=1e-5)


def test_a_step_runs_each_token_once(tiny):
    config = plain.config_for(tiny, {"train.loss": "dpo"})
    base, seen = plain.load_base(config), []
    with moved(base, config, PAIRS) as (adapter, references, _):
        step(base, adapter, SHARED, config, references, PAIRS)
        base.model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
        step(base, adapter, SHARED, config, references, PAIRS)
    starts = {tuple(side.ids[: end + 1]) for pair in PAIRS for side in pair.sides for end in range(len(side))}
    assert seen == [len(starts)]


def test_the_self_check_catches_a_model_that_does_not_pass_the_sharing_on(tiny, monkeypatch):
    attend = attention._attend

    def unaware(*arguments, spread=None, spread_bounds=None, example_bounds, **options):
        bounds = example_bounds.clamp(max=arguments[1].shape[2])
        return attend(*arguments, example_bounds=bounds, **options)

    monkeypatch.setattr(attention, "_attend", unaware)
    config = plain.config_for(tiny)
    base = plain.load_base(config)
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        check_plan(base, adapter, SHARED.model_copy(update={"shared": False}), PAIRS[0], None)
        with pytest.raises(FastPathError):
            check_plan(base, adapter, SHARED, PAIRS[0], None)
