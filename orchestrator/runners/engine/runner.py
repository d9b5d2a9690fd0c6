"""Trials that our own engine trains: choosing an execution plan, and recovering when an attempt fails."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine import protocol
from engine.config import DEFAULTS, TrialConfig
from engine.errors import DiskFullError, FinesweepError, OutsideError
from engine.facts import Device
from engine.failures.modes import OUT_OF_MEMORY, Finding, Mode
from engine.failures.remedies import remedy_for
from engine.files import write_whole
from engine.planning.advice import memory_remedy
from engine.planning.applicability import inert, model_notices, unsupported
from engine.planning.plans import Choice, Planner
from engine.scores import cost
from engine.units import GIB, format_bytes
from orchestrator.base.reporter import Reporter
from orchestrator.evaluation.grouping import row_scores
from orchestrator.metrics.judge import JudgeError
from orchestrator.metrics.scoring import MetricError, answer_metrics
from orchestrator.metrics.table import Metric
from orchestrator.runners.engine.preflight import Preflight
from orchestrator.runners.interface import Supervisor
from orchestrator.runners.trial_run import TrialRun
from orchestrator.spec.learning_rate import known_learning_rate
from orchestrator.spec.objectives import checkpoint_metric, monitor_metric
from orchestrator.spec.secrets import without_secrets
from orchestrator.store.identity import FOLDER_KEYS, config_digest
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import (
    BASE_ANSWERS,
    ROW_SCORES,
    SYSTEM_PROMPT,
    write_answers,
)
from orchestrator.workers.interface import Worker

# Errors that one of our own optimisations could have caused.
_MAYBE_OURS = ("unknown", "crash", "dtype_mismatch", "device_mismatch", "unsupported", "no_gradient", "bad_data")
# Failures that stop the sweep, unless one of these keys was swept to the value that may have brought them on.
_SWEPT_CAUSES = {
    "bad_model": FOLDER_KEYS,
    "environment": ("model.name", "model.quantization", "adapter.method", "optimizer.name", "execution.compile"),
}
# What a trial's earlier attempts measured that still holds when it goes on.
_LASTING_METRICS = ("steps", "predicted_memory_gib", "peak_memory_gib")
# Memory that the allocator does not see, such as a paged optimizer's, looks like another process's every time.
_MOST_TIMES_CROWDED_OUT = 3


@dataclass(frozen=True)
class EngineRunner:
    """The `TrialRunner` of a spec with a model and data."""

    preflight: Preflight
    reporter: Reporter
    metrics: Sequence[Metric] = ()
    """Those that are scored on generated answers."""
    hardware: str | None = None
    """A label to record in place of the device's name."""
    execution: Mapping[str, Any] = field(default_factory=dict)
    """See `SweepInfo.execution`."""

    def configure(self, params: Mapping[str, Any]) -> TrialConfig:
        self.preflight.confirm_folders()  # or the trial would be given the digest of a missing model
        return self.preflight.resolve(self.preflight.spec.trial(params), self.execution)

    def current_config(self, trial: Trial) -> TrialConfig | None:
        return self.preflight.current_config(trial, self.execution)

    def usual_learning_rate(self, params: dict[str, Any]) -> float | None:
        config = self.preflight.spec.trial(params)
        work = self.preflight.workload(self.preflight.resolve(config))
        return known_learning_rate(config, work.facts.hidden, work.steps)

    def new_trial(self, number: int, params: dict[str, Any], config: TrialConfig) -> Trial:
        data_digest = self.preflight.data_of(config.data).digest
        return Trial(
            number=number,
            params=params,
            config=config,
            config_digest=config_digest(config, data_digest),
            data_digest=data_digest,
            shares_answers=bool(self.preflight.spec.generation.examples),
        )

    def run(self, trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor) -> None:
        _EngineRun(self, trial, recorder, worker, supervisor).run()


class _EngineRun(TrialRun):
    def __init__(
        self, runner: EngineRunner, trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor
    ) -> None:
        super().__init__(trial, recorder, worker, supervisor)
        self.runner = runner
        self.preflight = runner.preflight.of(trial.config)
        self.answer_metrics = runner.metrics if runner.preflight.held_out else ()
        self.objectives = runner.preflight.spec.search.objectives
        self.keeps_its_plan = any(objective.metric.is_resource for objective in self.objectives)
        """Memory or speed ranks it, so a more frugal plan would be an unfair one."""
        self.checkpoint_metric = checkpoint_metric(self.objectives) if runner.metrics else None
        self.unscored: FinesweepError | None = None
        """Why this attempt's last answers could not be scored."""
        self.times_crowded_out = 0

    def attempt(self, device: Device) -> None:
        trial = self.trial
        self.preflight.confirm_folders()
        trial.hardware = self.runner.hardware or device.name
        trial.versions = device.versions
        planner = self._planner(device)
        choice = planner.next_plan(trial.attempts)
        refusal = unsupported(self.config, planner.work.facts, device)
        if not refusal and self._goes_elsewhere(planner):
            trial.move("interrupt")
            return
        refusal = refusal or self._will_not_fit(planner, choice)
        if refusal:
            self.recorder.attempt(trial, device, None)
            self.fail(refusal, "load", 0)
            return

        assert choice
        self._begin_attempt(planner, choice)
        try:
            result = self.watch(self._job(choice.plan))
        finally:
            self.files.log(without_secrets(self.worker.take_log()))
        if isinstance(result, protocol.Trained):
            self._succeed(result)
        else:
            assert isinstance(result, protocol.Failed)
            self._recover(result, planner, choice.plan)
        if self.config.optimizer.name == "paged_adamw_8bit" and device.backend == "cuda":
            self.worker.stop()  # bitsandbytes never frees paged state

    def _planner(self, device: Device) -> Planner:
        work = self.preflight.workload(self.config)
        for notice in (*inert(self.config, work.facts, device, self.trial.params), *model_notices(work)):
            self.runner.reporter.notify(notice)
        trials = self.supervisor.trials
        history = [other.attempts for other in trials if other is not self.trial]
        trials_left = max(1, self.supervisor.planned - sum(other.finished for other in trials))
        return Planner(work, device, history, trials_left)

    def _goes_elsewhere(self, planner: Planner) -> bool:
        """Give up this worker for a larger one, or for good if it is other processes that leave too little room."""
        worker = self.worker
        if not worker.may_regroup or planner.fits(self.trial.attempts):
            return False
        gpus = self._more_gpus(planner)
        if gpus:
            self.progress.say(self.trial, f"it does not fit on {worker.name}; waiting for {gpus} GPUs")
            worker.wanted_devices = gpus
            worker.retiring = True
            return True
        if any(planner.device.taken) and planner.on(planner.device.if_idle()).fits(self.trial.attempts):
            worker.leave_out(f"{planner.device.describe_taken()}, and trial {self.trial.number} needs that room")
            return True
        return False

    def _more_gpus(self, planner: Planner) -> int | None:
        """Return the fewest GPUs that fit, if the pool can make such a worker."""
        if not self.worker.may_regroup or self.config.execution.devices_per_trial != "auto":
            return None
        counts = range(len(planner.device.memories) + 1, self.worker.most_devices + 1)
        return next((count for count in counts if planner.with_gpus(count).fits(self.trial.attempts)), None)

    def _will_not_fit(self, planner: Planner, choice: Choice | None) -> Finding | None:
        mode: Mode = "oom_host" if planner.device.backend == "cpu" else "oom_device"
        room = format_bytes(planner.capacity)
        if choice is None:
            return Finding(mode, f"every allowed plan has run out of memory in {room}", memory_remedy(planner, True))
        if not planner.is_hopeless(choice):
            return None
        self.recorder.tag({"failure.predicted": True})
        self.trial.metrics["predicted_memory_gib"] = choice.needs / GIB
        needs = f"{format_bytes(choice.needs)} of {room}"
        if choice.estimate.host > planner.device.host_memory:
            mode = "oom_host"
            needs = f"{format_bytes(choice.estimate.host)} of host RAM to offload to"
        evidence = f"predicted, not run: even the most frugal plan ({choice.plan}) would need {needs}"
        return Finding(mode, evidence, memory_remedy(planner, False))

    def _begin_attempt(self, planner: Planner, choice: Choice) -> None:
        trial = self.trial
        if self.config.execution.compile not in ("auto", choice.plan.compile):
            self.runner.reporter.notify(
                f"execution.compile: {self.config.execution.compile} has no effect on some trials: graphs need "
                "LoRA in half precision on a dense model, an Ampere or newer GPU, no int8 and no checkpointing"
            )
        trial.attempts.append(planner.attempt(choice))
        self.supervisor.save(trial)
        self.recorder.attempt(trial, planner.device, choice.plan)
        self.files.log(f"Attempt {len(trial.attempts)}: {choice.plan}; predicted peak {format_bytes(choice.peak)}\n")
        trial.metrics["predicted_memory_gib"] = choice.peak / GIB

    def _job(self, plan: protocol.Plan) -> protocol.Train:
        worker = self.worker
        preflight = self.preflight
        checkpoint = self.files.checkpoint
        return protocol.Train(
            attempt=f"{self.trial.number}.{len(self.trial.attempts)}",
            config=worker.put_config(self.config),
            plan=plan,
            train=worker.put_data(preflight.train_file(self.config)),
            held_out=worker.put_data(preflight.held_out) if preflight.held_out else None,
            checkpoint=worker.put(checkpoint) if checkpoint.exists() else None,
            retain=worker.put_data(preflight.retain.file) if preflight.retain else None,
            base_answers=bool(self.runner.metrics),
            measured=self.keeps_its_plan,
            rungs=self.supervisor.rungs_ahead(self.trial),
            scored_rungs=self.supervisor.scored_rungs(),
            best_by=monitor_metric(self.objectives, [self.config.train.loss]),
            best_by_answers=bool(self.checkpoint_metric),
        )

    def on_event(self, event: protocol.Message) -> None:
        if isinstance(event, protocol.Started):
            self._on_start(event)
        elif isinstance(event, protocol.Stepped):
            self.on_step(event)
        elif isinstance(event, protocol.Evaluated):
            self._on_evaluation(event)
        elif isinstance(event, protocol.Checkpointed):
            self.worker.fetch(event.path, self.files.checkpoint)
            self.supervisor.save(self.trial)

    def _on_evaluation(self, event: protocol.Evaluated) -> None:
        figures = {}
        if event.answers:
            try:
                figures = answer_metrics(self.runner.metrics, self._with_rows(event.answers))
            except (MetricError, JudgeError) as error:
                self.unscored = error
                postponed = protocol.ContinueDecision(attempt=event.attempt, go_on=False, save=True, is_postponed=True)
                self.worker.send(postponed)
                return
        score = None
        if self.checkpoint_metric and self.checkpoint_metric.name in figures:
            score = self.checkpoint_metric.cost(figures[self.checkpoint_metric.name])
            if any(metric.function for metric in self.runner.metrics):
                self._keep_for_rescoring(event)
        elif event.scored_rung and not self.checkpoint_metric:
            objective = self.objectives[0].metric
            score = objective.cost((self.trial.metrics | event.metrics)[objective.name])
        loss = cost(event.metrics, monitor_metric(self.objectives, self.preflight.spec.losses))
        self.on_evaluation(event, loss, score=score, figures=figures)

    def _keep_for_rescoring(self, event: protocol.Evaluated) -> None:
        """Keep the answers, which show whether an edit of the user's function has changed this score."""
        path = self.files.answers_at(event.step)
        path.parent.mkdir(exist_ok=True)
        write_answers(path, self._with_rows(event.answers))

    def _with_rows(self, answers: Sequence[protocol.Answer]) -> list[protocol.Answer]:
        return self.preflight.held_out_sample.with_rows(answers, self.runner.metrics)

    def _on_start(self, event: protocol.Started) -> None:
        trial = self.trial
        counts = event.counts
        trial.total_steps = event.steps
        trial.counts = counts
        trial.fingerprint = event.fingerprint
        # What it scored at a rung is not its result.
        trial.metrics = {
            name: trial.metrics[name] for name in _LASTING_METRICS if name in trial.metrics
        } | event.metrics
        self.recorder.started(counts, event.fingerprint)
        self.recorder.measure(0, event.metrics)
        if event.first_step > 1:
            self.progress.say(trial, f"continuing from its checkpoint at step {event.first_step - 1}")
        if counts.cut or counts.skipped:
            self.progress.say(trial, f"{counts.cut:,} examples cut, {counts.skipped:,} skipped", "faint")

    def _close_attempt(self, outcome: str, text: str, peak: float = 0) -> None:
        attempts = self.trial.attempts
        attempts[-1] = attempts[-1].model_copy(update={"outcome": outcome, "peak": int(peak)})
        self.recorder.tag({f"attempt.{len(attempts)}": f"{attempts[-1].plan}: {text}"})

    def _succeed(self, result: protocol.Trained) -> None:
        trial = self.trial
        self._close_attempt("done", result.state, peak=result.metrics["peak_memory_gib"] * GIB)
        peak = max(attempt.peak for attempt in trial.attempts if attempt.outcome == "done")  # pauses included
        if self.unscored:
            raise self.not_scored(self.unscored) from self.unscored
        trial.metrics |= result.metrics | {"peak_memory_gib": peak / GIB}
        if not result.adapter:
            trial.move("pause" if trial.at_rung else "prune")
            return
        self._keep_artifacts(result)
        shutil.rmtree(self.files.adapter, ignore_errors=True)  # from an attempt that was killed at this point
        self.worker.fetch(result.adapter, self.files.adapter)
        self.preflight.record_training(self.config, self.files.adapter)
        trial.trained = True
        self.score_answers()

    def _keep_artifacts(self, result: protocol.Trained) -> None:
        preflight = self.preflight
        if result.answers:
            self.files.keep_answers(self._with_rows(result.answers))
        if result.base_answers:
            self.files.keep_answers(self._with_rows(result.base_answers), BASE_ANSWERS)
        if preflight.held_out:
            retain = preflight.retain.grouped if preflight.retain else None
            rows = row_scores(result, preflight.held_out_groups(), retain)
            write_whole(self.files.artifacts / ROW_SCORES, rows.model_dump_json())
        write_whole(self.files.artifacts / SYSTEM_PROMPT, preflight.all_data.system_prompt.model_dump_json())

    def _recover(self, failed: protocol.Failed, planner: Planner, plan: protocol.Plan) -> None:
        """Stop the sweep, fail the trial, or leave it running for another attempt."""
        finding = failed.finding
        summary = f"{finding.mode} in {failed.phase} at step {failed.step}"
        if finding.mode == "disk_full":
            raise DiskFullError(finding.evidence)
        self.preflight.confirm_folders()
        if finding.mode == "bad_model" and self.files.checkpoint.exists():  # the damaged weights may be those
            self._close_attempt("other", summary)
            self.files.checkpoint.unlink()
            self.progress.say(self.trial, f"{finding.evidence}; starting again without its checkpoint")
        elif _is_not_the_settings(failed, self.trial) and not _may_be_our_fault(failed, plan):
            self._close_attempt("other", summary)
            raise OutsideError(without_secrets(finding.evidence), remedy_for(finding, None))
        elif failed.cause == "lost":
            self._close_attempt("other", "the worker was lost")
            self.lose_worker(finding, failed.phase, failed.step)
        elif self._was_crowded_out(failed, planner.device):
            self._close_attempt("other", f"{summary}, since another process took memory")
            self.progress.say(self.trial, f"another process has taken memory on {self.worker.name}; planning again")
        elif finding.mode in OUT_OF_MEMORY:
            self._recover_memory(failed, planner, plan, summary)
        elif _needs_plain_plan(failed, plan):
            self._close_attempt("suspect", finding.evidence[:200])
            self.progress.say(self.trial, f"{finding.evidence[:200]}; trying the plain plan once")
        elif _may_be_our_fault(failed, plan):
            self._close_attempt("fast_path", finding.evidence[:200])
            self.progress.say(self.trial, f"a fast plan failed ({finding.evidence[:200]}); trying a simpler one")
        else:
            self._close_attempt("other", summary)
            self._give_up(failed, finding)

    def _was_crowded_out(self, failed: protocol.Failed, device: Device) -> bool:
        """Return whether others hold more memory than was planned for. A new worker process will measure that."""
        has_grown = any(now > planned for now, planned in zip(failed.taken, device.taken, strict=False))
        self.times_crowded_out += has_grown
        return has_grown and self.times_crowded_out <= _MOST_TIMES_CROWDED_OUT

    def _recover_memory(self, failed: protocol.Failed, planner: Planner, plan: protocol.Plan, summary: str) -> None:
        finding = failed.finding
        on_host = finding.mode == "oom_host" and planner.device.backend != "cpu"
        weights_fit = failed.phase != "load" or plan.compile != "none"  # only more GPUs make them smaller
        if on_host:
            outcome = "host_oom"
        else:
            outcome = "oom" if weights_fit else "load_oom"
        self._close_attempt(outcome, summary, peak=failed.peak_bytes)
        if (weights_fit or not on_host) and not self.keeps_its_plan:
            choice = planner.next_plan(self.trial.attempts)
            if choice or self._more_gpus(planner):
                self.progress.say(self.trial, f"{summary}; going on with {choice.plan if choice else 'more GPUs'}")
                return
        capacity = planner.device.host_memory if on_host else planner.capacity
        evidence = f"{finding.evidence.rstrip('.')}; the capacity is {format_bytes(capacity)}, and the plan was {plan}"
        self._give_up(failed, Finding(finding.mode, evidence, memory_remedy(planner, True)))

    def _give_up(self, failed: protocol.Failed, finding: Finding) -> None:
        if failed.traceback:
            (self.files.artifacts / "traceback.txt").write_text(without_secrets(failed.traceback), encoding="utf-8")
        self.fail(finding, failed.phase, failed.step)


def _may_be_our_fault(failed: protocol.Failed, plan: protocol.Plan) -> bool:
    """Return whether a simpler plan might not have failed."""
    is_compiled = plan.compile != "none"
    if failed.cause == "fast_path" or (failed.finding.mode == "environment" and is_compiled):
        return True
    if failed.finding.mode not in _MAYBE_OURS or failed.phase not in ("load", "train", "eval"):
        return False
    return failed.cause == "error" and plan.has_fast_path


def _needs_plain_plan(failed: protocol.Failed, plan: protocol.Plan) -> bool:
    """Return whether a fast plan hung, aborted or gave NaN. Those cost too much to try each simpler plan in turn."""
    aborted = failed.cause == "signal" and failed.finding.mode in _MAYBE_OURS
    return plan.has_fast_path and failed.phase in ("load", "train", "eval") and (aborted or failed.cause == "suspect")


def _is_not_the_settings(failed: protocol.Failed, trial: Trial) -> bool:
    """Return whether every other trial would fail in the same way."""
    if failed.cause == "outside":
        return True
    if failed.finding.mode not in _SWEPT_CAUSES:
        return False
    return all(trial.params.get(key, DEFAULTS[key]) == DEFAULTS[key] for key in _SWEPT_CAUSES[failed.finding.mode])
