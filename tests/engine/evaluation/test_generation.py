"""Answers made together, behind one copy of their prompts' start, against plain `transformers` + `peft` alone."""

import numpy as np
import pytest

from engine.evaluation.generation import generate_all
from engine.model import kv_cache
from engine.model.adapters import adapted
from engine.model.kv_cache import AnswerCache
from engine.model.tiny import save_random_model
from engine.protocol import Plan
from tests.engine import plain
from tests.engine.families import SHARP, SMALL_FAMILIES

LEAN = Plan(micro_batch_size=4, packed=True, shared=True)
# So many that answers end at different times.
STOPS = set(range(3, 259, 12)) | {1}
MOST = 40


def prompts_behind(common):
    random = np.random.default_rng(0)
    start = random.integers(3, 259, common).tolist()
    prompts = [(*start, *random.integers(3, 259, length).tolist()) for length in (9, 1, 14, 3, 3, 20, 6, 2, 11)]
    return [*prompts, prompts[2][:-4], prompts[0]]


@pytest.fixture
def answers(tmp_path):
    """Checks the answers, and returns the base, their tokens, and the number of tokens in each of our passes."""

    def run(family, plan, prompts, **steering):
        folder = save_random_model(tmp_path / "model", family, **SHARP | SMALL_FAMILIES[family])
        config = plain.config_for(folder)
        base, passes = plain.load_base(config), []
        base.model.generation_config.update(eos_token_id=sorted(STOPS), **steering)
        with adapted(base.model, base.model_info.facts, config, []) as adapter:
            plain.stir(adapter)
            adapter.save(tmp_path / "adapter")
            generate_all(adapter.model, base, plan, prompts[:1], 1, lambda _: None)  # the self-check
            base.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
            ours = generate_all(adapter.model, base, plan, prompts, MOST, lambda _: None)
        stock, tokenizer = plain.stock_model(folder, tmp_path / "adapter"), base.model_info.chat.tokenizer
        theirs = {prompt: plain.stock_answer(stock, prompt, MOST, STOPS) for prompt in prompts}
        if not steering:
            assert ours == {
                p: (tokenizer.decode(t, skip_special_tokens=True), len(t) < MOST) for p, t in theirs.items()
            }
        return base, list(theirs.values()), passes

    return run


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2"])
def test_a_common_start_runs_once_and_an_ended_answer_leaves(answers, family, monkeypatch):
    monkeypatch.setattr(kv_cache, "_GROWTH", 5)
    prompts = prompts_behind(30)
    _, tokens, (read, *steps) = answers(family, LEAN, prompts)
    assert len({len(own) for own in tokens}) > 1
    assert read <= len({prompt[: at + 1] for prompt in prompts for at in range(len(prompt))}) + 1
    assert steps == [sum(len(own) > done for own in tokens) for done in range(min(max(map(len, tokens)), MOST - 1))]


@pytest.mark.parametrize("common", [0, 30])
@pytest.mark.parametrize(
    "plan",
    [Plan(micro_batch_size=2), LEAN.model_copy(update={"pass_tokens": 160, "checkpointing": "offload"})],
    ids=str,
)
def test_other_plans_give_the_same_answers(answers, plan, common):
    answers("llama", plan, prompts_behind(common))


def test_a_decoder_that_fails_its_check_is_not_used(answers, monkeypatch):
    advance = AnswerCache.advance

    def one_late(*arguments):
        rows, positions = advance(*arguments)
        return rows, positions + 1

    monkeypatch.setattr(AnswerCache, "advance", one_late)
    base, _, _ = answers("llama", LEAN, prompts_behind(30))
    assert base.answers_leanly == {True: False}


def test_a_checkpoint_that_steers_its_answers_is_left_to_transformers(answers):
    prompts = prompts_behind(30)
    _, _, passes = answers("llama", LEAN, prompts, suppress_tokens=[5])
    assert passes[0] >= 30 * len(set(prompts))
