"""Watches a `transformers.Trainer` inside the user's program. It imports only the standard library.

FINESWEEP_WATCH names a folder. Its `orders.json` says what to do, and each event is appended to its `events.jsonl`.
Other files there tell all ranks alike when to save, and whether to go on past a rung.
"""

from __future__ import annotations

import functools
import json
import math
import os
import random
import sys
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator  # noqa: UP035  (it runs on Python 3.8)

_LIBRARIES = ("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "deepspeed", "datasets")
_PROGRAMS = ("llamafactory", "axolotl", "swift", "unsloth")
# These differ from trial to trial, whatever is swept.
_VOLATILE = ("output_dir", "logging_dir", "run_name", "resume_from_checkpoint", "hub_model_id", "local_rank")
_POLL_SECONDS = 0.02
# Saving takes at most about a twentieth of the time.
_TRAINING_PER_SAVE = 20


def _path(name: str) -> str:
    return os.path.join(os.environ["FINESWEEP_WATCH"], name)


def _emit(kind: str, **fields: Any) -> None:
    """One write to a file that is open for appending, so that the lines of several ranks stay whole."""
    descriptor = os.open(_path("events.jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(descriptor, (json.dumps({"kind": kind, **fields}) + "\n").encode())
    finally:
        os.close(descriptor)


def _harmless(function: Callable[..., None]) -> Callable[..., None]:
    """A fault of ours must not end the user's training."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> None:
        try:
            function(*arguments, **options)
        except Exception as error:
            with suppress(OSError):
                _emit("notice", text=f"watching the Trainer failed in {function.__name__}: {type(error).__name__}")

    return call


def _is_ours(path: Any) -> bool:
    output = os.path.realpath(os.environ["FINESWEEP_OUTPUT"])
    return os.path.commonpath([output, os.path.realpath(path)]) == output


@_harmless
def _confine(args: Any) -> None:
    """Keep the trial out of the user's own output folder and Hub repository."""
    if args is None:
        return
    if not _is_ours(args.output_dir):
        args.output_dir = os.environ["FINESWEEP_OUTPUT"]
    if getattr(args, "logging_dir", None) and not _is_ours(args.logging_dir):
        args.logging_dir = os.path.join(args.output_dir, "runs")
    if getattr(args, "push_to_hub", False):
        args.push_to_hub = False
        _emit("notice", text="push_to_hub is turned off in trials, so that they do not overwrite your repository")
    args.logging_nan_inf_filter = False  # it would log a NaN step as the running mean


def _numbers(logs: dict[str, Any]) -> dict[str, float]:
    found = {}
    for name, value in logs.items():
        if not isinstance(value, (str, bool)):
            with suppress(TypeError, ValueError, RuntimeError):
                found[str(name)] = float(value)
    return found


def _stable(value: Any) -> str:
    if isinstance(value, set):
        value = sorted(map(str, value))
    text = json.dumps(value, default=lambda item: type(item).__name__, sort_keys=True)
    return text.replace(os.environ["FINESWEEP_OUTPUT"], "{output}")


def _settings(trainer: Any) -> dict[str, str]:
    """Return what the Trainer and its model really got."""
    model = trainer.model
    found = dict(trainer.args.to_dict())
    for adapter in getattr(model, "peft_config", {}).values():
        found.update({f"peft.{name}": value for name, value in adapter.to_dict().items()})
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_dict"):
        found["model.config"] = repr(config.to_dict())
        found["model.attention"] = getattr(config, "_attn_implementation", None)
    parameters = list(model.parameters())
    found["model.types"] = {str(parameter.dtype) for parameter in parameters}
    found["model.trained"] = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    found["model.checkpointing"] = getattr(model, "is_gradient_checkpointing", None) is True
    found["steps"] = trainer.state.max_steps
    with suppress(TypeError):
        found["examples"] = len(trainer.train_dataset)
    return {name: _stable(value) for name, value in found.items() if name not in _VOLATILE}


def _versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in (*_LIBRARIES, *_PROGRAMS)}
    found = {name: str(getattr(module, "__version__", "")) for name, module in modules.items()}
    found["python"] = sys.version.split()[0]
    found["cuda"] = sys.modules["torch"].version.cuda
    return {name: version for name, version in found.items() if version}


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """An evaluation that the program did not ask for must not change its dropout or its shuffling."""
    torch = sys.modules["torch"]
    numpy = sys.modules["numpy"]
    states = random.getstate(), numpy.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        yield
    random.setstate(states[0])
    numpy.random.set_state(states[1])


class _Watch:
    """The methods of a `TrainerCallback`. Every rank has one."""

    def __init__(self, trainer: Any, orders: dict[str, Any]) -> None:
        self.trainer = trainer
        self.orders = orders
        self.rungs: set[int] = set()
        self.is_extra = False
        self.waiting_rung: int | None = None
        self.is_pausing = False
        self.evaluated_at = -1
        self.peak = 0
        self.beat_at = self.stepped_at = time.monotonic()
        self.save_due = time.monotonic() + orders["save_seconds"]

    def _report(self, kind: str, **fields: Any) -> None:
        if self.trainer.is_world_process_zero():
            _emit(kind, **fields)

    @property
    def _evaluates(self) -> bool:
        args = self.trainer.args
        return self.trainer.eval_dataset is not None and (args.eval_strategy != "no" or args.do_eval)

    @property
    def _can_resume(self) -> bool:
        return self.orders["is_first"] and not self.trainer.args.save_only_model

    @_harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        total = state.max_steps
        if self.orders["is_first"] and (self._evaluates or not self.orders["needs_evaluation"]):
            self.rungs = {max(2, math.ceil(round(share * total, 9))) for share in self.orders["rungs"]} - {total}
        settings = {}
        with suppress(Exception):
            settings = _settings(self.trainer)
        self._report(
            "begin",
            step=state.global_step,
            steps=total,
            ranks=args.world_size,
            can_resume=self._can_resume,
            evaluates=self._evaluates,
            scales_loss=bool(args.fp16),
            settings=settings,
            versions=_versions(),
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step(state, control)
        if state.global_step not in self.rungs:
            return
        if not self.orders["needs_evaluation"]:
            self._wait_at_rung(state.global_step, control)
        elif (
            control.should_evaluate and args.save_strategy != "best" and not isinstance(self.trainer.eval_dataset, dict)
        ):
            self.waiting_rung = state.global_step  # the program's own evaluation will do
        else:
            self._evaluate(control, is_extra=True)
            self._wait_at_rung(state.global_step, control)

    @_harmless
    def _after_step(self, state: Any, control: Any) -> None:
        control.should_log = True
        self.stepped_at = time.monotonic()
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized() and cuda.max_memory_allocated() > self.peak:
            self.peak = cuda.max_memory_allocated()
            _emit("memory", peak=self.peak)
        # Logging makes the ranks meet in every step, so all of them see a file that one wrote in the step before.
        if os.path.exists(_path(f"save-{state.global_step}")) and self._can_resume:
            control.should_save = True
        elif (
            state.is_world_process_zero and self.stepped_at > self.save_due and state.global_step + 1 < state.max_steps
        ):
            open(_path(f"save-{state.global_step + 1}"), "w").close()
            self.save_due = math.inf

    def _evaluate(self, control: Any, is_extra: bool) -> None:
        """Evaluate unseen by the program's callbacks, such as early stopping. Its errors are the program's own."""
        handler = self.trainer.callback_handler
        callbacks = handler.callbacks
        flags = dict(vars(control))
        history = len(self.trainer.state.log_history)
        handler.callbacks = [self]
        self.is_extra = is_extra
        try:
            with _same_random_numbers():
                self.trainer.evaluate()
        finally:
            self.is_extra = False
            handler.callbacks = callbacks
            vars(control).update(flags)
            del self.trainer.state.log_history[history:]

    @_harmless
    def _wait_at_rung(self, step: int, control: Any) -> None:
        """The worker answers with a file, or ends the program."""
        self._report("rung", step=step)
        while not os.path.exists(_path(f"go-{step}")):
            if os.path.exists(_path(f"pause-{step}")):
                control.should_save = self.is_pausing = True
                return
            time.sleep(_POLL_SECONDS)

    @_harmless
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        metrics = _numbers(logs or {})
        if "loss" in metrics:
            tokens = metrics.get("num_tokens") or getattr(state, "num_input_tokens_seen", 0)
            self._report("step", step=state.global_step, metrics=metrics, tokens=int(tokens))
        elif metrics and "train_runtime" not in metrics:
            self._report("scores", step=state.global_step, metrics=metrics, is_extra=self.is_extra)

    @_harmless
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.evaluated_at = state.global_step
        self.stepped_at = time.monotonic()
        if self.waiting_rung == state.global_step:
            self.waiting_rung = None
            self._wait_at_rung(state.global_step, control)

    @_harmless
    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        self._report("scores", step=state.global_step, metrics=_numbers(metrics or {}), is_extra=False)

    @_harmless
    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if time.monotonic() - self.beat_at > 1:
            self.beat_at = time.monotonic()
            self._report("beat")

    on_substep_end = on_prediction_step

    @_harmless
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now = time.monotonic()
        self.save_due = now + max(self.orders["save_seconds"], _TRAINING_PER_SAVE * (now - self.stepped_at))
        path = os.path.abspath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
        best = state.best_model_checkpoint
        _emit("saved", step=state.global_step, path=path, best=best and os.path.abspath(best))
        while self.is_pausing:  # stopping the loop would let the program go on to save, merge and publish
            time.sleep(1)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        has_best = args.load_best_model_at_end and state.best_model_checkpoint
        if self._evaluates and args.eval_strategy != "no" and not has_best and self.evaluated_at != state.global_step:
            self._evaluate(control, is_extra=False)  # the score has to be that of the weights that are kept
        self._after_training(args, state, state.best_model_checkpoint if has_best else None)

    @_harmless
    def _after_training(self, args: Any, state: Any, best: str | None) -> None:
        names = [type(callback).__name__ for callback in self.trainer.callback_handler.callbacks]
        self._report(
            "end",
            step=state.global_step,
            output=os.path.abspath(args.output_dir),
            best=best and os.path.abspath(best),
            may_stop_early=any("EarlyStop" in name for name in names),
        )


def install(trainer_class: Any) -> None:
    with open(_path("orders.json"), encoding="utf-8") as file:
        orders = json.load(file)
    watch_class = type("FinesweepWatch", (_Watch, sys.modules["transformers.trainer_callback"].TrainerCallback), {})
    initialize = trainer_class.__init__
    train = trainer_class.train
    save_model = trainer_class.save_model
    trainings: list[None] = []

    @functools.wraps(initialize)
    def confined_initialize(self: Any, *arguments: Any, **options: Any) -> None:
        _confine(arguments[1] if len(arguments) > 1 else options.get("args"))
        initialize(self, *arguments, **options)

    @functools.wraps(save_model)
    def confined_save_model(self: Any, output_dir: Any = None, *arguments: Any, **options: Any) -> Any:
        return save_model(self, output_dir if output_dir and _is_ours(output_dir) else None, *arguments, **options)

    @functools.wraps(train)
    def watched_train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        _confine(self.args)
        is_first = not trainings
        trainings.append(None)
        if is_first:
            if isinstance(resume_from_checkpoint, (str, os.PathLike)) and not _is_ours(resume_from_checkpoint):
                _emit("foreign_checkpoint")
            resume_from_checkpoint = orders["checkpoint"]
        self.pop_callback(watch_class)
        self.add_callback(watch_class(self, {**orders, "is_first": is_first}))
        return train(self, resume_from_checkpoint, *arguments, **options)

    trainer_class.__init__ = confined_initialize
    trainer_class.save_model = confined_save_model
    trainer_class.train = watched_train
