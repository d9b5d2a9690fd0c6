"""One attempt at a trial."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from engine.data.batches import Order, labelled_tokens
from engine.data.cutting import Example
from engine.data.tokens import Examples
from engine.evaluation.check_text import make_check_text
from engine.evaluation.fingerprint import fingerprint_of
from engine.evaluation.held_out import Extras, Scorer
from engine.failures.curves import CurveWatch
from engine.failures.modes import FastPathError, TrialError
from engine.model.adapters import Adapter, adapted
from engine.model.base import Base
from engine.protocol import (
    CHECK_FILE,
    Answer,
    Checkpointed,
    ContinueDecision,
    Evaluated,
    Started,
    Stepped,
    Train,
    Trained,
)
from engine.runtime.cache import WorkerCache
from engine.scores import rung_step, summarize_rewards
from engine.training import nonfinite
from engine.training.backward import Passes, ReferenceLogProbs
from engine.training.graphs import Graphs
from engine.training.losses import LOSSES, swing
from engine.training.reference import Reference
from engine.training.self_check import check_plan
from engine.training.state import TrialState, learning_rate
from engine.units import GIB, parse_seconds


def train(job: Train, worker: WorkerCache) -> Trained:
    config = job.config
    model_info = worker.model_info(config.model)
    examples = Examples(worker.tokens(job.train, model_info), config.data.cutoff_len, config.train.takes)
    if not len(examples):
        raise TrialError("bad_data", f"no example keeps any of its answer at data.cutoff_len {config.data.cutoff_len}")
    held_out = None
    if job.held_out:
        cutoff = config.data.eval_cutoff
        held_out = Examples(worker.tokens(job.held_out, model_info), cutoff, "all")

    worker.channel.enter("load")
    worker.meter.follow(worker.torch_devices[: job.plan.devices])
    worker.meter.cap(config.limits.memory_bytes)
    worker.meter.tune_heap(frugal=True)  # loading leaves the most gaps
    base = worker.base(config.model, job.plan.layers)
    worker.meter.tune_heap(frugal=job.measured or job.plan.checkpointing != "none")
    if job.plan.compile == "none":
        base.spare_buffers.clear()  # and with them, earlier trials' graphs
    plan_passed = False
    try:
        scorer = Scorer(job, worker, base, held_out) if held_out else None
        base_scores = scorer.of_base() if scorer else {}
        extras = Extras(job, worker, base)
        with adapted(base.model, model_info.facts, config, base.spare_buffers) as adapter:
            if scorer:
                base_scores = base_scores | scorer.of_reference(adapter.model)
            training = Training(job, worker, base, adapter, examples, scorer)
            plan_passed = training.plan_passed
            return training.run(base_scores | extras.base_scores, extras)
    except FastPathError:
        plan_passed = False
        raise
    finally:
        # The base is scored before the self-check, which needs an adapter on it.
        if not plan_passed:
            base.scores.clear()


@dataclass
class _NonfiniteStepError(Exception):
    batch: Sequence[Example]
    step: int


class Training:
    def __init__(
        self, job: Train, worker: WorkerCache, base: Base, adapter: Adapter, examples: Examples, scorer: Scorer | None
    ) -> None:
        self.job = job
        self.config = job.config
        self.plan = job.plan
        self.worker = worker
        self.channel = worker.channel
        self.meter = worker.meter
        self.base = base
        self.adapter = adapter
        self.examples = examples
        self.scorer = scorer
        self.steps = self.config.train.total_steps(len(examples))
        self.scheduled = self.config.train.eval_steps(self.steps) if scorer else {self.steps}
        self.rungs = {rung_step(share, self.steps) for share in job.rungs} - {self.steps}
        self.scored_rungs = {rung_step(share, self.steps) for share in job.scored_rungs} & self.rungs
        self.generation_steps = self.config.train.generation_steps(self.steps) if job.best_by_answers else frozenset()
        self.order = Order(len(examples), self.config.train.batch_size, self.config.seed)
        self.channel.enter("load")
        capture = self.plan.compile != "none" and base.flash_attention
        self.plan_passed = check_plan(base, adapter, self.plan, examples[0], Graphs(self.meter) if capture else None)
        buffers = adapter.buffers
        buffers.graphs = (buffers.graphs or Graphs(self.meter)) if capture else None
        self.passes = Passes(base, adapter, self.plan, buffers.graphs, self.config.train)
        self.reference = None
        if LOSSES[self.config.train.loss].needs_reference:
            self.reference = Reference(base, adapter, self.plan, self.config, self.channel.heartbeat)
        self.state = TrialState(adapter, self.config)
        if job.checkpoint:
            self.state.load(Path(job.checkpoint))
        self.watch = CurveWatch(preference_swing=swing(self.config.train))
        for step, (loss, grad_norm) in enumerate(self.state.totals.curve, 1):
            self.watch.add(step, loss, grad_norm)
        self.peak = 0
        self.saved_at = time.monotonic()

    def run(self, base_scores: dict[str, float], extras: Extras) -> Trained:
        totals = self.state.totals
        self.channel.send(
            Started(
                steps=self.steps,
                first_step=totals.step + 1,
                counts=self.examples.counts,
                fingerprint=fingerprint_of(self.job, self.worker),
                metrics=base_scores,
            )
        )
        self.meter.release()
        self.meter.cap_allocations()
        first = totals.step if totals.owes_evaluation else totals.step + 1
        for stop in sorted(stop for stop in {*self.scheduled, *self.rungs} if stop >= first):
            self.meter.reset(floor=self.peak)  # the peak is training's, not evaluation's
            try:
                with self.passes.training():
                    while totals.step < stop:
                        self._save_if_due()
                        self._step(totals.step + 1)
            except _NonfiniteStepError as step:
                raise self._blame(step) from None
            if not self.adapter.weights.isfinite().all():
                raise nonfinite.in_update(self.state)
            if self.scorer:
                stopped = self._evaluate(self.scorer, extras)
                if stopped:
                    return stopped
        return self._finish(extras)

    def _step(self, step: int) -> None:
        self.channel.enter("train", step)
        batch = [self.examples[index] for index in self.order.batch(step)]
        reference = self._reference_log_probs(batch)
        began = time.perf_counter()
        loss, grad_norm = self._gradient(batch, reference, step)
        # An fp16 overflow takes the same batch again at a lower scale, so no example and no update is lost.
        while math.isfinite(loss) and not math.isfinite(grad_norm) and self.state.lower_loss_scale():
            loss, grad_norm = self._gradient(batch, reference, step)
        if not math.isfinite(loss + grad_norm):
            raise _NonfiniteStepError(batch, step)
        rewards = self._rewards(batch)
        lr = learning_rate(self.config.optimizer, step, self.steps)
        self.state.update(lr, grad_norm)
        tokens = sum(len(side) for example in batch for side in example.sides if side)
        self._report(step, loss, grad_norm, {"lr": lr} | rewards, tokens, time.perf_counter() - began)
        finding = self.watch.add(step, loss, grad_norm)
        if finding:
            raise TrialError(finding.mode, finding.evidence, finding.remedy)

    def _blame(self, failed: _NonfiniteStepError) -> Exception:
        """Take the step again on the plain plan, which tells a fault of ours from the settings' without retraining."""
        self.passes = Passes(self.base, self.adapter, self.plan.plain, None, self.config.train)
        if self.reference:
            self.reference.plan = self.plan.plain
        with self.passes.training():
            again = partial(self._gradient, failed.batch, self._reference_log_probs(failed.batch), failed.step)
            loss, grad_norm = again()
            if self.plan.has_fast_path and math.isfinite(loss + grad_norm):
                return FastPathError(f"step {failed.step} is finite only on the plain plan", needs_plain_plan=True)
            return nonfinite.in_step(self.state, again, loss, grad_norm)

    def _reference_log_probs(self, batch: Sequence[Example]) -> ReferenceLogProbs | None:
        """Return the reference's log-probabilities.

        This is timed as evaluation: only the first trial to need an example pays, and must not seem the slower for it.
        """
        if not self.reference:
            return None
        began = time.perf_counter()
        reference = self.reference.log_probs(batch)
        self.state.totals.eval_seconds += time.perf_counter() - began
        return reference

    def _gradient(
        self, batch: Sequence[Example], reference: ReferenceLogProbs | None, step: int
    ) -> tuple[float, float]:
        """Leave the batch's gradient in the adapter. Return the loss and the gradient's norm."""
        if self.config.adapter.dropout:
            torch.manual_seed(self.config.seed * 1_000_003 + step)
        gradients = self.adapter.gradients.zero_()
        scale = self.state.totals.loss_scale
        loss = self.passes.backward(batch, scale, reference)
        if scale != 1:
            gradients.div_(scale)
        finite = self.adapter.weights.isfinite().all()
        # The step's one wait for the device. It also brings the verdict on the last step's update.
        values = torch.stack([loss, _norm(gradients), finite.float()]).tolist()
        if not values[2]:
            raise nonfinite.in_update(self.state)
        return values[0], values[1]

    def _rewards(self, batch: Sequence[Example]) -> dict[str, float]:
        if self.config.train.loss == "sft":
            return {}
        found = summarize_rewards(self.passes.rewards.cpu().numpy(), labelled_tokens(batch) > 0)
        return {f"train_{name}": value for name, value in found.items()}

    def _report(
        self, step: int, loss: float, grad_norm: float, others: dict[str, float], tokens: int, seconds: float
    ) -> None:
        totals = self.state.totals
        totals.tokens += tokens
        totals.train_seconds += seconds
        totals.curve.append([loss, grad_norm])
        self.peak = self.meter.peak() - self.adapter.unused_bytes  # which a larger trial left
        self.meter.check()
        print({"step": step, "loss": loss, "grad_norm": grad_norm, "learning_rate": others["lr"]})
        costs = {"memory_gib": self.peak / GIB, "tokens_per_second": tokens / seconds}
        self.channel.send(Stepped(step=step, metrics={"train_loss": loss, "grad_norm": grad_norm} | others | costs))

    def _evaluate(self, scorer: Scorer, extras: Extras) -> Trained | None:
        """Return the attempt's result, if the trial is to stop here."""
        totals = self.state.totals
        event = self._measure(scorer, extras)
        self.channel.send(event)
        decision = self.channel.receive()
        assert isinstance(decision, ContinueDecision)
        totals.owes_evaluation = decision.is_postponed

        scores = event.metrics | decision.figures
        objective = math.inf if decision.cost is None else decision.cost
        is_best = not decision.is_postponed and self.state.is_best(scores, objective, self.job.best_by)
        # What a trial ends with must not depend on where the rungs were.
        is_candidate = event.step in (self.generation_steps or self.scheduled)
        if is_best and is_candidate:
            self.state.keep_as_best(scores, objective, scorer.rows, event.answers)
        if decision.save:
            self._save()
        if decision.go_on:
            return None
        shown = scores | {"best_step": event.step} if is_best else {}
        return Trained(state="stopped", metrics=self._metrics() | shown)

    def _measure(self, scorer: Scorer, extras: Extras) -> Evaluated:
        step = self.state.totals.step
        model = self.adapter.model
        self.channel.enter("eval", step)
        began = time.perf_counter()
        scores = scorer.of(model)
        print({"step": step, "eval_loss": scores["eval_loss"]})
        total = sum(scores.values())
        if not math.isfinite(total):
            scorer = Scorer(
                self.job.model_copy(update={"plan": self.plan.plain}), self.worker, self.base, scorer.examples
            )
            if self.plan.has_fast_path and math.isfinite(sum(scorer.of(model).values())):
                evidence = f"the held-out loss at step {step} is finite only on the plain plan"
                raise FastPathError(evidence, needs_plain_plan=True)
            raise nonfinite.in_scoring(self.adapter, lambda: scorer.of(model), step, total)
        answers = []
        if self.job.best_by_answers and step in self.generation_steps | self.scored_rungs:
            answers = self._generate(extras)
        elif step in self.scored_rungs:
            scores |= extras.scores(model) | {"tokens_per_second": self._metrics()["tokens_per_second"]}
        self.state.totals.eval_seconds += time.perf_counter() - began
        return Evaluated(
            step=step,
            metrics=scores,
            rung=step in self.rungs,
            scored_rung=step in self.scored_rungs,
            extra=step not in self.scheduled,
            answers=answers,
        )

    def _generate(self, extras: Extras) -> list[Answer]:
        began = time.perf_counter()
        answers = extras.answers(self.adapter.model)
        if answers:
            self.state.totals.generation_seconds += time.perf_counter() - began
        return answers

    def _save_if_due(self) -> None:
        if time.monotonic() - self.saved_at > parse_seconds(self.config.execution.save_every):
            self._save()

    def _save(self) -> None:
        self.channel.enter("save", self.state.totals.step)
        path = self.worker.output()
        self.state.save(path)
        self.channel.send(Checkpointed(path=str(path)))
        self.saved_at = time.monotonic()

    def _metrics(self) -> dict[str, float]:
        totals = self.state.totals
        metrics = totals.best | {
            "peak_memory_gib": self.peak / GIB,
            "tokens_per_second": totals.tokens / totals.train_seconds,
            "train_seconds": totals.train_seconds,
            "eval_seconds": totals.eval_seconds,
            "steps": totals.step,
        }
        if totals.generation_seconds:
            metrics["generation_seconds"] = totals.generation_seconds
        if self.state.scales_loss:
            metrics["fp16_overflows"] = totals.overflows
        return metrics

    def _finish(self, extras: Extras) -> Trained:
        if self.state.best_weights is not None:
            self.adapter.set_weights(self.state.best_weights)
        began = time.perf_counter()
        answers = [Answer(**answer) for answer in self.state.totals.best_answers] or self._generate(extras)
        scores = extras.scores(self.adapter.model)
        source = self.scorer.examples if self.scorer else self.examples
        scored = make_check_text(self.adapter.model, self.base, self.plan, source.good()[0])
        self.state.totals.eval_seconds += time.perf_counter() - began
        self.channel.enter("save", self.state.totals.step)
        folder = self.worker.output()
        self.adapter.save(folder)
        (folder / CHECK_FILE).write_text(scored, encoding="utf-8")
        return Trained(
            state="complete",
            metrics=self._metrics() | scores,
            adapter=str(folder),
            answers=answers,
            base_answers=extras.base_answers,
            held_out=self.state.totals.best_rows,
            retain=extras.retain_rows,
        )


def _norm(gradients: torch.Tensor) -> torch.Tensor:
    # In pieces: one long fp32 sum on a CPU loses several digits.
    pieces = [gradients] if gradients.is_cuda else gradients.split(2**16)
    return torch.stack([torch.linalg.vector_norm(piece, dtype=torch.float32) for piece in pieces]).norm()
