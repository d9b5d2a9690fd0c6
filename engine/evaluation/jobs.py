"""The jobs that use a finished adapter: scoring a file with it, and answering prompts."""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from engine import protocol
from engine.config import TrialConfig, new_tokens_for
from engine.data.batches import split
from engine.data.conversation import Conversation, read_conversations
from engine.data.templates.template import UnrenderableError
from engine.data.tokens import Examples
from engine.errors import InputError
from engine.evaluation.check_text import load_check_text, make_check_text
from engine.evaluation.decoding import Prompt, is_exact
from engine.evaluation.generation import generate_all, generate_stock
from engine.evaluation.questions import Question, answer_questions, first_questions, questions_of, with_shots
from engine.evaluation.scoring import Scored, example_scores, mean_loss, score_each
from engine.model.base import Base, ScoreKey
from engine.model.saved_adapters import load_adapter
from engine.runtime.cache import WorkerCache
from engine.scores import BAD, GOOD

_TOKENS_AN_EXAMPLE = 512
_BATCHES_A_WINDOW = 4


def _plan(model: Any, base: Base, size: int, sample: Prompt) -> protocol.Plan:
    """Return a plan for inference. It offloads, which also tiles the MLPs, in case the examples are long."""
    lean = is_exact(model, base, sample)
    return protocol.Plan(
        micro_batch_size=size * _BATCHES_A_WINDOW,
        pass_tokens=size * _TOKENS_AN_EXAMPLE,
        checkpointing="offload",
        packed=lean,
        shared=lean,
        kernel=base.kernel,
    )


def _loaded(config: TrialConfig, worker: WorkerCache) -> Base:
    worker.channel.enter("load")
    worker.meter.cap(config.limits.memory_bytes)
    base = worker.fresh_base(config.model)
    worker.channel.enter("eval")
    return base


class _Assessment:
    def __init__(self, job: protocol.Assess | protocol.AssessBaselines, worker: WorkerCache) -> None:
        self.job = job
        self.worker = worker
        self.done = 0
        model_info = worker.model_info(job.config.model)
        self.tokens = worker.tokens(job.data, model_info)
        self.chat = model_info.chat
        self.cutoff = model_info.facts.scoring_cutoff(job.config)
        self.examples = Examples(self.tokens, self.cutoff, "all" if job.preferences else "good")
        self.limit = job.config.generation.limit
        if isinstance(job, protocol.Assess) and job.fits_limit:
            self.limit = max(self.limit, new_tokens_for(self.tokens.longest_answer(), self.cutoff))

    def _advance(self, count: int) -> None:
        self.done += count
        self.worker.channel.heartbeat(self.done)

    def score(self, model: Any, base: Base) -> tuple[np.ndarray, np.ndarray]:
        found, tokens = np.zeros((2, len(self.examples), 2))
        plan = _plan(model, base, self.job.batch_size, tuple(self.examples[0].ids.tolist()))
        for window in map(list, split(range(len(self.examples)), plan.micro_batch_size)):
            examples = [self.examples[at] for at in window]
            found[window], tokens[window] = score_each(model, base, plan, examples, lambda: self._advance(0))
            self._advance(len(window))
        return found, tokens.astype(int)

    def base_as_a_trial_scored_it(self) -> Scored | None:
        """Return the base model's scores on these examples, if a trial on this worker has computed them."""
        config = self.job.config
        is_int8 = self.worker.model_info(config.model).facts.quantization(config) == "int8"
        for packed in (True, False):
            key = ScoreKey(
                kind="held_out",
                int8_threshold=config.model.int8_threshold if is_int8 else None,
                data_digest=self.job.data.digest,
                cutoff=self.cutoff,
                packed=packed,
            )
            scored = self.worker.scores(config.model).find(key)
            if scored and len(scored[0]) == len(self.examples):  # a trial also scores any bad answers
                return scored
        return None

    def first_questions(self) -> list[Question]:
        return first_questions(self.chat, Path(self.job.data.path), self.job.answers, self.cutoff)

    def hardest_questions(self, count: int, nats: np.ndarray, tokens: np.ndarray) -> list[Question]:
        losses = nats / np.maximum(tokens, 1)
        numbers = dict.fromkeys(self.examples.conversations[np.argsort(-losses)].tolist())
        hardest = [number for number in numbers if number >= 0][:count]
        conversations = enumerate(read_conversations(Path(self.job.data.path)))
        return list(questions_of(self.chat, (one for one in conversations if one[0] in hardest), self.cutoff))

    def answer(self, model: Any, base: Base, questions: Sequence[Question]) -> list[protocol.Answer]:
        if not questions:
            return []
        heartbeat = self.worker.channel.heartbeat
        plan = _plan(model, base, self.job.batch_size, questions[0].prompt)
        answers = answer_questions(model, base, plan, questions, self.limit, lambda done: heartbeat(self.done + done))
        self._advance(len({question.prompt for question in questions}))
        return answers


def assess(job: protocol.Assess, worker: WorkerCache) -> protocol.Assessed:
    work = _Assessment(job, worker)
    config = job.config
    examples = work.examples
    described = work.tokens.describe()
    if not len(examples.good()):
        why = "; ".join(described.unrendered) or f"none keeps any of its answer within {work.cutoff:,} tokens"
        raise InputError(f"no example can be scored: {why}")
    base = _loaded(config, worker)
    before, tokens = work.score(base.model, base)
    questions = work.first_questions()
    base_answers = work.answer(base.model, base, questions) if job.base_answers else []
    reference = before
    if config.adapter.init_from and tokens[:, BAD].any():
        reference, _ = work.score(load_adapter(base.model, Path(config.adapter.init_from), whole=False), base)
        del base
        base = _loaded(config, worker)
    model, after = base.model, before
    if job.adapter:
        model = load_adapter(base.model, Path(job.adapter))
        after, _ = work.score(model, base)
    if job.hardest:
        questions += work.hardest_questions(job.hardest, nats=-after[:, GOOD], tokens=tokens[:, GOOD])
    return protocol.Assessed(
        cutoff=work.cutoff,
        counts=examples.good().counts,
        unrendered=described.unrendered,
        adapter=example_scores(
            examples, work.chat.tokenizer, (after, tokens), reference if tokens[:, BAD].any() else None
        ),
        base=example_scores(examples, work.chat.tokenizer, (before, tokens)),
        answers=work.answer(model, base, questions),
        base_answers=base_answers,
        max_new_tokens=work.limit,
    )


def assess_baselines(job: protocol.AssessBaselines, worker: WorkerCache) -> protocol.BaselinesAssessed:
    work = _Assessment(job, worker)
    config = job.config
    scored = work.base_as_a_trial_scored_it()
    if scored and not (job.shots or config.adapter.init_from):
        base_scores = example_scores(work.examples, work.chat.tokenizer, scored)
        return protocol.BaselinesAssessed(base=base_scores)
    base = _loaded(config, worker)
    base_scores = example_scores(work.examples, work.chat.tokenizer, scored or work.score(base.model, base))
    questions = work.first_questions()
    positions = base.positions(base.model)
    shots, prompted = with_shots(work.chat, questions, job.shots, cutoff=work.cutoff, room=positions - work.limit)
    few_shot_answers = work.answer(base.model, base, prompted)
    start = None
    start_answers = []
    if config.adapter.init_from:
        model = load_adapter(base.model, Path(config.adapter.init_from), whole=False)
        start = example_scores(work.examples, work.chat.tokenizer, work.score(model, base))
        start_answers = work.answer(model, base, questions)
    return protocol.BaselinesAssessed(
        base=base_scores, shots=shots, few_shot_answers=few_shot_answers, start=start, start_answers=start_answers
    )


def _answer(
    model: Any, base: Base, prompts: Sequence[Prompt], config: TrialConfig, size: int, heartbeat: Callable[[int], None]
) -> list[protocol.Reply]:
    if not prompts:
        return []
    plan = _plan(model, base, size, prompts[0])
    found = generate_all(model, base, plan, prompts, config.generation.limit, heartbeat)
    return [protocol.Reply(text=found[prompt][0], ended=found[prompt][1]) for prompt in prompts]


def check(job: protocol.Check, worker: WorkerCache) -> protocol.Checked:
    saved = load_check_text(Path(job.adapter))
    base = _loaded(job.config, worker)
    loss = mean_loss(load_adapter(base.model, Path(job.adapter)), base, saved.examples, worker)
    return protocol.Checked(loss=loss, expected_loss=saved.loss, facts=base.model_info.facts)


def score_check_text(job: protocol.ScoreCheckText, worker: WorkerCache) -> protocol.Made:
    base = _loaded(job.config, worker)
    sample = Examples(worker.tokens(job.sample, base.model_info), job.config.data.cutoff_len)[0]
    model = load_adapter(base.model, Path(job.adapter))
    path = worker.output()
    path.write_text(make_check_text(model, base, protocol.Plan(micro_batch_size=1), sample), encoding="utf-8")
    return protocol.Made(path=str(path))


def _was_trained_plain(adapter: str) -> bool:
    return load_check_text(Path(adapter)).plain


def _whole_prompt(conversation: Conversation, plain: bool, base: Base, config: TrialConfig) -> Prompt:
    try:
        prompt = base.model_info.chat.prompt_ids(conversation.messages, plain, conversation.tools)
    except UnrenderableError as error:
        raise InputError(str(error)) from None
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) >= (positions := base.model_info.facts.longest_input(config)):
        raise InputError(f"the prompt has {len(prompt):,} tokens, and the model only {positions:,} positions")
    return tuple(prompt)


def generate(job: protocol.Generate, worker: WorkerCache) -> protocol.Generated:
    base = worker.fresh_base(job.config.model)
    most = job.config.generation.limit
    prompt = _whole_prompt(Conversation(job.messages), _was_trained_plain(job.adapter), base, job.config)
    worker.channel.enter("eval")
    (before,) = generate_stock(base.model, base, [prompt], most)
    (after,) = generate_stock(load_adapter(base.model, Path(job.adapter)), base, [prompt], most)
    return protocol.Generated(base=before, adapter=after)


def predict(job: protocol.Predict, worker: WorkerCache) -> protocol.Predicted:
    """Answer the questions, reading a few batches at a time so that prompts of similar length go together."""
    config = job.config
    plain = _was_trained_plain(job.adapter)
    base = _loaded(job.config, worker)
    model = load_adapter(base.model, Path(job.adapter))
    conversations = islice(read_conversations(Path(job.questions)), job.skip, None)
    while window := list(islice(conversations, job.batch_size * _BATCHES_A_WINDOW)):
        prompts = {}
        replies = {}
        for at, conversation in enumerate(window):
            try:
                prompts[at] = _whole_prompt(conversation, plain, base, config)
            except InputError as error:
                replies[at] = protocol.Reply(problem=str(error))
        answers = _answer(
            model, base, [*prompts.values()], config, job.batch_size, lambda _: worker.channel.heartbeat()
        )
        replies |= zip(prompts, answers, strict=True)
        worker.channel.send(protocol.Replied(replies=[replies[at] for at in range(len(window))]))
    return protocol.Predicted()
