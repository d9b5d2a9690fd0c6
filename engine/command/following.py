"""Following a program's training: by the hook's events, by its metrics file, or else by the lines that it prints."""

import json
import math
import re
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine import protocol
from engine.errors import InputError
from engine.failures.curves import CurveWatch
from engine.failures.lines import split_line
from engine.failures.logs.loss_lines import LossLine, LossLineReader
from engine.failures.modes import TrialError
from engine.runtime.channel import Channel
from engine.scores import rung_step
from engine.units import GIB

_OUR_NAMES = {"loss": "train_loss", "learning_rate": "lr"}
_NOT_SCORES = re.compile(r"epoch|(max_|total_|global_)?steps?|.*_(runtime|per_second|preparation_time)")
# An fp16 scaler that starts at 2**32 skips about 20 steps.
_MOST_SKIPPED_STEPS = 40
# Sparse rewards leave many steps without a gradient.
_POLICY_PATIENCE = 50


class Stopped(Exception):
    """The trial is pruned or paused, so the program is to end."""


def _renamed(metrics: dict[str, Any]) -> dict[str, float]:
    """Return the numbers, under the program's own names but for the few that we share."""
    return {
        _OUR_NAMES.get(name, name): float(value)
        for name, value in metrics.items()
        if type(value) in (int, float) and name and name.isprintable() and not _NOT_SCORES.fullmatch(name)
    }


class Follower:
    def __init__(self, job: protocol.RunCommand, channel: Channel, watch: Path) -> None:
        self._job = job
        self._channel = channel
        self._watch = watch
        self._launched_at = time.monotonic()
        self._notices: list[str] = []
        self._curve: CurveWatch | None = None
        self._skipped_steps = 0
        self._scales_loss = True
        self._reader = LossLineReader()
        self._last_printed: LossLine | None = None
        self._writes_metrics = False
        self._ranks = 1
        self._saves: Counter[str] = Counter()
        self._pausing_at: int | None = None
        self._offset = 0
        """The steps of the Trainers that the program has run before this one."""
        self._rungs: list[int] = []
        self._first_tokens: tuple[float, int] | None = None
        self._device_peak = 0

        self.started: protocol.CommandStarted | None = None
        self.host_peak = 0
        self.step = 0
        self.last_step = 0
        """Where the program says that it ends, or 0."""
        self.has_ended = False
        """The program has exited, so stopping it would save nothing."""
        self.end: dict[str, Any] | None = None
        """The hook's last word on the training."""
        self.checkpoint: Path | None = None
        self.final_metrics: dict[str, float] = {}

    @property
    def is_watched(self) -> bool:
        return bool(self.started and self.started.is_watched)

    @property
    def is_training(self) -> bool:
        return bool(self.started) and not self.end

    @property
    def peak_gib(self) -> float:
        return (self._device_peak or self.host_peak) / GIB

    def add_event(self, line: str) -> None:
        event = json.loads(line)
        kind = event["kind"]
        if kind == "begin":
            self._on_begin(event)
        elif kind == "step":
            self._on_step(self._offset + event["step"], _renamed(event["metrics"]) | self._speed(event["tokens"]))
        elif kind == "scores":
            self._on_scores(self._offset + event["step"], _renamed(event["metrics"]), event["is_extra"])
        elif kind == "rung":
            self._on_rung(event["step"])
        elif kind == "saved":
            self._on_saved(event)
        elif kind == "memory":
            self._device_peak = max(self._device_peak, event["peak"])
        elif kind == "end":
            self.end = event
            self._channel.enter("save", self.step)
        elif kind == "notice":
            print(f"finesweep: {event['text']}")
            self._notices.append(event["text"])
        elif kind == "foreign_checkpoint":
            raise InputError(
                "the program resumes from a checkpoint of yours, whose optimizer and schedule would override the "
                "swept values. Take resume_from_checkpoint out, and load those weights as the model or the adapter"
            )
        self._channel.heartbeat()

    def add_metrics_line(self, line: str) -> None:
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        if not isinstance(record, dict):
            print("finesweep: a line of FINESWEEP_METRICS is not a JSON object, and is left out")
            return
        self._writes_metrics = True
        counts = {
            name: int(value) for name, value in record.items() if type(value) in (int, float) and abs(value) < 2**53
        }
        self._add_reported(
            counts.get("step"), _renamed(record), counts.get("max_steps") or counts.get("total_steps", 0)
        )

    def add_printed_line(self, line: str) -> None:
        if self.is_watched or self._writes_metrics:
            return
        for entry in filter(None, map(self._reader.add, split_line(line))):
            is_repeat = (entry.bar or entry.step is not None) and repr(entry) == repr(self._last_printed)
            self._last_printed = entry
            if not (entry.summary or is_repeat):
                values = {"train_loss": entry.loss, "grad_norm": entry.grad_norm, "eval_loss": entry.eval_loss}
                step = int(entry.step) if entry.step is not None and math.isfinite(entry.step) else None
                self._add_reported(step, {name: value for name, value in values.items() if value is not None}, 0)

    def _add_reported(self, step: int | None, metrics: dict[str, float], last_step: int) -> None:
        if self.is_watched:
            self._on_scores(self.step if step is None else step, metrics)
            return
        if not self.started:
            self.last_step = last_step
            steps = last_step or self._job.expected_steps
            self._rungs = sorted({rung_step(share, steps) for share in self._job.rungs} - {steps})
            self._start(protocol.CommandStarted(steps=steps))
        if step is None or step < self.step:  # many scripts count anew in each epoch
            step = self.step + ("train_loss" in metrics or not self._curve)
        self.step = step
        training: dict[str, float] = {
            name: metrics.pop(name) for name in ("train_loss", "grad_norm", "lr") if name in metrics
        }
        if "train_loss" in training:
            self._on_step(step, training)
        if metrics:
            self._on_scores(step, metrics)
        if self._job.objective in training | metrics and self._rungs and step >= self._rungs[0]:
            passed = [rung for rung in self._rungs if rung <= step]
            self._rungs = self._rungs[len(passed) :]
            if not self.has_ended and self.started and step < self.started.steps:
                self._on_rung(passed[-1])

    def _start(self, started: protocol.CommandStarted) -> None:
        self.started = started.model_copy(update={"startup_seconds": time.monotonic() - self._launched_at})
        self._channel.send(self.started)
        self._channel.enter("train", self.step)

    def _on_begin(self, event: dict[str, Any]) -> None:
        if self.is_watched:
            self._offset = self.step
            self._curve = self.end = self._first_tokens = None
        self.step = self._offset + event["step"]
        self.last_step = self._offset + event["steps"]
        self._ranks = event["ranks"]
        self._scales_loss = event["scales_loss"]
        if self._job.objective.startswith("eval") and not event["evaluates"]:
            self._notices.append(f"the Trainer's evaluation is off, so there may be no {self._job.objective}")
        self._start(
            protocol.CommandStarted(
                steps=self.last_step,
                first_step=event["step"] + 1,
                is_watched=True,
                can_resume=event["can_resume"],
                settings=event["settings"],
                versions=event["versions"],
                notices=self._notices,
            )
        )

    def _speed(self, tokens: int) -> dict[str, float]:
        """Return the tokens a second, where the program counts tokens."""
        now = time.monotonic()
        self._first_tokens = self._first_tokens or (now, tokens)
        since, before = self._first_tokens
        if tokens <= before or now - since < 0.1:
            return {}
        return {"tokens_per_second": (tokens - before) / (now - since)}

    def _on_step(self, step: int, metrics: dict[str, float]) -> None:
        self.step = step
        self._channel.enter("train", step)
        loss = metrics["train_loss"]
        norm = metrics.get("grad_norm")
        if not math.isfinite(loss):
            raise TrialError("nonfinite", f"The loss is {loss} at step {step}.")
        self._skipped_steps = 0 if norm is None or math.isfinite(norm) else self._skipped_steps + 1
        if self._skipped_steps > (_MOST_SKIPPED_STEPS if self._scales_loss else 0):
            raise TrialError("nonfinite", f"The gradient norm is {norm} at step {step}.")
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self._channel.send(protocol.Stepped(step=step, metrics=finite | {"memory_gib": self.peak_gib}))

        is_policy = "reward" in metrics  # the size of such a loss means nothing
        if not self._curve:
            swing = 1.0 if "rewards/margins" in metrics else None
            self._curve = CurveWatch(_POLICY_PATIENCE) if is_policy else CurveWatch(preference_swing=swing)
        finding = self._curve.add(step, None if is_policy else loss, norm)
        if finding:
            raise TrialError(finding.mode, finding.evidence)

    def _on_scores(self, step: int, metrics: dict[str, float], is_extra: bool = False) -> None:
        for name in (self._job.objective, "eval_loss"):
            if not math.isfinite(metrics.get(name, 0)):
                self._channel.enter("eval", step)
                raise TrialError("nonfinite", f"{name} is {metrics[name]} at step {step}.")
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if self.end:
            self.final_metrics |= finite
        if finite and not self._ask(protocol.Evaluated(step=step, metrics=finite, extra=is_extra)).go_on:
            raise Stopped

    def _on_rung(self, step: int) -> None:
        self.step = max(self.step, step)
        decision = self._ask(protocol.Evaluated(step=step, metrics={}, rung=True, extra=True))
        if decision.go_on:
            (self._watch / f"go-{step}").touch()
        elif decision.save and self.started and self.started.can_resume:
            self._pausing_at = step
            self._channel.enter("save", step)
            (self._watch / f"pause-{step}").touch()
        else:
            raise Stopped

    def _ask(self, event: protocol.Evaluated) -> protocol.ContinueDecision:
        self._channel.send(event)
        decision = self._channel.receive()
        assert isinstance(decision, protocol.ContinueDecision)
        return decision

    def _on_saved(self, event: dict[str, Any]) -> None:
        """A checkpoint is whole once every rank has saved its part. Then only it and the best one are kept."""
        path = Path(event["path"])
        self._saves[event["path"]] += 1
        if self._saves[event["path"]] < self._ranks:
            return
        self.checkpoint = path
        if self.started and self.started.can_resume:
            self._channel.send(protocol.Checkpointed(path=str(path)))
        for other in path.parent.glob("checkpoint-*"):
            step = other.name.removeprefix("checkpoint-")
            if step.isdecimal() and int(step) < event["step"] and str(other) != event["best"]:
                shutil.rmtree(other, ignore_errors=True)
        if event["step"] == self._pausing_at:
            raise Stopped
