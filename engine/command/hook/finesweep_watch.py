"""Watches a `transformers.Trainer` inside the user's program."""

from __future__ import annotations

import functools
import json
import math
import os
import random
import sys
import time
import traceback
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterator  # noqa: UP035  (it runs on Python 3.8)

import finesweep_settings
from finesweep_events import emit, harmless, orders, watch_file
from finesweep_examples import UnscorableError
from finesweep_files import is_own, model_folder
from finesweep_saving import NO_UPLOADS, NotUploaded, progress, report_model
from finesweep_scoring import Scorer

_POLL_SECONDS = 0.02
# Saving takes at most about a twentieth of the time.
_TRAINING_PER_SAVE = 20
# What a Trainer needs to evaluate as another one did.
_EVALUATION_PARTS = ("eval_dataset", "data_collator", "compute_metrics", "preprocess_logits_for_metrics")
_last_evaluation: dict[type, dict[str, Any]] = {}
"""By Trainer class, the attributes with which its last instance that had held-out data evaluated."""


@harmless
def _confine(args: Any) -> None:
    """Keep the trial out of the user's own output folder and Hub repository."""
    if args is None:
        return
    args.output_dir = model_folder(args.output_dir)
    if getattr(args, "logging_dir", None):
        args.logging_dir = model_folder(args.logging_dir)
    if getattr(args, "push_to_hub", False):
        args.push_to_hub = False
        emit("notice", text=NO_UPLOADS)
    args.logging_nan_inf_filter = False  # it would log a NaN step as the running mean


def _numbers(logs: dict[str, Any]) -> dict[str, float]:
    found = {}
    for name, value in logs.items():
        if not isinstance(value, (str, bool)):
            with suppress(TypeError, ValueError, RuntimeError):
                found[str(name)] = float(value)
    return found


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """Restore the random state afterwards, so that our extra work changes neither dropout nor shuffling."""
    torch = sys.modules["torch"]
    numpy = sys.modules["numpy"]
    states = random.getstate(), numpy.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        yield
    random.setstate(states[0])
    numpy.random.set_state(states[1])


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def _start_orders() -> dict[str, Any]:
    """Return the worker's answer to the start of the first Trainer. It answers, or ends the program."""
    while not os.path.exists(watch_file("start.json")):
        time.sleep(_POLL_SECONDS)
    with open(watch_file("start.json"), encoding="utf-8") as file:
        return json.load(file)


class _Watch:
    """The methods of a `TrainerCallback`. Every rank has one."""

    def __init__(self, trainer: Any, is_first: bool) -> None:
        self.trainer = trainer
        self.is_first = is_first
        self.held_out = trainer.eval_dataset
        self.rungs: set[int] = set()
        self.scorer: Scorer | None = None
        self.is_extra = False
        self.is_other_set = False
        self.is_extra_save = False
        self.waiting_rung: int | None = None
        self.is_pausing = False
        self.evaluated_at = -1
        self.peak = 0
        self.beat_at = self.stepped_at = time.monotonic()
        self.save_due = time.monotonic() + orders()["save_seconds"]

    def _report(self, kind: str, **fields: Any) -> None:
        if self.trainer.is_world_process_zero():
            emit(kind, **fields)

    @property
    def _has_held_out(self) -> bool:
        """Whether the Trainer can evaluate. A sentence-transformers trainer may have only an evaluator."""
        return self.held_out is not None or getattr(self.trainer, "evaluator", None) is not None

    @property
    def _evaluates(self) -> bool:
        args = self.trainer.args
        return self._has_held_out and (args.eval_strategy != "no" or args.do_eval)

    @property
    def _can_resume(self) -> bool:
        """Whether we can ask for a checkpoint to resume from. `save_strategy: best` would overrule the request."""
        args = self.trainer.args
        return self.is_first and not args.save_only_model and args.save_strategy != "best"

    def _named_sets(self) -> list[str]:
        """Return the names that all evaluation metrics will carry. A subclass may log others too."""
        is_stock = type(self.trainer).evaluate.__module__.startswith(("transformers.", "trl."))
        if is_stock and isinstance(self.held_out, dict):
            return [str(name) for name in self.held_out]
        return []

    @harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        progress["step"] = state.global_step
        facts = {}
        for name in ("settings", "hyperparameters", "held_out_tokens", "training_example", "scales_loss"):
            with _same_random_numbers(), suppress(Exception):  # a program's data and model may be of any kind
                facts[name] = getattr(finesweep_settings, name)(self.trainer)
        self._report(
            "begin",
            time=time.time(),
            step=state.global_step,
            steps=state.max_steps,
            ranks=args.world_size,
            batch_size=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
            can_resume=self._can_resume,
            evaluates=self._has_held_out or bool(_last_evaluation),
            held_out_sets=self._named_sets(),
            held_out=self._describe_held_out(),
            versions=finesweep_settings.versions(),
            **facts,
        )
        if not self.is_first:
            return
        start = _start_orders()
        if self._evaluates or not orders()["needs_evaluation"]:
            self.rungs = set(start["rungs"])
        if start["scores_start"]:
            self._score_examples(step=0)
            if self.scorer and not (args.eval_on_start or getattr(args, "predict_with_generate", False)):
                self._evaluate(control, is_extra=True)

    def _describe_held_out(self) -> dict[str, Any]:
        """Find out now what can be scored, since a trial should not be spent to learn that."""
        trainer = self.trainer
        parts = {} if self._has_held_out else _last_evaluation.get(type(trainer), {})
        try:
            with _same_random_numbers(), _replaced(trainer, **parts):
                scorer = Scorer(trainer, trainer.eval_dataset, self.on_prediction_step)
                found = scorer.describe(with_questions=orders()["wants_answers"])
        except UnscorableError as error:
            return {"why_not": str(error)}
        except Exception as error:  # a program's data and model may be of any kind
            traceback.print_exc(limit=-3)
            return {"why_not": f"trying them raised {type(error).__name__}, which program.log shows"}
        self.scorer = scorer
        return found

    def _score_examples(self, step: int) -> None:
        """Score each held-out example with the weights of `step`, and report the scores.

        A failure ends the program only if the trial is ranked by these scores.
        """
        if not self.scorer:
            return
        start = _start_orders()
        try:
            with _same_random_numbers():
                scores = self.scorer.score(start["answers"], start["max_new_tokens"])
        except Exception as error:
            if start["needs_answers"] and step:
                raise
            emit("notice", text=f"scoring single held-out examples raised {type(error).__name__}")
            return
        self._report("examples", step=step, **scores)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        progress["step"] = state.global_step + 1  # the program's callbacks save before ours hears of the step's end

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step(state, control)
        self._save_if_stopping(args, control)
        if state.global_step not in self.rungs or control.should_training_stop:
            return
        if not orders()["needs_evaluation"]:
            self._wait_at_rung(state.global_step, control)
        elif control.should_evaluate and not isinstance(self.held_out, dict):
            self.waiting_rung = state.global_step  # the program's own evaluation will do
        else:
            self._evaluate(control, is_extra=True)
            self._wait_at_rung(state.global_step, control)

    def _save_if_stopping(self, args: Any, control: Any) -> None:
        """Save when training stops early, or a program that saves only checkpoints would lose the scored weights."""
        if control.should_training_stop and args.save_strategy == "steps" and not args.load_best_model_at_end:
            control.should_save = True
            self.is_extra_save = False

    def _save_for_resuming(self, control: Any) -> None:
        if not control.should_save:
            control.should_save = self.is_extra_save = True

    @harmless
    def _after_step(self, state: Any, control: Any) -> None:
        control.should_log = True
        self.stepped_at = time.monotonic()
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized() and cuda.max_memory_allocated() > self.peak:
            self.peak = cuda.max_memory_allocated()
            emit("memory", peak=self.peak)
        # Logging makes the ranks meet in every step, so all of them see a file that one wrote in the step before.
        if os.path.exists(watch_file(f"save-{state.global_step}")) and self._can_resume:
            self._save_for_resuming(control)
        elif (
            state.is_world_process_zero and self.stepped_at > self.save_due and state.global_step + 1 < state.max_steps
        ):
            open(watch_file(f"save-{state.global_step + 1}"), "w").close()
            self.save_due = math.inf

    def _evaluate(self, control: Any, is_extra: bool) -> None:
        """Evaluate unseen by the program's callbacks, such as early stopping. Its errors are the program's own."""
        flags = dict(vars(control))
        history = len(self.trainer.state.log_history)
        try:
            with ExitStack() as stack:
                stack.enter_context(_replaced(self.trainer.callback_handler, callbacks=[self]))
                stack.enter_context(_replaced(self, is_extra=is_extra))
                stack.enter_context(_same_random_numbers())
                self.trainer.evaluate()
        finally:
            vars(control).update(flags)
            del self.trainer.state.log_history[history:]

    @contextmanager
    def scoring(self, examples: Any) -> Iterator[None]:
        """Note whether this evaluation is of the trained model on the held-out data. No other ranks the trial."""
        if examples is None:
            examples = self.trainer.eval_dataset
        if self.held_out is None:  # then the first set that the program evaluates stands for it
            self.held_out = examples
        own = [self.held_out, *self.held_out.values()] if isinstance(self.held_out, dict) else [self.held_out]
        is_held_out = isinstance(examples, str) or any(examples is one for one in own)
        is_base = any(getattr(module, "disable_adapters", None) is True for module in self.trainer.model.modules())
        with _replaced(self, is_other_set=self.is_other_set or is_base or not is_held_out):
            yield

    @harmless
    def _wait_at_rung(self, step: int, control: Any) -> None:
        """Report the rung, and wait until the worker writes a file that says to go on or pause, or ends the program."""
        self._report("rung", step=step)
        while not os.path.exists(watch_file(f"go-{step}")):
            if os.path.exists(watch_file(f"pause-{step}")):
                self._save_for_resuming(control)
                self.is_pausing = True
                return
            time.sleep(_POLL_SECONDS)

    def _report_scores(self, step: int, metrics: dict[str, float]) -> None:
        if self.is_other_set:
            metrics = {f"other_{name}" if name.startswith("eval") else name: value for name, value in metrics.items()}
        self._report("scores", step=step, metrics=metrics, is_extra=self.is_extra)

    @harmless
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        metrics = _numbers(logs or {})
        if "loss" in metrics:
            tokens = metrics.get("num_tokens") or getattr(state, "num_input_tokens_seen", 0)
            self._report("step", step=state.global_step, metrics=metrics, tokens=int(tokens))
        elif metrics and "train_runtime" not in metrics:
            self._report_scores(state.global_step, metrics)
        self._save_if_stopping(args, control)

    @harmless
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.stepped_at = time.monotonic()
        self._save_if_stopping(args, control)
        if self.is_other_set:
            return
        self.evaluated_at = state.global_step
        if self.waiting_rung == state.global_step:
            self.waiting_rung = None
            self._wait_at_rung(state.global_step, control)

    @harmless
    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        self._report_scores(state.global_step, _numbers(metrics or {}))

    @harmless
    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if time.monotonic() - self.beat_at > 1:
            self.beat_at = time.monotonic()
            self._report("beat")

    on_substep_end = on_prediction_step

    @harmless
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now = time.monotonic()
        self.save_due = now + max(orders()["save_seconds"], _TRAINING_PER_SAVE * (now - self.stepped_at))
        path = os.path.realpath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
        best = state.best_model_checkpoint
        emit(
            "saved",
            step=state.global_step,
            path=path,
            best=best and os.path.realpath(best),
            is_extra=self.is_extra_save,
        )
        self.is_extra_save = False
        if args.save_strategy == "best" and not args.load_best_model_at_end:  # this may be all that it keeps
            self._score_examples(state.global_step)
        while self.is_pausing:  # stopping the loop would let the program go on to save, merge and publish
            time.sleep(1)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        progress["step"] = state.global_step
        has_loaded_best = bool(args.load_best_model_at_end and state.best_model_checkpoint)
        if not has_loaded_best and self.evaluated_at != state.global_step:
            self._score_last_weights(args, control)
        best_step = state.best_model_checkpoint.rpartition("-")[2] if has_loaded_best else ""
        self._score_examples(int(best_step) if best_step.isdecimal() else state.global_step)
        self._after_training(args, state, has_loaded_best)

    def _score_last_weights(self, args: Any, control: Any) -> None:
        """Evaluate the final weights, since the trial's score has to be that of the weights that are kept."""
        trainer = self.trainer
        if self._has_held_out:
            # A program that generates in its own last evaluation passes options for that, which we do not know.
            is_needed = orders()["needs_evaluation"] and not getattr(args, "predict_with_generate", False)
            if args.eval_strategy != "no" or is_needed:
                self._evaluate(control, is_extra=False)
        elif orders()["needs_evaluation"] and type(trainer) in _last_evaluation:
            with _replaced(trainer, **_last_evaluation[type(trainer)]):
                self._evaluate(control, is_extra=False)

    @harmless
    def _after_training(self, args: Any, state: Any, has_loaded_best: bool) -> None:
        trainer = self.trainer
        if trainer.eval_dataset is not None:
            _last_evaluation[type(trainer)] = {name: getattr(trainer, name) for name in _EVALUATION_PARTS}
        open(watch_file("trained"), "w").close()
        best = state.best_model_checkpoint
        self._report(
            "end",
            output=os.path.realpath(args.output_dir),
            best=best and os.path.realpath(best),
            has_loaded_best=has_loaded_best,
            saves_only_best=args.save_strategy == "best",
        )


def _mark_evaluations(trainer: Any, watch: _Watch) -> None:
    """Wrap the methods of this very Trainer, since a subclass's may log without calling its parent's."""

    def marked(method: Any, keyword: str) -> Any:
        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            with watch.scoring(arguments[0] if arguments else options.get(keyword)):
                return method(*arguments, **options)

        return call

    trainer.evaluate = marked(trainer.evaluate, "eval_dataset")
    trainer.predict = marked(trainer.predict, "test_dataset")


def install(module: Any) -> None:
    trainer_class = module.Trainer
    watch_class = type("FinesweepWatch", (_Watch, sys.modules["transformers.trainer_callback"].TrainerCallback), {})
    initialize = trainer_class.__init__
    train = trainer_class.train
    save_model = trainer_class.save_model

    @functools.wraps(initialize)
    def confined_initialize(self: Any, *arguments: Any, **options: Any) -> None:
        _confine(arguments[1] if len(arguments) > 1 else options.get("args"))
        initialize(self, *arguments, **options)

    @functools.wraps(save_model)
    def confined_save_model(self: Any, output_dir: Any = None, *arguments: Any, **options: Any) -> None:
        folder = model_folder(output_dir or self.args.output_dir)
        save_model(self, folder, *arguments, **options)
        report_model(folder)

    @functools.wraps(trainer_class.push_to_hub)
    def save_instead(self: Any, *arguments: Any, **options: Any) -> str:
        emit("notice", text=NO_UPLOADS)
        self.save_model()
        return NotUploaded(self.args.hub_model_id or "")

    @functools.wraps(train)
    def watched_train(self: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        _confine(self.args)
        is_first = not os.path.exists(watch_file("trained"))  # an earlier Trainer may have had a process of its own
        if is_first:
            if isinstance(resume_from_checkpoint, (str, os.PathLike)) and not is_own(resume_from_checkpoint):
                emit("foreign_checkpoint")
            resume_from_checkpoint = orders()["checkpoint"]
        watch = watch_class(self, is_first)
        self.pop_callback(watch_class)
        self.add_callback(watch)
        _mark_evaluations(self, watch)
        return train(self, resume_from_checkpoint, *arguments, **options)

    trainer_class.__init__ = confined_initialize
    trainer_class.save_model = confined_save_model
    trainer_class.push_to_hub = save_instead
    trainer_class.train = watched_train
