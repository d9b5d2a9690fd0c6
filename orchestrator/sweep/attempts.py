"""Taking one trial to its end, or to its next rung, on one worker, through as many attempts as it needs."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from engine import protocol
from engine.config import DEFAULTS
from engine.errors import DiskFullError, OutsideError
from engine.facts import Device
from engine.failures.modes import OUT_OF_MEMORY, Failure, Finding, Phase, TrialError
from engine.failures.remedies import remedy_for
from engine.planning.advice import memory_remedy
from engine.planning.applicability import inert, model_notices, unsupported
from engine.planning.plans import Choice, Planner
from engine.scores import cost
from engine.units import GIB, format_bytes, parse_seconds
from orchestrator.judge.grouping import row_scores
from orchestrator.report.progress import Progress
from orchestrator.search.objectives import Metric, MetricError, baselines, score_answers
from orchestrator.spec.schema import followed
from orchestrator.spec.secrets import without_secrets
from orchestrator.store.identity import FOLDER_KEYS
from orchestrator.store.records import Trial
from orchestrator.store.row_scores import ROW_SCORES
from orchestrator.store.store import write_whole
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, SYSTEM_PROMPT, read_answers
from orchestrator.sweep.events import Recorder
from orchestrator.sweep.preflight import Preflight
from orchestrator.workers.interface import Worker, WorkerLostError

_LOSSES_BEFORE_CRASH = 3
_LOADING_STALL_SECONDS = 3600
_COSTS = ("steps", "predicted_memory_gib", "peak_memory_gib")
# Errors that one of our own optimisations could have caused.
_MAYBE_OURS = ("unknown", "crash", "dtype_mismatch", "device_mismatch", "unsupported", "no_gradient", "bad_data")
# Failures that stop the sweep, unless one of these keys was swept to the value that may have brought them on.
_SWEPT_CAUSES = {
    "bad_model": FOLDER_KEYS,
    "environment": ("model.name", "model.quantization", "adapter.method", "optimizer.name", "execution.compile"),
}


@dataclass(frozen=True)
class Context:
    """What the trials of a sweep, or of a replay, share."""

    preflight: Preflight
    progress: Progress
    trials: Sequence[Trial]
    metrics: dict[str, Metric] = field(default_factory=dict)
    hardware: str | None = None
    planned_trials: int = 1
    one_plan: bool = False
    """Memory or speed is an objective, so a leaner plan would be an unfair one."""
    save: Callable[[Trial], None] = lambda trial: None
    rungs_ahead: Callable[[Trial], list[float]] = lambda trial: []
    judge: Callable[[Trial], protocol.Verdict] = lambda trial: protocol.Verdict(go_on=True)
    """Asked at each evaluation but the last."""


class TrialRun:
    """Leaves the trial's state and results in its record. It is `interrupted` if its worker has left."""

    def __init__(self, trial: Trial, recorder: Recorder, worker: Worker, context: Context) -> None:
        self.trial, self.recorder, self.worker, self.context = trial, recorder, worker, context
        self.config, self.files = trial.config, recorder.files

    def run(self) -> None:
        self.trial.state, self.trial.failure = "running", None
        if self.trial.trained and self.files.adapter.exists():
            return self._score()
        while self.trial.state == "running":
            attempts = len(self.trial.attempts)
            if self.trial.waits:  # its last attempt broke off at a rung
                self.trial.state = "paused"
                break
            try:
                self._attempt(self.worker.ready())
            except WorkerLostError as error:
                if self.worker.gone and len(self.trial.attempts) == attempts:  # it left before this trial ran there
                    self.trial.state = "interrupted"
                else:
                    self._lost(Finding("crash", str(error)), "load", 0)

    def _attempt(self, device: Device) -> None:
        trial, context = self.trial, self.context
        context.preflight.confirm_folders()
        trial.hardware, trial.versions = context.hardware or device.name, device.versions
        work = context.preflight.workload(self.config)
        for notice in (*inert(self.config, work.facts, device, trial.params), *model_notices(work)):
            context.progress.note_once(notice)
        history = [other.attempts for other in context.trials if other is not trial]
        left = max(1, context.planned_trials - sum(other.finished for other in context.trials))
        self.planner = Planner(work, device, history, left)
        choice = self.planner.next_plan(trial.attempts)
        if refusal := unsupported(self.config, work.facts, device) or self._will_not_fit(choice):
            self.recorder.attempt(trial, device, None)
            return self._fail(refusal, "load", 0)
        assert choice
        if self.config.execution.compile not in ("auto", choice.plan.compile):
            context.progress.note_once(
                f"execution.compile: {self.config.execution.compile} has no effect on some trials: graphs need "
                "LoRA in half precision on a dense model, an Ampere or newer GPU, no int8 and no checkpointing"
            )
        trial.attempts.append(self.planner.attempt(choice))
        context.save(trial)
        self.recorder.attempt(trial, device, choice.plan)
        self.files.log(f"Attempt {len(trial.attempts)}: {choice.plan}; predicted peak {format_bytes(choice.peak)}\n")
        trial.metrics["predicted_memory_gib"] = choice.peak / GIB
        try:
            result = self._watch(choice.plan)
        finally:
            self.files.log(without_secrets(self.worker.take_log()))
        if isinstance(result, protocol.Trained):
            self._succeed(result)
        else:
            self._recover(result, choice.plan)
        if self.config.optimizer.name == "paged_adamw_8bit" and device.backend == "cuda":
            self.worker.stop()  # bitsandbytes never frees paged state
        return None

    def _will_not_fit(self, choice: Choice | None) -> Finding | None:
        planner = self.planner
        mode = OUT_OF_MEMORY[planner.device.backend == "cpu"]
        room = format_bytes(planner.capacity)
        if choice is None:
            return Finding(mode, f"every allowed plan has run out of memory in {room}", memory_remedy(planner, True))
        if not planner.is_hopeless(choice):
            return None
        self.recorder.tag({"failure.predicted": True})
        self.trial.metrics["predicted_memory_gib"] = choice.needs / GIB
        needs = f"{format_bytes(choice.needs)} of {room}"
        if choice.estimate.host > planner.device.host_memory:
            mode, needs = "oom_host", f"{format_bytes(choice.estimate.host)} of host RAM to offload to"
        evidence = f"predicted, not run: even the leanest allowed plan ({choice.plan}) would need {needs}"
        return Finding(mode, evidence, memory_remedy(planner, False))

    def _job(self, plan: protocol.Plan) -> protocol.Train:
        worker, preflight, checkpoint = self.worker, self.context.preflight, self.files.checkpoint
        return protocol.Train(
            attempt=f"{self.trial.number}.{len(self.trial.attempts)}",
            config=worker.put_config(self.config),
            plan=plan,
            train=worker.put_data(preflight.train_file(self.config)),
            held_out=preflight.held_out and worker.put_data(preflight.held_out),
            checkpoint=worker.put(checkpoint) if checkpoint.exists() else None,
            retain=worker.put_data(preflight.retain.file) if preflight.retain else None,
            base_answers=bool(self.context.metrics),
            measured=self.context.one_plan,
            rungs=self.context.rungs_ahead(self.trial),
            best_by=followed(preflight.spec.search.objectives, [self.config.train.loss]),
        )

    def _watch(self, plan: protocol.Plan) -> protocol.Trained | protocol.Failed:
        """Follows the attempt's events, and ends it if it takes too long."""
        limits, trial = self.config.limits, self.trial
        stall, allowed = parse_seconds(limits.stall_time), limits.trial_time and parse_seconds(limits.trial_time)
        where, started = protocol.Position(phase="load"), False
        heard = checked = time.monotonic()
        for event in self.worker.submit(self._job(plan)):
            now = time.monotonic()
            trial.seconds += (now - checked) * started
            checked = now
            if isinstance(event, protocol.Trained | protocol.Failed):
                return event
            if event:
                where = event if isinstance(event, protocol.Position) else where
                started |= isinstance(event, protocol.Started)
                self._record(event)
                heard = time.monotonic()
            if now - heard > (max(stall, _LOADING_STALL_SECONDS) if where.phase in ("load", "data") else stall):
                evidence = f"a stall: no progress for {now - heard:.0f} s (limits.stall_time is {limits.stall_time})"
                remedy = "Raise `limits.stall_time` if the work is only slow, or see in the log where it stopped."
            elif allowed and trial.seconds > allowed:
                evidence = f"still running after {trial.seconds:.0f} s (limits.trial_time is {limits.trial_time})"
                remedy = "Raise `limits.trial_time`, or lower `train.steps` or `train.epochs`."
            else:
                continue
            self.worker.stop()
            break
        return protocol.Failed(
            finding=Finding("timeout", evidence, remedy), phase=where.phase, step=where.step, cause="trial"
        )

    def _record(self, event: protocol.Message) -> None:
        trial, recorder = self.trial, self.recorder
        if isinstance(event, protocol.Started):
            trial.total_steps, trial.counts = event.steps, event.counts
            # What it scored at a rung is not its result.
            trial.metrics = {name: trial.metrics[name] for name in _COSTS if name in trial.metrics} | event.metrics
            recorder.tag({f"data.{key}": value for key, value in event.counts.model_dump().items()})
            recorder.measure(0, event.metrics)
            self.context.progress.trial_began(trial, event.first_step)
        elif isinstance(event, protocol.Stepped):
            trial.metrics |= {"steps": event.step, "peak_memory_gib": event.metrics["memory_gib"]}
            recorder.measure(event.step, event.metrics)
            self.context.progress.trial_stepped(trial, event.step, event.metrics["train_loss"])
        elif isinstance(event, protocol.Evaluated):
            self._evaluated(event)
        elif isinstance(event, protocol.Checkpointed):
            self.worker.fetch(event.path, self.files.checkpoint)
            self.context.save(trial)

    def _evaluated(self, event: protocol.Evaluated) -> None:
        trial, spec = self.trial, self.context.preflight.spec
        found = cost(event.metrics, followed(spec.search.objectives, spec.losses))
        earlier = {step: value for step, value in trial.evaluations.items() if step < event.step}
        trial.evaluations = earlier | ({} if event.extra else {event.step: found})
        if event.rung:
            trial.promoted_at = event.step if trial.start_with else trial.promoted_at
            trial.rungs = trial.rungs | {event.step: min([found, *earlier.values(), *trial.rungs.values()])}
            self.context.save(trial)  # before its checkpoint, from which it would go on unjudged
            self.recorder.standing(trial)
        judged = event.step < trial.total_steps and not trial.start_with
        verdict = self.context.judge(trial) if judged else protocol.Verdict(go_on=True)
        self.worker.send(verdict.model_copy(update={"attempt": event.attempt}))
        self.recorder.measure(event.step, {"rung_" * event.extra + name: v for name, v in event.metrics.items()})
        self.context.progress.trial_evaluated(trial, event.step, event.metrics)

    def _close_attempt(self, outcome: str, peak: float, text: str) -> None:
        attempts = self.trial.attempts
        attempts[-1] = attempts[-1].model_copy(update={"outcome": outcome, "peak": int(peak)})
        self.recorder.tag({f"attempt.{len(attempts)}": f"{attempts[-1].plan}: {text}"})

    def _succeed(self, result: protocol.Trained) -> None:
        trial = self.trial
        self._close_attempt("done", result.metrics["peak_memory_gib"] * GIB, result.state)
        peak = max(attempt.peak for attempt in trial.attempts if attempt.outcome == "done")  # pauses included
        trial.metrics |= result.metrics | {"peak_memory_gib": peak / GIB}
        if not result.adapter:
            trial.state = "paused" if trial.waits else "pruned"
            return
        if result.answers:
            self.files.keep_answers(result.answers)
        if result.base_answers:
            self.files.keep_answers(result.base_answers, BASE_ANSWERS)
        found = self.context.preflight
        if found.held_out:
            retain = found.retain.grouped if found.retain else None
            rows = row_scores(result, found.held_out_groups(), retain, self.context.metrics)
            write_whole(self.files.artifacts / ROW_SCORES, rows.model_dump_json())
        write_whole(self.files.artifacts / SYSTEM_PROMPT, found.pool.system_prompt.model_dump_json())
        shutil.rmtree(self.files.adapter, ignore_errors=True)  # from an attempt that was killed at this point
        self.worker.fetch(result.adapter, self.files.adapter)
        trial.trained = True
        self._score()

    def _score(self) -> None:
        trial, metrics = self.trial, self.context.metrics if self.context.preflight.held_out else {}
        try:
            trial.metrics |= score_answers(metrics, read_answers(self.files.artifacts / ANSWERS))
            trial.metrics |= baselines(metrics, read_answers(self.files.artifacts / BASE_ANSWERS))
        except TrialError as error:
            return self._fail(error.finding, "eval", trial.total_steps)
        except MetricError as error:
            raise OutsideError(str(error), f"Trial {trial.number}'s answers are kept. Mend the function.") from error
        trial.state = "complete"

    def _recover(self, failed: protocol.Failed, plan: protocol.Plan) -> None:
        """Leaves the trial running if another attempt is worth making."""
        finding, trial, progress = failed.finding, self.trial, self.context.progress
        said = f"{finding.mode} in {failed.phase} at step {failed.step}"
        if finding.mode == "disk_full":
            raise DiskFullError(finding.evidence)
        self.context.preflight.confirm_folders()
        if finding.mode == "bad_model" and self.files.checkpoint.exists():  # the damaged weights may be those
            self._close_attempt("other", 0, said)
            self.files.checkpoint.unlink()
            return progress.note(f"Trial {trial.number}: {finding.evidence}; starting again without its checkpoint")
        if _is_not_the_settings(failed, trial) and not _may_be_our_fault(failed, plan):
            self._close_attempt("other", 0, said)
            raise OutsideError(without_secrets(finding.evidence), remedy_for(finding, None))
        if failed.cause == "lost":
            self._close_attempt("other", 0, "the worker was lost")
            return self._lost(finding, failed.phase, failed.step)
        if finding.mode in OUT_OF_MEMORY:
            on_host = finding.mode == "oom_host" and self.planner.device.backend != "cpu"
            self._close_attempt("host_oom" if on_host else "oom", failed.peak_bytes, said)
            # No plan makes the weights smaller.
            loaded = failed.phase != "load" or plan.compile != "none"
            if loaded and not self.context.one_plan and (choice := self.planner.next_plan(trial.attempts)):
                return progress.note(f"Trial {trial.number}: {said}; going on with {choice.plan}")
            capacity = self.planner.device.host_memory if on_host else self.planner.capacity
            evidence = (
                f"{finding.evidence.rstrip('.')}; the capacity is {format_bytes(capacity)}, and the plan was {plan}"
            )
            finding = Finding(finding.mode, evidence, memory_remedy(self.planner, True))
        elif _may_be_our_fault(failed, plan):
            self._close_attempt("fast_path", 0, finding.evidence[:200])
            return progress.note(
                f"Trial {trial.number}: a fast plan failed ({finding.evidence[:200]}); trying a plainer one"
            )
        else:
            self._close_attempt("other", 0, said)
        if failed.traceback:
            (self.files.artifacts / "traceback.txt").write_text(without_secrets(failed.traceback), encoding="utf-8")
        return self._fail(finding, failed.phase, failed.step)

    def _lost(self, finding: Finding, phase: Phase, step: int) -> None:
        trial = self.trial
        trial.losses_of_worker += 1
        if trial.losses_of_worker >= _LOSSES_BEFORE_CRASH:
            remedy = (
                "Find what kills the worker, such as a job scheduler or a watchdog, then `finesweep replay` the trial."
            )
            return self._fail(Finding("crash", f"{finding.evidence}, for the third time", remedy), phase, step)
        trial.state = "interrupted" if self.worker.gone else "running"
        return self.context.progress.note(f"Trial {trial.number}: {finding.evidence}; it will go on")

    def _fail(self, finding: Finding, phase: Phase, step: int) -> None:
        trial = self.trial
        evidence, remedy = without_secrets(finding.evidence), remedy_for(finding, self.config)
        trial.failure = Failure(
            mode=finding.mode, phase=phase, step=step, evidence=evidence, remedy=remedy, in_update=finding.in_update
        )
        trial.metrics = {key: value for key, value in trial.metrics.items() if not key.startswith("eval_")}
        trial.state = "failed"
        self.files.log(f"Failed in {phase} at step {step}: {finding.mode}: {evidence}\n{remedy}\n")


def _may_be_our_fault(failed: protocol.Failed, plan: protocol.Plan) -> bool:
    if failed.cause == "fast_path" or (failed.finding.mode == "environment" and plan.compile != "none"):
        return True
    suspect = failed.finding.mode in _MAYBE_OURS and failed.phase in ("load", "train", "eval")
    return suspect and {"error": plan.packed, "signal": plan.compile != "none"}.get(failed.cause, False)


def _is_not_the_settings(failed: protocol.Failed, trial: Trial) -> bool:
    if failed.cause == "outside" or failed.finding.mode not in _SWEPT_CAUSES:
        return failed.cause == "outside"
    return all(trial.params.get(key, DEFAULTS[key]) == DEFAULTS[key] for key in _SWEPT_CAUSES[failed.finding.mode])
