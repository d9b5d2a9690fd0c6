"""One attempt at a trial."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from engine.data.batches import Order
from engine.data.cutting import Example
from engine.data.tokens import Examples
from engine.failures.curves import CurveWatch
from engine.failures.modes import FastPathError, TrialError
from engine.model.adapters import Adapter, adapted
from engine.model.base import Base
from engine.protocol import Checkpointed, Evaluated, Started, Stepped, Train, Trained, Verdict
from engine.training import forensics, witness
from engine.training.evaluation import answer_held_out, score
from engine.training.graphs import Graphs
from engine.training.passes import Passes
from engine.training.schedule import learning_rate
from engine.training.self_check import check_plan
from engine.training.state import TrialState
from engine.units import GIB, parse_seconds
from engine.workbench import Workbench


def train(job: Train, bench: Workbench) -> Trained:
    config = job.config
    outline = bench.outline(config.model)
    examples = Examples(bench.tokens(job.train, outline), config.data.cutoff_len)
    if not len(examples):
        raise TrialError("bad_data", f"no example keeps any of its answer at data.cutoff_len {config.data.cutoff_len}")
    held_out = None
    if job.held_out:
        held_out = Examples(bench.tokens(job.held_out, outline), config.data.eval_cutoff_len or config.data.cutoff_len)

    bench.channel.enter("load")
    bench.meter.cap(config.limits.memory_bytes)
    bench.meter.tune_heap(frugal=True)  # loading leaves the most gaps
    base = bench.base(config.model)
    bench.meter.tune_heap(frugal=job.plan.checkpointing != "none")
    if job.plan.compile == "none":
        base.spare_buffers.clear()  # and with them, the last trial's graphs
    scorer = _Scorer(job, bench, base, held_out) if held_out else None
    base_scores = scorer.of_base() if scorer else {}
    with adapted(base.model, outline.facts, config, base.spare_buffers) as adapter:
        return _Attempt(job, bench, base, adapter, examples, scorer).run(base_scores)


class _Scorer:
    def __init__(self, job: Train, bench: Workbench, base: Base, examples: Examples) -> None:
        self._job, self._bench, self._base, self.examples = job, bench, base, examples

    def of(self, model: Any) -> dict[str, float]:
        nats, tokens = score(model, self._base, self._job.plan, self.examples, self._bench.channel.beat)
        self._bench.meter.check()
        size = self.examples.answer_bytes(self._base.outline.chat.tokenizer)
        return {"eval_loss": nats / tokens, "eval_bits_per_byte": nats / math.log(2) / max(size, 1)}

    def of_base(self) -> dict[str, float]:
        config, base = self._job.config, self._base
        threshold = config.model.int8_threshold if base.int8 else None
        key = (
            self._job.held_out,
            config.data.eval_cutoff_len or config.data.cutoff_len,
            threshold,
            self._job.plan.packed,
        )
        if key not in base.scores:
            self._bench.channel.enter("eval")
            self._bench.meter.release()
            self._bench.meter.reset()
            base.scores[key] = {f"base_{name}": value for name, value in self.of(base.model).items()}
        return base.scores[key]


class _Attempt:
    def __init__(
        self, job: Train, bench: Workbench, base: Base, adapter: Adapter, examples: Examples, scorer: _Scorer | None
    ) -> None:
        self.job, self.config, self.plan = job, job.config, job.plan
        self.bench, self.channel, self.meter = bench, bench.channel, bench.meter
        self.base, self.adapter, self.examples, self.scorer = base, adapter, examples, scorer
        self.steps = self.config.train.total_steps(len(examples))
        self.order = Order(len(examples), self.config.train.batch_size, self.config.seed)
        self.passes = self._checked_passes()
        self.state = TrialState(adapter, self.config)
        if job.checkpoint:
            self.state.load(Path(job.checkpoint))
        self.watch = CurveWatch()
        for step, (loss, grad_norm) in enumerate(self.state.tally.curve, 1):
            self.watch.add(step, loss, grad_norm)
        self.peak = 0
        self.saved_at = time.monotonic()

    def _checked_passes(self) -> Passes:
        self.channel.enter("load")
        capture = self.plan.compile != "none" and self.base.flash_attention
        kept = self.adapter.buffers.graphs
        if self.plan not in kept:
            kept.clear()  # first, so that the check has their memory
        check_plan(self.base, self.adapter, self.plan, self.examples[0], Graphs(self.meter) if capture else None)
        if capture and self.plan not in kept:
            kept[self.plan] = Graphs(self.meter)
        return Passes(self.base, self.adapter, self.plan, kept.get(self.plan))

    def run(self, base_scores: dict[str, float]) -> Trained:
        tally = self.state.tally
        self.channel.send(
            Started(steps=self.steps, first_step=tally.step + 1, counts=self.examples.counts, metrics=base_scores)
        )
        self.meter.release()
        self.meter.cap_allocations()
        stops = sorted(self.config.train.eval_steps(self.steps)) if self.scorer else [self.steps]
        for stop in (stop for stop in stops if stop > tally.step):
            self.meter.reset(floor=self.peak)  # the peak is training's, not evaluation's
            with self.passes.training():
                while tally.step < stop:
                    self._save_if_due()
                    self._step(tally.step + 1)
            self._check_weights(self.adapter.weights.isfinite().all().item())
            if self.scorer and not self._evaluate(self.scorer):
                return Trained(state="pruned", metrics=self._metrics())
        return self._finish()

    def _step(self, step: int) -> None:
        self.channel.enter("train", step)
        began = time.perf_counter()
        tally = self.state.tally
        batch = [self.examples[index] for index in self.order.batch(step)]
        loss, grad_norm = self._gradient(batch, step)
        # An fp16 overflow takes the same batch again at a lower scale, so no example and no update is lost.
        while math.isfinite(loss) and not math.isfinite(grad_norm) and self.state.lower_loss_scale():
            loss, grad_norm = self._gradient(batch, step)
        if not math.isfinite(loss + grad_norm):
            if self.plan.compile != "none":  # hooks cannot see into a graph, and the graph may be at fault
                raise FastPathError(f"step {step} was not finite")
            raise TrialError("nonfinite", self._explain_nonfinite(batch, step, loss, grad_norm))
        lr = learning_rate(self.config.optimizer, step, self.steps)
        self.state.update(lr, grad_norm)

        seconds, tokens = time.perf_counter() - began, sum(map(len, batch))
        tally.tokens += tokens
        tally.train_seconds += seconds
        tally.curve.append([loss, grad_norm])
        self.peak = self.meter.peak()
        self.meter.check()
        metrics = {"train_loss": loss, "grad_norm": grad_norm, "lr": lr}
        print({"step": step, "loss": loss, "grad_norm": grad_norm, "learning_rate": lr})
        metrics |= {"memory_gib": self.peak / GIB, "tokens_per_second": tokens / seconds}
        self.channel.send(Stepped(step=step, metrics=metrics))
        if finding := self.watch.add(step, loss, grad_norm):
            raise TrialError(finding.mode, finding.evidence, finding.remedy)

    def _gradient(self, batch: Sequence[Example], step: int) -> tuple[float, float]:
        """Leaves the batch's gradient in the adapter. Returns the loss and the gradient's norm."""
        if self.config.adapter.dropout:
            torch.manual_seed(self.config.seed * 1_000_003 + step)
        gradients, scale = self.adapter.gradients.zero_(), self.state.tally.loss_scale
        loss = self.passes.backward(batch, scale)
        if scale != 1:
            gradients.div_(scale)
        finite = self.adapter.weights.isfinite().all()
        # The step's one wait for the device. It also brings the verdict on the last step's update.
        values = torch.stack([loss, _norm(gradients), finite.float()]).tolist()
        self._check_weights(values[2])
        return values[0], values[1]

    def _check_weights(self, finite: float) -> None:
        if not finite:
            step, name = self.state.tally.step, self.adapter.first_nonfinite()
            evidence = f"the update at step {step} made {name} non-finite; that step's loss and gradient were finite"
            self.channel.phase = "train"
            raise TrialError("nonfinite", evidence if step else f"{name} is non-finite before any update", step=step)

    def _explain_nonfinite(self, batch: Sequence[Example], step: int, loss: float, grad_norm: float) -> str:
        where = forensics.first_nonfinite(self.adapter.model, lambda: self._gradient(batch, step))
        if not where and (name := self.adapter.first_nonfinite(gradients=True)):
            where = f"in the backward pass, the gradient of {name} was the first to be non-finite"
        if not where:
            where = (
                "the gradient's norm overflowed"
                if math.isfinite(loss)
                else "in the forward pass, the logits overflowed"
            )
        scaler = (
            "; the fp16 loss scale fell to 1 without settling" if self.state.scales_loss and math.isfinite(loss) else ""
        )
        return f"at step {step} the loss was {loss:.4g} and the gradient norm {grad_norm:.4g}: {where}{scaler}"

    def _evaluate(self, scorer: _Scorer) -> bool:
        """False if the trial is pruned."""
        step = self.state.tally.step
        self.channel.enter("eval", step)
        began = time.perf_counter()
        scores = scorer.of(self.adapter.model)
        self.state.tally.eval_seconds += time.perf_counter() - began
        print({"step": step, "eval_loss": scores["eval_loss"]})
        if not math.isfinite(scores["eval_loss"]):
            where = forensics.first_nonfinite(self.adapter.model, lambda: scorer.of(self.adapter.model))
            evidence = f"the held-out loss at step {step} was {scores['eval_loss']}"
            raise TrialError("nonfinite", f"{evidence}: {where or 'in the forward pass, the logits overflowed'}")
        self.state.keep_if_best(scores)
        self.channel.send(Evaluated(step=step, metrics=scores))
        verdict = self.channel.receive()
        assert isinstance(verdict, Verdict)
        return verdict.go_on

    def _save_if_due(self) -> None:
        if time.monotonic() - self.saved_at > parse_seconds(self.config.execution.save_every):
            self.channel.enter("save", self.state.tally.step)
            path = self.bench.output()
            self.state.save(path)
            self.channel.send(Checkpointed(path=str(path)))
            self.saved_at = time.monotonic()

    def _metrics(self) -> dict[str, float]:
        tally = self.state.tally
        metrics = tally.best | {
            "peak_memory_gib": self.peak / GIB,
            "tokens_per_second": tally.tokens / tally.train_seconds,
            "train_seconds": tally.train_seconds,
            "eval_seconds": tally.eval_seconds,
            "steps": tally.step,
        }
        return metrics | ({"fp16_overflows": tally.overflows} if self.state.scales_loss else {})

    def _finish(self) -> Trained:
        if self.state.best_weights is not None:
            self.adapter.weights.copy_(self.state.best_weights)
        began, answers = time.perf_counter(), []
        if self.job.held_out and self.config.generation.examples:
            held_out = Path(self.job.held_out.path)
            answers = answer_held_out(
                self.adapter.model, self.base, self.plan, self.config, held_out, self.channel.beat
            )
        source = self.scorer.examples if self.scorer else self.examples
        scored = witness.take(self.adapter.model, self.base, self.plan, source)
        self.state.tally.eval_seconds += time.perf_counter() - began
        self.channel.enter("save", self.state.tally.step)
        folder = self.bench.output()
        self.adapter.save(folder)
        (folder / witness.FILE).write_text(scored, encoding="utf-8")
        return Trained(state="complete", metrics=self._metrics(), adapter=str(folder), answers=answers)


def _norm(gradients: torch.Tensor) -> torch.Tensor:
    # In pieces: one long fp32 sum on a CPU loses several digits.
    pieces = [gradients] if gradients.is_cuda else gradients.split(2**16)
    return torch.stack([torch.linalg.vector_norm(piece, dtype=torch.float32) for piece in pieces]).norm()
