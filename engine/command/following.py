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
from engine.command.fields import FieldCheck
from engine.command.outputs import Ending, Outputs, checkpoints_in, is_ours, mark_as_ours
from engine.command.steps import StepGuard
from engine.errors import InputError
from engine.failures.lines import split_line
from engine.failures.logs.loss_lines import LossLine, LossLineReader
from engine.failures.modes import TrialError
from engine.files import write_whole
from engine.runtime.channel import Channel
from engine.units import GIB

_OUR_NAMES = {"loss": "train_loss", "learning_rate": "lr"}
_NOT_SCORES = re.compile(r"epoch|(max_|total_|global_)?steps?|.*_(runtime|per_second|preparation_time)")
_LONGEST_NAME = 200


class Stopped(Exception):
    """The trial is pruned or paused, so the program is to end."""


def _numbers(record: dict[str, Any]) -> dict[str, float]:
    """Return the values that are numbers, also where they were formatted as text."""
    found = {}
    for name, value in record.items():
        if not isinstance(value, bool):
            with suppress(TypeError, ValueError, OverflowError):
                found[name] = float(value)
    return found


def _renamed(metrics: dict[str, float]) -> dict[str, float]:
    return {
        _OUR_NAMES.get(name, name)[:_LONGEST_NAME]: value
        for name, value in metrics.items()
        if name and name.isprintable() and not _NOT_SCORES.fullmatch(name)
    }


class Follower:
    def __init__(self, job: protocol.RunCommand, channel: Channel, watch: Path, outputs: Outputs) -> None:
        self._job = job
        self._channel = channel
        self._watch = watch
        self._outputs = outputs
        self._launched_at = time.monotonic()
        self._guard = StepGuard(scales_loss=True)
        self._reader = LossLineReader()
        self._last_printed: LossLine | None = None
        self._writes_metrics = False
        self._ranks = 1
        self._saves: Counter[str] = Counter()
        self._pausing_at: int | None = None
        self._rungs: list[int] = []
        self._expected_steps = 0
        self._first_tokens: tuple[float, int] | None = None
        self._device_peak = 0
        self._has_saved_final = False
        self._scored_at: dict[str, int] = {}
        self._null_at: int | None = None
        """The step at which the objective was null, if it has had no value since."""
        self._null_means_unevaluated = False
        """The objective was null between evaluations, as in a table with the same columns in every row."""

        self.started: protocol.CommandStarted | None = None
        self.fields = FieldCheck(())
        self.host_peak = 0
        self.step = 0
        self.earlier_steps = 0
        """The steps of the Trainers that the program has run before this one."""
        self.last_step = 0
        """Where the program says that it ends, or 0."""
        self.has_ended = False
        """The program has exited, so stopping it would save nothing."""
        self.ending: Ending | None = None
        self.final_metrics: dict[str, float] = {}
        """What the program has measured since its training ended."""

    @property
    def is_watched(self) -> bool:
        return bool(self.started and self.started.is_watched)

    @property
    def is_training(self) -> bool:
        return bool(self.started) and not self.ending

    @property
    def peak_gib(self) -> float:
        return (self._device_peak or self.host_peak) / GIB

    def add_event(self, line: str) -> None:
        event = json.loads(line)
        kind = event["kind"]
        if kind == "begin":
            self._on_begin(event)
        elif kind == "step":
            self._on_step(self.earlier_steps + event["step"], _renamed(event["metrics"]) | self._speed(event["tokens"]))
        elif kind == "scores":
            self._on_trainers_scores(event)
        elif kind == "examples":
            step = self.earlier_steps + event["step"]
            self._channel.send(protocol.ExamplesScored.model_validate(event | {"step": step}))
        elif kind == "rung":
            self._on_rung(event["step"])
        elif kind == "saved":
            self._on_checkpoint(event)
        elif kind == "model":
            self._on_model(Path(event["path"]), event["step"])
        elif kind == "memory":
            self._device_peak = max(self._device_peak, event["peak"])
        elif kind == "end":
            self._on_end(event)
        elif kind == "fields":
            self.fields.add(event)
        elif kind == "read":
            self._channel.send(protocol.FileRead(path=event["path"]))
        elif kind == "made":
            self._channel.send(protocol.FileMade(path=event["path"]))
        elif kind == "notice":
            self._notify(event["text"])
        elif kind == "destroys":
            raise InputError(
                f"the program {event['action']} {event['path']}, which was there before the sweep, so it was stopped "
                "and nothing was changed. Have it work in {output} instead, or move that out of its way"
            )
        elif kind == "foreign_checkpoint":
            raise InputError(
                "the program resumes from a checkpoint of yours, whose optimizer and schedule would override the "
                "swept values. Take resume_from_checkpoint out, and load those weights as the model or the adapter"
            )
        self._channel.heartbeat()

    def _notify(self, text: str) -> None:
        print(f"finesweep: {text}")
        self._channel.send(protocol.Noticed(text=text))

    def add_metrics_line(self, line: str) -> None:
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        if not isinstance(record, dict):
            print("finesweep: a line of FINESWEEP_METRICS is not a JSON object, and is left out")
            return
        self._writes_metrics = True
        numbers = _numbers(record)
        counts = {name: int(value) for name, value in numbers.items() if abs(value) < 2**53}
        last_step = counts.get("max_steps") or counts.get("total_steps", 0)
        self._add_reported(counts.get("step"), _renamed(numbers), last_step)
        if self._job.objective in {_OUR_NAMES.get(name, name) for name in record.keys() - numbers.keys()}:
            self._null_at = self.step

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
        if self._job.objective in metrics:
            self._null_means_unevaluated |= self._null_at is not None
            self._null_at = None
        if self.is_watched:
            self._on_scores(self.step if step is None or self.ending else step, metrics)
            return
        if not self.started:
            self.last_step = last_step
            self._start(protocol.CommandStarted(steps=last_step, first_step=max(1, step or 1)))
        if step is None or step < self.step:  # many scripts count anew in each epoch
            step = self.step + ("train_loss" in metrics or not self._guard.has_steps)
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
            if not self.has_ended and step < self._expected_steps:
                self._on_rung(passed[-1])

    def _start(self, started: protocol.CommandStarted) -> protocol.CommandOrders:
        self.fields.refuse_unset()
        self.started = started.model_copy(update={"startup_seconds": time.monotonic() - self._launched_at})
        self._channel.send(self.started)
        answer = self._channel.receive()
        assert isinstance(answer, protocol.CommandOrders)
        self._rungs = list(answer.rungs)
        self._expected_steps = answer.last_step
        self._channel.enter("train", self.step)
        return answer

    def _on_begin(self, event: dict[str, Any]) -> None:
        if self.is_watched:
            self.earlier_steps = self.step
            self.ending = self._first_tokens = None
            self.final_metrics = {}
            self._has_saved_final = False
            self._channel.send(protocol.CheckpointOutdated())
        self.step = self.earlier_steps + event["step"]
        self.last_step = self.earlier_steps + event["steps"]
        self._ranks = event["ranks"]
        self._guard = StepGuard(scales_loss=event.get("scales_loss", True))
        self._outputs.begin_training(began_at=event["time"])
        self._check_evaluation(event)
        orders = self._start(
            protocol.CommandStarted(
                steps=self.last_step,
                first_step=self.step + 1,
                earlier_steps=self.earlier_steps,
                is_watched=True,
                can_resume=event["can_resume"],
                has_held_out=event["evaluates"],
                fields=sorted(self.fields.offered),
                settings=event.get("settings", {}),
                hyperparameters=event.get("hyperparameters", {}),
                held_out_tokens=event.get("held_out_tokens", 0),
                held_out=event["held_out"],
                examples_seen=event["steps"] * event["batch_size"],
                example=event.get("training_example"),
                versions=event["versions"],
            )
        )
        if not self.earlier_steps:
            write_whole(self._watch / "start.json", orders.model_dump_json())

    def _check_evaluation(self, event: dict[str, Any]) -> None:
        objective = self._job.objective
        if not objective.startswith("eval"):
            return
        if not event["evaluates"]:
            self._notify(f"the Trainer's evaluation is off, so there may be no {objective}")
        prefixes = [f"eval_{name}_" for name in event["held_out_sets"]]
        if prefixes and not objective.startswith(tuple(prefixes)):
            self._channel.enter("eval", self.step)
            names = " or ".join(f"`{prefix}{objective.removeprefix('eval_')}`" for prefix in prefixes)
            raise TrialError(
                "bad_config",
                f"the Trainer has named evaluation sets, so it reports no {objective}",
                f"Set `search.objective` to {names}.",
            )

    def _on_end(self, event: dict[str, Any]) -> None:
        self.ending = Ending(
            output=Path(event["output"]),
            step=self.step - self.earlier_steps,
            best=event["best"] and Path(event["best"]),
            has_loaded_best=event["has_loaded_best"],
            saves_only_best=event["saves_only_best"],
        )
        self._channel.enter("save", self.step)

    def _on_model(self, folder: Path, step: int) -> None:
        if self.ending:
            step = self.ending.final_step
            self._has_saved_final = True
            if folder.is_relative_to(self._outputs.copies):  # on its next start, the program may load this
                self._channel.send(protocol.CheckpointOutdated())
        self._outputs.add_save(folder, step)

    def refuse_if_unsound(self) -> None:
        """Raise a `TrialError` for the failures that show only once the program has ended."""
        if self.started and self.started.first_step == self.earlier_steps + 1:
            self._guard.refuse_if_untrained()
        if self._null_at is not None and not self._null_means_unevaluated:
            self._channel.enter("eval", self._null_at)
            raise TrialError("nonfinite", f"{self._job.objective} has no value at step {self._null_at}.")

    def _speed(self, tokens: int) -> dict[str, float]:
        """Return `tokens_per_second`, or nothing until there is a long enough stretch to measure."""
        now = time.monotonic()
        self._first_tokens = self._first_tokens or (now, tokens)
        since, before = self._first_tokens
        if tokens <= before or now - since < 0.1:
            return {}
        return {"tokens_per_second": (tokens - before) / (now - since)}

    def _on_step(self, step: int, metrics: dict[str, float]) -> None:
        self.step = step
        self._channel.enter("train", step)
        if math.isfinite(metrics["train_loss"]):
            finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
            self._channel.send(protocol.Stepped(step=step, metrics=finite | {"memory_gib": self.peak_gib}))
        self._guard.add(step, metrics)

    def _on_trainers_scores(self, event: dict[str, Any]) -> None:
        metrics = _renamed(event["metrics"])
        step = self.earlier_steps + event["step"]
        if self.ending and self._has_saved_final:
            # The model may have been merged or quantized since it was saved, so a score that is known stays.
            final = (self.step, self.earlier_steps + self.ending.final_step)
            metrics = {name: value for name, value in metrics.items() if self._scored_at.get(name) not in final}
        if not event["is_extra"]:
            self._scored_at |= dict.fromkeys(metrics, step)
        self._on_scores(step, metrics, event["is_extra"])

    def _on_scores(self, step: int, metrics: dict[str, float], is_extra: bool = False) -> None:
        for name in (self._job.objective, "eval_loss"):
            if not math.isfinite(metrics.get(name, 0)):
                self._channel.enter("eval", step)
                raise TrialError("nonfinite", f"{name} is {metrics[name]} at step {step}.")
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        if self.ending:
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

    def _on_checkpoint(self, event: dict[str, Any]) -> None:
        """Count one rank's save. Once all have saved, report the checkpoint and delete older ones made only for us."""
        path = Path(event["path"])
        self._saves[event["path"]] += 1
        if self._saves[event["path"]] < self._ranks or not path.is_dir():
            return
        del self._saves[event["path"]]
        if event["is_extra"]:
            mark_as_ours(path)
        if self.started and self.started.can_resume:
            self._channel.send(protocol.Checkpointed(path=str(path)))
        for other in checkpoints_in(path.parent):
            if other.step < event["step"] and is_ours(other.folder) and str(other.folder) != event["best"]:
                shutil.rmtree(other.folder, ignore_errors=True)
        if event["step"] == self._pausing_at:
            raise Stopped
