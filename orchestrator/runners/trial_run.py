"""Taking one trial to its end, or to its next rung, on one worker, through as many attempts as it needs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial

from engine import protocol
from engine.errors import FinesweepError, OutsideError
from engine.facts import Device
from engine.failures.modes import Failure, Finding, Phase
from engine.failures.remedies import remedy_for
from engine.files import write_whole
from engine.units import parse_seconds
from orchestrator.metrics.judge import JudgeError
from orchestrator.metrics.scoring import MetricError, answer_metrics
from orchestrator.metrics.table import Metric
from orchestrator.results.failures import remedy_among
from orchestrator.runners.interface import Supervisor
from orchestrator.spec.secrets import without_secrets
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, ROW_SCORES, read_answers, read_row_scores
from orchestrator.workers.interface import Worker, WorkerLostError

_LOSSES_BEFORE_CRASH = 3


class _PrunedByUserError(Exception):
    """Ends an attempt at once, for `finesweep stop --trial`."""


def _until(curve: Mapping[int, float], step: int, value: float | None) -> dict[int, float]:
    """Return the curve with this as its last point. An attempt that broke off may have got further."""
    points = {earlier: cost for earlier, cost in curve.items() if earlier < step}
    if value is not None:
        points[step] = value
    return points


class TrialRun(ABC):
    """What is the same for every kind of trial: time limits, steps and evaluations, rungs, and a lost worker."""

    loading_stall_seconds = 3600
    """A worker says little while it loads, so it gets at least this long then."""

    def __init__(self, trial: Trial, recorder: Recorder, worker: Worker, supervisor: Supervisor) -> None:
        self.trial = trial
        self.recorder = recorder
        self.worker = worker
        self.supervisor = supervisor
        self.config = trial.config
        self.files = recorder.files
        self.progress = supervisor.progress
        self.answer_metrics: Sequence[Metric] = ()
        """Those that its generated answers are scored by."""
        worker.on_download = partial(self.progress.downloading, trial)

    @abstractmethod
    def attempt(self, device: Device) -> None:
        """Make one attempt. Leave the trial `running` if another is worth making."""

    @abstractmethod
    def on_event(self, event: protocol.Message) -> None:
        """Take in one of the job's events."""

    def run(self) -> None:
        """Make attempts until the trial has ended or paused. It is `interrupted` if its worker has left."""
        trial = self.trial
        trial.move("start")
        if trial.trained and self.files.adapter.exists():
            self.score_answers()
        while trial.state == "running":
            if trial.at_rung:  # its last attempt broke off there
                trial.move("pause")
                return
            attempts = len(trial.attempts)
            try:
                self.attempt(self.worker.ready())
            except _PrunedByUserError:
                trial.move("prune")
            except WorkerLostError as error:
                if self.worker.gone and len(trial.attempts) == attempts:  # it left before this trial ran there
                    trial.move("interrupt")
                else:
                    self.lose_worker(Finding("crash", str(error)), "load", 0)

    def watch(self, job: protocol.Message) -> protocol.Result:
        """Have the worker run a job, follow its events, and end it if it takes too long."""
        where = protocol.Position(phase="load")
        has_started = False
        heard_at = checked_at = time.monotonic()
        for event in self.worker.submit(job):
            now = time.monotonic()
            if has_started:
                self.trial.seconds += now - checked_at
            checked_at = now
            if isinstance(event, protocol.Result):
                return event
            if isinstance(event, protocol.Position):
                where = event
            if event:
                has_started |= isinstance(event, protocol.Started | protocol.CommandStarted)
                self.on_event(event)
                heard_at = time.monotonic()
            if self.supervisor.is_to_be_pruned(self.trial):
                self.worker.stop()
                raise _PrunedByUserError
            timeout = self._timeout(silence=now - heard_at, where=where)
            if timeout:
                self.worker.stop()
                return timeout
        raise AssertionError("a job's last event is its result")

    def _timeout(self, silence: float, where: protocol.Position) -> protocol.Failed | None:
        limits = self.config.limits
        patience = parse_seconds(limits.stall_time)
        if where.phase in ("load", "data"):
            patience = max(patience, self.loading_stall_seconds)
        if silence > patience:
            finding = Finding(
                "timeout",
                f"a stall: no progress for {silence:.0f} s (limits.stall_time is {limits.stall_time})",
                "Raise `limits.stall_time` if the work is only slow, or see in the log where it stopped.",
            )
            return protocol.Failed(finding=finding, phase=where.phase, step=where.step, cause="suspect")
        if limits.trial_time and self.trial.seconds > parse_seconds(limits.trial_time):
            finding = Finding(
                "timeout",
                f"still running after {self.trial.seconds:.0f} s (limits.trial_time is {limits.trial_time})",
                "Raise `limits.trial_time`, or train for fewer steps.",
            )
            return protocol.Failed(finding=finding, phase=where.phase, step=where.step, cause="trial")
        return None

    def on_step(self, event: protocol.Stepped) -> None:
        self.trial.metrics |= {"steps": event.step, "peak_memory_gib": event.metrics["memory_gib"]}
        self.recorder.measure(event.step, event.metrics)
        self.progress.stepped(self.trial, event.step, event.metrics["train_loss"])

    def on_evaluation(
        self, event: protocol.Evaluated, loss: float, score: float | None = None, figures: Mapping[str, float] = {}
    ) -> None:
        """Record an evaluation, and tell the worker whether to go on.

        `loss` is the cost that every evaluation measures. `score` is the objective's, where that is another, and
        `figures` are any metrics that the worker does not know yet.
        """
        trial = self.trial
        # Never changed in place, since other workers' threads read them.
        trial.evaluations = _until(trial.evaluations, event.step, None if event.extra else loss)
        trial.scores = _until(trial.scores, event.step, score)
        if event.rung:
            if trial.start_with:
                trial.promoted_at = event.step
            if event.scored_rung and score is not None:
                trial.rung_scores = trial.rung_scores | {event.step: min(trial.scores.values())}
            trial.rungs = trial.rungs | {event.step: min([loss, *trial.evaluations.values(), *trial.rungs.values()])}
            self.supervisor.save(trial)  # before its checkpoint, from which it would go on unjudged
            self.recorder.record_rungs(trial)

        decision = protocol.ContinueDecision(go_on=True)
        if event.step < trial.total_steps and not trial.start_with:
            decision = self.supervisor.decide(trial)
            if event.rung and decision.go_on:
                self.recorder.record_rungs(trial)
        scored = {"figures": dict(figures), "cost": score} if figures else {}
        self.worker.send(decision.model_copy(update={"attempt": event.attempt} | scored))

        metrics = event.metrics | dict(figures)
        prefix = "rung_" if event.extra else ""
        self.recorder.measure(event.step, {prefix + name: value for name, value in metrics.items()})
        self.progress.evaluated(trial, event.step, metrics)

    def score_answers(self) -> None:
        """Complete the trial, whose adapter and answers are in the store."""
        trial = self.trial
        metrics = self.answer_metrics
        answers = read_answers(self.files.artifacts / ANSWERS)
        if metrics and not answers:
            evidence = f"no held-out example has a prompt to answer, so there is no {metrics[0].name}"
            self.fail(Finding("bad_data", evidence), "eval", trial.total_steps)
            return
        try:
            trial.metrics |= answer_metrics(metrics, answers, read_answers(self.files.artifacts / BASE_ANSWERS))
        except (MetricError, JudgeError) as error:
            raise self.not_scored(error) from error
        if answers:
            trial.metrics["unended_answers"] = sum(not answer.ended for answer in answers)
        path = self.files.artifacts / ROW_SCORES
        if metrics and path.exists():  # format 1 has none
            values = {metric.name: metric.of_answers(answers) for metric in metrics if metric.of_answers}
            write_whole(path, read_row_scores(path).model_copy(update={"answer_values": values}).model_dump_json())
        trial.move("complete")

    def not_scored(self, error: FinesweepError) -> OutsideError:
        remedy = "Bring the judge back." if isinstance(error, JudgeError) else "Fix the function."
        return OutsideError(str(error), f"Trial {self.trial.number}'s training is kept. {remedy}")

    def lose_worker(self, finding: Finding, phase: Phase, step: int) -> None:
        """Go on with another worker process, unless this trial has lost too many."""
        trial = self.trial
        trial.losses_of_worker += 1
        if trial.losses_of_worker >= _LOSSES_BEFORE_CRASH:
            remedy = (
                "Find what kills the worker, such as a job scheduler or a watchdog, then `finesweep replay` the trial."
            )
            self.fail(Finding("crash", f"{finding.evidence}, for the third time", remedy), phase, step)
            return
        if self.worker.gone:
            trial.move("interrupt")
        self.progress.say(trial, f"{finding.evidence}; it will go on")

    def remedy(self, finding: Finding) -> str:
        return remedy_for(finding, self.config)

    def fail(self, finding: Finding, phase: Phase, step: int) -> None:
        trial = self.trial
        failure = Failure(
            mode=finding.mode,
            phase=phase,
            step=step,
            evidence=without_secrets(finding.evidence),
            remedy=self.remedy(finding),
            in_update=finding.in_update,
        )
        trial.metrics = {name: value for name, value in trial.metrics.items() if not name.startswith("eval_")}
        trial.move("fail", failure)
        failure = trial.failure = failure.model_copy(update={"remedy": remedy_among(trial, self.supervisor.trials)})
        self.files.log(f"Failed in {phase} at step {step}: {failure.mode}: {failure.evidence}\n{failure.remedy}\n")
