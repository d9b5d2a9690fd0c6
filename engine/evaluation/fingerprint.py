"""Telling whether today's code would train and score a trial as the code that ran it did."""

import hashlib
from pathlib import Path

from engine import protocol
from engine.data.tokens import Examples
from engine.evaluation.questions import first_questions
from engine.evaluation.scoring import mean_loss
from engine.facts import Fingerprint
from engine.model.chat_settings import prints_date
from engine.planning.splitting import layers_for_inference
from engine.runtime.cache import WorkerCache


def fingerprint_of(job: protocol.Train | protocol.TakeFingerprint, worker: WorkerCache) -> Fingerprint:
    model_info = worker.model_info(job.config.model)
    facts = model_info.facts
    layers = [(layer.path, layer.inputs, layer.outputs, layer.count) for layer in facts.targets(job.config.adapter)]
    adapted = (sorted(layers), facts.tokens.trained_rows(job.config.adapter))
    return Fingerprint(
        train=worker.tokens(job.train, model_info).digest,
        held_out=worker.tokens(job.held_out, model_info).digest if job.held_out else None,
        adapter=hashlib.sha256(repr(adapted).encode()).hexdigest()[:16],
    )


def take_fingerprint(job: protocol.TakeFingerprint, worker: WorkerCache) -> protocol.Fingerprinted:
    config = job.config
    model_info = worker.model_info(config.model)
    examples = Examples(worker.tokens(job.train, model_info), config.data.cutoff_len, config.train.takes)
    base_loss = None
    if job.with_base_loss and job.held_out:
        held_out = Examples(worker.tokens(job.held_out, model_info), config.data.eval_cutoff)
        layers = layers_for_inference(config.model, model_info.facts, worker.device.memories)
        base = worker.base(config.model, layers)
        base_loss = mean_loss(base.model, base, held_out, worker)
        if layers:  # other workers may need those GPUs next
            del base
            worker.drop_base()
    replies = model_info.chat.replies
    questions = []
    if job.held_out and config.generation.examples:
        path = Path(job.held_out.path)
        questions = first_questions(model_info.chat, path, config.generation.examples, config.data.eval_cutoff)
    return protocol.Fingerprinted(
        fingerprint=fingerprint_of(job, worker),
        counts=examples.counts,
        base_loss=base_loss,
        facts=model_info.facts,
        prints_date=prints_date(model_info.chat.tokenizer),
        references=[replies.reference(question.history.messages[-1]) for question in questions],
        rewrites_answers=replies.drops_markup or any(question.history.uses_tools for question in questions),
    )
