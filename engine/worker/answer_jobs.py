"""The jobs that use a finished adapter: scoring a file with it, and answering prompts."""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from engine import protocol
from engine.config import TrialConfig
from engine.data.batches import split
from engine.data.chat import UnrenderableError
from engine.data.conversation import Conversation, read_conversations
from engine.data.cutting import ANSWER, BAD, GOOD
from engine.data.tokens import Examples
from engine.errors import InputError
from engine.export.check import load_adapter, mean_loss
from engine.model.base import Base
from engine.training import answering, reference_examples
from engine.training.decoding import Prompt, is_exact
from engine.training.evaluation import score_each
from engine.worker.workbench import Workbench

_TOKENS_AN_EXAMPLE = 512
_BATCHES_A_WINDOW = 4


def _plan(model: Any, base: Base, size: int, sample: Prompt) -> protocol.Plan:
    """With tiles, in case the examples are long."""
    lean = is_exact(model, base, sample)
    return protocol.Plan(
        micro_batch_size=size * _BATCHES_A_WINDOW,
        pass_tokens=size * _TOKENS_AN_EXAMPLE,
        checkpointing="offload",
        packed=lean,
        shared=lean,
    )


def _loaded(config: TrialConfig, bench: Workbench) -> Base:
    bench.channel.enter("load")
    bench.meter.cap(config.limits.memory_bytes)
    base = bench.fresh_base(config.model)
    bench.channel.enter("eval")
    return base


class _Assessment:
    def __init__(self, job: protocol.Assess, bench: Workbench) -> None:
        self.job, self.bench, self.done = job, bench, 0
        outline = bench.outline(job.config.model)
        self.tokens, self.chat = bench.tokens(job.data, outline), outline.chat
        self.cutoff = outline.facts.scoring_cutoff(job.config)
        self.examples = Examples(self.tokens, self.cutoff, "all" if job.preferences else "good")

    def _advance(self, count: int) -> None:
        self.done += count
        self.bench.channel.beat(self.done)

    def score(self, model: Any, base: Base) -> tuple[np.ndarray, np.ndarray]:
        found, tokens = np.zeros((2, len(self.examples), 2))
        plan = _plan(model, base, self.job.batch_size, tuple(self.examples[0].ids.tolist()))
        for window in map(list, split(range(len(self.examples)), plan.micro_batch_size)):
            examples = [self.examples[at] for at in window]
            found[window], tokens[window] = score_each(model, base, plan, examples, lambda: self._advance(0))
            self._advance(len(window))
        return found, tokens

    def prompts(self, among: Callable[[int], bool], most: int | None) -> dict[int, Prompt]:
        conversations = ((at, c) for at, c in enumerate(read_conversations(Path(self.job.data.path))) if among(at))
        prompts = ((at, answering.scored_prompt(self.chat, c, self.cutoff)) for at, c in conversations)
        return dict(islice(((at, prompt) for at, prompt in prompts if prompt), most))

    def answer(self, model: Any, base: Base, prompts: dict[int, Prompt]) -> dict[int, protocol.Reply]:
        job, beat = self.job, self.bench.channel.beat
        replies = _answer(model, base, [*prompts.values()], job.config, job.batch_size, lambda n: beat(self.done + n))
        self._advance(len({*prompts.values()}))
        return dict(zip(prompts, replies, strict=True))

    def sizes(self) -> list[float]:
        """Each good answer's share of the exact number of bytes."""
        tokenizer, examples = self.chat.tokenizer, (self.examples[at] for at in range(len(self.examples)))
        sizes = [0 if e.bad else len(tokenizer.decode(e.ids[e.kinds == ANSWER]).encode()) for e in examples]
        scale = self.examples.good().answer_bytes(tokenizer) / max(sum(sizes), 1)
        return [size * scale for size in sizes]


def assess(job: protocol.Assess, bench: Workbench) -> protocol.Assessed:
    work, config = _Assessment(job, bench), job.config
    examples, described = work.examples, work.tokens.describe()
    if not len(examples.good()):
        why = "; ".join(described.unrendered) or f"none keeps any of its answer within {work.cutoff:,} tokens"
        raise InputError(f"no example can be scored: {why}")
    base = _loaded(config, bench)
    before, tokens = work.score(base.model, base)
    prompts = work.prompts(lambda _: True, job.answers)
    base_replies, reference = work.answer(base.model, base, prompts), before
    if config.adapter.init_from and tokens[:, BAD].any():
        reference, _ = work.score(load_adapter(base.model, Path(config.adapter.init_from), whole=False), base)
        del base
        base = _loaded(config, bench)
    model = load_adapter(base.model, Path(job.adapter))
    after, _ = work.score(model, base)
    if job.hardest:
        losses = -after[:, GOOD] / np.maximum(tokens[:, GOOD], 1)
        hardest = [at for at in dict.fromkeys(examples.conversations[np.argsort(-losses)].tolist()) if at >= 0]
        prompts |= work.prompts(set(hardest[: job.hardest]).__contains__, None)
    scored = zip(examples.conversations.tolist(), tokens, work.sizes(), before, after, after - reference, strict=True)
    return protocol.Assessed(
        cutoff=work.cutoff,
        counts=examples.good().counts,
        unrendered=described.unrendered,
        losses=[
            protocol.ExampleLoss(
                conversation=at,
                tokens=int(counts[GOOD]),
                size=size,
                base=-was[GOOD],
                adapter=-now[GOOD],
                good_reward=rewards[GOOD] if counts[GOOD] else None,
                bad_reward=rewards[BAD] if counts[BAD] else None,
            )
            for at, counts, size, was, now, rewards in scored
        ],
        replies=work.answer(model, base, prompts),
        base_replies=base_replies,
    )


def _answer(
    model: Any, base: Base, prompts: Sequence[Prompt], config: TrialConfig, size: int, beat: Callable[[int], None]
) -> list[protocol.Reply]:
    if not prompts:
        return []
    plan = _plan(model, base, size, prompts[0])
    found = answering.answer_all(model, base, plan, prompts, config.generation.max_new_tokens, beat)
    return [protocol.Reply(text=found[prompt][0], ended=found[prompt][1]) for prompt in prompts]


def check(job: protocol.Check, bench: Workbench) -> protocol.Checked:
    saved, base = reference_examples.load(Path(job.adapter)), _loaded(job.config, bench)
    loss = mean_loss(load_adapter(base.model, Path(job.adapter)), base, saved.examples, bench)
    return protocol.Checked(loss=loss, expected_loss=saved.loss, facts=base.outline.facts)


def _was_trained_plain(adapter: str) -> bool:
    return reference_examples.load(Path(adapter)).plain


def _whole_prompt(conversation: Conversation, plain: bool, base: Base, config: TrialConfig) -> Prompt:
    try:
        prompt = base.outline.chat.prompt_ids(conversation.messages, plain, conversation.tools)
    except UnrenderableError as error:
        raise InputError(str(error)) from None
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) >= (positions := base.outline.facts.longest_input(config)):
        raise InputError(f"the prompt has {len(prompt):,} tokens, and the model only {positions:,} positions")
    return tuple(prompt)


def generate(job: protocol.Generate, bench: Workbench) -> protocol.Generated:
    base, most = bench.fresh_base(job.config.model), job.config.generation.max_new_tokens
    prompt = _whole_prompt(Conversation(job.messages), _was_trained_plain(job.adapter), base, job.config)
    bench.channel.enter("eval")
    (before,) = answering.generate(base.model, base, [prompt], most)
    (after,) = answering.generate(load_adapter(base.model, Path(job.adapter)), base, [prompt], most)
    return protocol.Generated(base=before, adapter=after)


def predict(job: protocol.Predict, bench: Workbench) -> protocol.Predicted:
    """Holds a few batches at a time: enough to put prompts of like length together."""
    config, plain, base = job.config, _was_trained_plain(job.adapter), _loaded(job.config, bench)
    model = load_adapter(base.model, Path(job.adapter))
    conversations = islice(read_conversations(Path(job.questions)), job.skip, None)
    while window := list(islice(conversations, job.batch_size * _BATCHES_A_WINDOW)):
        prompts, replies = {}, {}
        for at, conversation in enumerate(window):
            try:
                prompts[at] = _whole_prompt(conversation, plain, base, config)
            except InputError as error:
                replies[at] = protocol.Reply(problem=str(error))
        answers = _answer(model, base, [*prompts.values()], config, job.batch_size, lambda _: bench.channel.beat())
        replies |= zip(prompts, answers, strict=True)
        bench.channel.send(protocol.Replied(replies=[replies[at] for at in range(len(window))]))
    return protocol.Predicted()
