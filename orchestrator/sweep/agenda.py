"""A running sweep's trials: which is next, and recording each that ends. Any worker's thread may call it."""

import threading
from collections.abc import Sequence
from typing import Any

from engine.config import TrialConfig
from engine.errors import InputError
from engine.facts import Device
from engine.failures.modes import Failure
from engine.protocol import Verdict
from orchestrator.report.progress import Progress
from orchestrator.search.futility import is_futile
from orchestrator.search.lessons import Lessons
from orchestrator.search.objectives import Metric
from orchestrator.search.pruning import choose_pruner, drops_by_loss
from orchestrator.search.rungs import Ladder
from orchestrator.search.sampling import Sampler
from orchestrator.store.identity import config_digest
from orchestrator.store.ledger import Ledger
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles
from orchestrator.sweep.attempts import Context
from orchestrator.sweep.budget import Budget
from orchestrator.sweep.events import Recorder
from orchestrator.sweep.placement import Placement
from orchestrator.sweep.preflight import Preflight
from orchestrator.sweep.resume import resumed_config
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Worker

_LEFT_THE_SPACE = Failure(
    mode="bad_config",
    phase="load",
    step=0,
    evidence="its model was taken out of the space before it had ended",
    remedy="Put the model back in `model.name`, and run with --retry-failed.",
)
_DROPS_BY_LOSS = (
    "Generated answers rank the trials, but one whose eval_loss gains less than half of what the best one's does is "
    "pruned unanswered. `search.pruner: none` scores them all"
)


class Agenda:
    def __init__(
        self, info: SweepInfo, store: Store, writer: Writer, preflight: Preflight, progress: Progress, lessons: Lessons
    ) -> None:
        self.info, self._store, self._writer = info, store, writer
        self._preflight, self._spec, self._progress = preflight, preflight.spec, progress
        self._ledger = Ledger(store, info.name, info.objectives, self._spec.space)
        self.trials = self._ledger.trials
        if rebuilt := self._ledger.rebuilt:
            progress.note(f"{store.optuna_db.name} had lost {len(rebuilt)} of the trials; their journals have them")
        self._sampler = Sampler(self._spec, self._measure, lessons)
        self._pruner, self.ladder = choose_pruner(self._spec), Ladder(self._spec)
        if drops_by_loss(self._spec):
            progress.note(_DROPS_BY_LOSS)
        self._lock, self._placement = threading.RLock(), Placement()
        self._waiting: list[Trial] = []
        self._in_hand: set[int] = set()
        self._ended_now: list[Trial] = []
        self.budget = Budget(self._spec, self.trials, self._sampler, info.seconds, progress.note)
        self.budget.reserved_seconds = self.ladder.seconds_owed(self.trials)
        self._advanced_with: bool | None = None
        """Whether budget was left when promotions were last sought. None if a trial has come back since."""
        for trial in self.trials:
            self._take_over(trial)

    def _take_over(self, trial: Trial) -> None:
        """We own the sweep, so whatever is unfinished was interrupted or paused."""
        if not trial.finished:
            config = resumed_config(trial, self._preflight, self.info)
            if config and not trial.waits:
                trial.state, trial.config = "interrupted", config
                return self._waiting.append(trial)
            if config:
                trial.state, trial.config = "paused", config
            else:
                trial.state, trial.failure = ("pruned", None) if trial.waits else ("failed", _LEFT_THE_SPACE)
            self._ledger.save(trial)
        if (recorder := self._recorder(trial)).state != trial.state:
            recorder.end(trial)
        self._writer.finish(recorder.files)

    def retry_failed(self) -> None:
        """The retries are recorded at once, so that a plain `run` finishes them after an interruption."""
        retried = {trial.retry_of for trial in self.trials}
        failed = [trial for trial in self.trials if trial.failure and trial.number not in retried]
        if not failed:
            self._progress.note("--retry-failed: no failed trial is left to try again")
        for old in failed:
            if config := resumed_config(old, self._preflight, self.info):
                self._waiting.append(trial := self._add(config, params=old.params, retry_of=old.number))
                self._recorder(trial)
                self._progress.note(f"Trial {old.number} will be tried again as trial {trial.number}")
            else:
                self._progress.note(f"Trial {old.number} is not tried again: its model is no longer in the space")

    def context(self, metrics: dict[str, Metric], hardware: str | None) -> Context:
        shared = self._preflight, self._progress, self.trials, metrics, hardware, self.budget.planned
        calls: dict[str, Any] = {"save": self._save, "rungs_ahead": self.ladder.ahead, "judge": self._judge}
        return Context(*shared, one_plan=bool(self.info.execution), **calls)

    def is_done(self) -> bool:
        with self._lock:
            self._advance()
            return not self.budget.is_left() and not self._in_hand and all(trial.finished for trial in self.trials)

    def take(self, device: Device, devices: Sequence[Device | None], previous: dict[str, Any]) -> Trial | None:
        """The next trial for one of these devices, which last ran `previous`."""
        with self._lock:
            self._advance()
            if trial := self._take_waiting(device, devices) or self._take_new(len(devices), previous):
                self._in_hand.add(trial.number)
            return trial

    def _advance(self) -> None:
        """Promotes the paused trials that are due, and prunes the rest once nothing else is left to do."""
        if (budget := self.budget.is_left()) == self._advanced_with:
            return
        self._advanced_with = budget
        for trial in self.ladder.promotions(self.trials, budget):
            if trial.number not in self._in_hand:  # its worker may still be saving it
                trial.promoted_at = max(trial.rungs)
                self._ledger.save(trial)
                self._recorder(trial).standing(trial)
                self._waiting.append(trial)
        over = not budget and not self._waiting and not self._in_hand
        contenders = self.ladder.contenders(self.trials)
        for trial in (trial for trial in self.trials if trial.waits and trial.number not in self._in_hand):
            if over:
                trial.state = "pruned"
                self.record(trial, self._recorder(trial))
            elif trial.number not in contenders and self.ladder.rungs:
                TrialFiles(self._store.trial(self.info.name, trial.number)).checkpoint.unlink(missing_ok=True)

    def _take_waiting(self, device: Device, devices: Sequence[Device | None]) -> Trial | None:
        for trial in list(self._waiting):
            if self._placement.suits(trial, device):
                self._waiting.remove(trial)
                return trial
            if failure := self._placement.final_failure(trial, devices):
                trial.state, trial.failure = "failed", failure
                self._end(trial, self._recorder(trial))
                self._waiting.remove(trial)
        return None

    def _take_new(self, devices: int, previous: dict[str, Any]) -> Trial | None:
        # A small device must not spend the whole budget on trials for others, before the sampler has any result.
        if not self.budget.is_left() or len(self._waiting) >= devices:
            return None
        if not (proposal := self._sampler.propose(self.trials, previous)):
            early = self._spec.space and self._spec.search.sampler != "grid"
            self.budget.close("Every point of the space has been tried, so no new trial will start" if early else None)
            return None
        needed = self._sampler.trials_needed(proposal, self.trials)
        if not self.budget.has_room(needed):
            lack = f"search.trials leaves no room for the {needed} seeds of the next configuration"
            if not self.trials:
                raise InputError(f"{lack}. Raise it to {needed} or more, or list fewer seeds")
            self.budget.close(f"{lack}, so it is not started")
            return None
        self._preflight.confirm_folders()  # or the trial would be given the digest of a missing model
        config = self._preflight.resolve(self._spec.trial(proposal.params), self.info.execution)
        return self._add(config, params=proposal.params, start_with=proposal.start_with, draw=proposal.draw)

    def _measure(self, config: TrialConfig) -> tuple[int, int]:
        work = self._preflight.workload(self._preflight.resolve(config))
        return work.facts.hidden, work.steps

    def _add(self, config: TrialConfig, **fields: Any) -> Trial:
        data = self._preflight.prepared(config.data.max_train_examples).digest
        digest = config_digest(config, data)
        fields["rendering"] = self.info.rendering
        fields["shares_answers"] = bool(self._spec.generation.examples)
        trial = Trial(number=len(self.trials), config=config, config_digest=digest, data_digest=data, **fields)
        self._ledger.add(trial)
        return trial

    def _recorder(self, trial: Trial) -> Recorder:
        info = self.info
        recorder = Recorder(self._store.trial(info.name, trial.number))
        recorder.begin(trial, info.name, info.id, f"{info.id}-{trial.number}", info.objectives, info.modules)
        return recorder

    def begin(self, trial: Trial) -> Recorder:
        recorder = self._recorder(trial)
        if self._placement.was_refused(trial):
            recorder.tag({"failure.predicted": False})
            (recorder.files.artifacts / "traceback.txt").unlink(missing_ok=True)
        self._writer.follow(recorder.files)
        return recorder

    def hand_back(self, trial: Trial, recorder: Recorder, worker: Worker, devices: Sequence[Device | None]) -> None:
        with self._lock:
            mode = trial.failure and trial.failure.mode
            if self._placement.refused(trial, worker.device) and not self._placement.final_failure(trial, devices):
                self._progress.note(f"Trial {trial.number}: {mode} on {worker.name}; offering it to another device")
                trial.state, trial.failure = "interrupted", None
            self._end(trial, recorder)
            self._in_hand.remove(trial.number)
            self.budget.reserved_seconds = self.ladder.seconds_owed(self.trials) / max(1, len(devices))

    def _end(self, trial: Trial, recorder: Recorder) -> None:
        self._advanced_with = None
        if trial.waits:  # its worker may have left at the rung
            trial.state = "paused"
        self.record(trial, recorder)
        if not trial.finished:
            return None if trial.waits else self._waiting.append(trial)
        self._ended_now.append(trial)
        nothing_ran = not any(other.state in ("complete", "pruned") or other.waits for other in self.trials)
        if self.budget.is_left() and nothing_ran and is_futile(self._ended_now, self._spec.space.keys):
            self.budget.close("Stopping early: every trial fails for one reason, which no swept setting affects")

    def record(self, trial: Trial, recorder: Recorder) -> None:
        """The adapter is in place by now. Optuna comes next, and MLflow last."""
        with self._lock:
            self._ledger.save(trial)
            recorder.end(trial)
            self._writer.finish(recorder.files)
            self.info.seconds = self.budget.seconds
            self._store.save(self.info)
            self._progress.trial_ended(trial)

    def _save(self, trial: Trial) -> None:
        with self._lock:
            self._ledger.save(trial)

    def _judge(self, trial: Trial) -> Verdict:
        with self._lock:
            if trial.waits:
                return Verdict(go_on=False, save=trial.number in self.ladder.contenders(self.trials))
            return Verdict(go_on=not (self._pruner and self._pruner(trial, self.trials)))
