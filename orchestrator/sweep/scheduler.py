"""A running sweep's trials: which is next, and recording each that ends. Any worker's thread may call it."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.facts import Device
from engine.failures.modes import Failure
from engine.protocol import ContinueDecision
from engine.units import counted
from orchestrator.base.reporter import Reporter
from orchestrator.report.progress import SweepProgress
from orchestrator.report.remaining import Outlook, share_of
from orchestrator.runners.interface import Supervisor, TrialRunner
from orchestrator.search.failures import is_futile
from orchestrator.search.policy import Search
from orchestrator.search.warm_start import PriorSweeps
from orchestrator.spec.schema import Spec
from orchestrator.store.ledger import Ledger
from orchestrator.store.recorder import Recorder
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.requests import Requests
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles
from orchestrator.sweep.budget import Budget
from orchestrator.sweep.placement import Placement
from orchestrator.sweep.steering import PREPARED_KEYS
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Worker

# Until a search that stops by itself has done so, its next result may always ask for another whole training.
_UNFORESEEN_WORK = 0.5
_LEFT_THE_SPACE = Failure(
    mode="bad_config",
    phase="load",
    step=0,
    evidence="its model was taken out of the space before it had ended",
    remedy="Put the model back in `model.name`, and run with --retry-failed.",
)


class TrialScheduler(Supervisor):
    def __init__(
        self,
        *,
        spec: Spec,
        info: SweepInfo,
        store: Store,
        runner: TrialRunner,
        writer: Writer,
        reporter: Reporter,
        progress: SweepProgress,
        prior: PriorSweeps,
        retry_failed: bool,
    ) -> None:
        self._spec = spec
        self._info = info
        self._store = store
        self._runner = runner
        self._writer = writer
        self._reporter = reporter
        self._lock = threading.RLock()
        self._ledger = Ledger(store, info.name, info.objectives, spec.space)
        self.trials = self._ledger.trials
        if self._ledger.rebuilt:
            lost = len(self._ledger.rebuilt)
            reporter.say(f"{store.optuna_db.name} had lost {lost} of the trials; their journals have them")

        self._search = Search(spec, runner.usual_learning_rate, prior)
        self._placement = Placement()
        self._budget = Budget(spec, self.trials, self._search, info.seconds, reporter.say)

        self._queue: list[Trial] = []
        """The trials that are to go on as soon as a worker is free. One at a rung joins it when it is promoted."""
        self._on_workers: set[int] = set()
        self._requests = Requests(store, info.name)
        self._to_prune: set[int] = set()
        """The trials on workers that `finesweep stop` has named."""
        self._ended_in_this_run: list[Trial] = []
        self._promoted_with_budget: bool | None = None
        """Whether budget was left when promotions were last sought in vain. None if a trial has come back since."""
        self._awaits_results = False
        """The search has nothing to propose until a trial comes back."""
        self._contenders: set[int] = set()
        for trial in self.trials:
            self._take_over(trial)
        if retry_failed:
            self._retry_failed()
        super().__init__(progress, self.trials, self._expected())
        self._announce()
        self._replan()

    def _take_over(self, trial: Trial) -> None:
        """Take up a trial of an earlier run. We own the sweep, so if it is unfinished, it was interrupted or paused."""
        if not trial.finished:
            config = self._runner.current_config(trial)
            trial.config = config or trial.config
            if config and not trial.at_rung:
                trial.move("interrupt")
                self._queue.append(trial)
            elif config:
                trial.move("pause")
            elif trial.at_rung:
                trial.move("prune")
            else:
                trial.move("fail", _LEFT_THE_SPACE)
            self._ledger.save(trial)
        recorder = self._recorder(trial)
        if recorder.state != trial.state:
            recorder.record_state(trial)
        self._writer.finish(recorder.files)

    def _retry_failed(self) -> None:
        """Queue a new trial for each failed one. They are recorded at once, so that a plain `run` finishes them."""
        retried = {trial.retry_of for trial in self.trials}
        failed = [trial for trial in self.trials if trial.failure and trial.number not in retried]
        if not failed:
            self._reporter.say("--retry-failed: no failed trial is left to try again")
        for old in failed:
            config = self._runner.current_config(old)
            if not config:
                self._reporter.say(f"Trial {old.number} is not tried again: its model is no longer in the space")
                continue
            trial = self._runner.new_trial(len(self.trials), old.params, config)
            trial.retry_of = old.number
            self._ledger.add(trial)
            self._queue.append(trial)
            self._writer.finish(self._recorder(trial).files)
            self._reporter.say(f"Trial {old.number} will be tried again as trial {trial.number}")

    def _announce(self) -> None:
        planned = self._budget.planned
        ended = sum(trial.finished for trial in self.trials)
        verb = "Resuming" if self.trials else "Starting"
        if planned is None:
            done = f"{counted(ended, 'trial')} done, and " if ended else ""
            self._reporter.say(f"{verb} {self._info.name}: {done}the search stops by itself", "heading")
        else:
            count = f"{ended} of {planned} trials done" if ended else counted(planned, "trial")
            self._reporter.say(f"{verb} {self._info.name}: {count}", "heading")

    def _expected(self) -> int:
        """Return the number of trials that the sweep will have, or an estimate of it."""
        if not self._budget.is_open:
            return len(self.trials)
        planned = self._budget.planned
        return max(self._spec.expected_trials, len(self.trials) + 1) if planned is None else planned

    def is_done(self) -> bool:
        with self._lock:
            self._take_requests()
            if self._on_workers or self._queue:
                return False
            self._promote()
            return not self._budget.is_left() and all(trial.finished for trial in self.trials)

    def close(self) -> None:
        """Record why the run ended, or how many of the planned trials it left out."""
        planned = self._budget.planned
        self._info.never_started = max(0, (planned or 0) - len(self.trials))
        if planned is not None:
            self._info.stop_reason = ""
        elif self._search.is_settled(self.trials):
            self._info.stop_reason = self._search.conclusion(self.trials)
        else:
            self._info.stop_reason = f"The search ended before it was done. {self._budget.why_closed}."
        self._store.save(self._info)

    def _take_requests(self) -> None:
        for path, request in self._requests.waiting().items():
            if request.sweep_id == self._info.id:
                if request.add is not None:
                    self._add(request.add)
                elif request.prune is not None and not self._prune(self.trials[request.prune]):
                    continue
            path.unlink()

    def _add(self, settings: dict[str, Any]) -> None:
        space = self._spec.space
        for key, value in settings.items():
            if key.startswith(PREPARED_KEYS) and not any(case.contains(value) for case in space.cases(key)):
                self._reporter.say(f"An added trial is dropped, since its {key} has left the space", "warning")
                return
        params = self._search.sampler.complete(settings)
        same = [trial for trial in self.trials if trial.params == params and trial.state not in ("failed", "pruned")]
        if same:
            self._reporter.say(f"No trial is added, since trial {same[0].number} has these settings")
            return
        trial = self._runner.new_trial(len(self.trials), params, self._runner.configure(params))
        trial.start_with = trial.added = True
        self._ledger.add(trial)
        self._queue.insert(0, trial)
        self._writer.finish(self._recorder(trial).files)  # so that MLflow shows it waiting
        self._reporter.say(f"Trial {trial.number} was added")
        self._replan()

    def _prune(self, trial: Trial) -> bool:
        """Prune a trial at a user's request. Return False while its worker still has it."""
        if trial.number in self._on_workers:
            self._to_prune.add(trial.number)
            return False
        if not trial.finished:
            if trial in self._queue:
                self._queue.remove(trial)
            trial.move("prune")
            self._settle(trial, self._recorder(trial))
        return True

    def is_to_be_pruned(self, trial: Trial) -> bool:
        return trial.number in self._to_prune

    def _replan(self) -> None:
        self.planned = self._expected()
        rungs = self._search.rungs
        first_rung = min((rung.share for rung in rungs.of(self.trials)), default=1)
        outlook = Outlook(
            new_trials=max(0, self.planned - len(self.trials)),
            first_rung=first_rung,
            contenders=self._contenders,
            deadline=self._budget.deadline,
            reruns=2 * (self._spec.search.confirm or 0),
            scores_winner=True,
        )
        # The new trials get what the others leave of the usual total, but no less than they would add to it.
        spent = sum(share_of(one) if one.finished or one.at_rung else outlook.goal(one) for one in self.trials)
        usual = rungs.work(self.planned)
        work = max(usual - spent, usual - rungs.work(len(self.trials)))
        work = min(max(work, outlook.new_trials * first_rung), outlook.new_trials)
        if self._spec.stops_by_itself and self._budget.is_open:
            work += _UNFORESEEN_WORK
        self.progress.replan(self.trials, replace(outlook, new_work=work))

    def take(self, device: Device, devices: Sequence[Device | None], previous: dict[str, Any]) -> Trial | None:
        """Return the next trial for one of these devices, which last ran the params `previous`."""
        with self._lock:
            if not self._queue:
                self._promote()
            trial = self._take_queued(device, devices) or self._take_new(len(devices), previous)
            if trial:
                self._on_workers.add(trial.number)
                self._replan()
            return trial

    def _promote(self) -> None:
        """Queue the paused trials that are due. Once nothing else is left to do, end the search and prune the rest."""
        search = self._search
        is_idle = not self._on_workers
        has_budget = self._budget.is_left()
        if has_budget == self._promoted_with_budget:
            return
        # A promoted trial has done a part of its training, and the budget keeps a whole one back for it.
        due = search.promotions(self.trials, more_to_come=has_budget, has_time=self._budget.has_time(0.5))
        for trial in due:
            if trial.number not in self._on_workers:  # its worker may still be saving it
                trial.promoted_at = max(trial.rungs)
                self._ledger.save(trial)
                self._recorder(trial).record_rungs(trial)
                self._queue.append(trial)
        if self._queue:
            return
        if is_idle and has_budget and search.is_settled(self.trials):
            self._budget.close(search.conclusion(self.trials))
            has_budget = False
        self._promoted_with_budget = has_budget
        self._contenders = search.promotion.contenders(self.trials)
        self._replan()

        for trial in self.trials:
            if not trial.at_rung or trial.number in self._on_workers:
                continue
            if is_idle and not has_budget:
                trial.move("prune")
                self.record(trial, self._recorder(trial))
            elif trial.number not in self._contenders:
                TrialFiles(self._store.trial(self._info.name, trial.number)).drop_checkpoint()

    def _take_queued(self, device: Device, devices: Sequence[Device | None]) -> Trial | None:
        for trial in list(self._queue):
            if self._placement.suits(trial, device):
                self._queue.remove(trial)
                return trial
            failure = self._placement.final_failure(trial, devices)
            if failure:
                trial.move("fail", failure)
                self._settle(trial, self._recorder(trial))
                self._queue.remove(trial)
        return None

    def _take_new(self, devices: int, previous: dict[str, Any]) -> Trial | None:
        # A small device must not spend the whole budget on trials for others, before the sampler has any result.
        if self._awaits_results or not self._budget.is_left() or len(self._queue) >= devices:
            return None
        proposal = self._search.propose(self.trials, previous)
        if not proposal and self._spec.stops_by_itself and (self._on_workers or self._queue):
            self._awaits_results = True
            return None
        if not proposal:
            is_early = self._spec.space and self._spec.search.sampler != "grid"
            self._budget.close(
                "Every point of the space has been tried, so no new trial will start" if is_early else None
            )
            return None
        needed = self._search.trials_needed(proposal, self.trials)
        if not self._budget.has_room(needed):
            lack = f"search.trials leaves no room for the {needed} seeds of the next configuration"
            self._budget.close(f"{lack}, so it is not started")
            return None
        trial = self._runner.new_trial(len(self.trials), proposal.params, self._runner.configure(proposal.params))
        trial.start_with = proposal.start_with
        trial.runs_whole = proposal.runs_whole
        trial.draw = proposal.draw
        self._ledger.add(trial)
        return trial

    def _recorder(self, trial: Trial) -> Recorder:
        info = self._info
        recorder = Recorder(self._store.trial(info.name, trial.number))
        recorder.begin(
            trial,
            sweep=info.name,
            sweep_id=info.id,
            key=f"{info.id}-{trial.number}",
            objectives=info.objectives,
            modules=info.modules,
        )
        return recorder

    def begin(self, trial: Trial) -> Recorder:
        """Open the journal of a trial that a worker has taken."""
        self.progress.taken(trial)
        recorder = self._recorder(trial)
        if self._placement.was_refused(trial):
            recorder.tag({"failure.predicted": False})
            (recorder.files.artifacts / "traceback.txt").unlink(missing_ok=True)
        self._writer.follow(recorder.files)
        return recorder

    def hand_back(self, trial: Trial, recorder: Recorder, worker: Worker, devices: Sequence[Device | None]) -> None:
        """Take a trial back from its worker, however it has ended there."""
        with self._lock:
            mode = trial.failure and trial.failure.mode
            if self._placement.refused(trial, worker.device) and not self._placement.final_failure(trial, devices):
                self.progress.say(trial, f"{mode} on {worker.name}; offering it to another device")
                trial.move("interrupt")
            self._settle(trial, recorder)
            self._on_workers.remove(trial.number)

    def _settle(self, trial: Trial, recorder: Recorder) -> None:
        self._promoted_with_budget = None
        self._awaits_results = False
        if trial.at_rung:  # its worker may have left there
            trial.move("pause")
        self.record(trial, recorder)
        if trial.finished:
            self._ended_in_this_run.append(trial)
            self._stop_if_futile()
        elif not trial.at_rung:
            self._queue.append(trial)

    def _stop_if_futile(self) -> None:
        any_ran = any(trial.state in ("complete", "pruned") or trial.at_rung for trial in self.trials)
        if self._budget.is_left() and not any_ran and is_futile(self._ended_in_this_run, self._spec.space.keys):
            self._budget.close("Stopping early: every trial fails for one reason, which no swept setting affects")

    def record(self, trial: Trial, recorder: Recorder) -> None:
        """Store a trial's state. Its adapter is in place by now; Optuna comes next, and MLflow last."""
        with self._lock:
            self._ledger.save(trial)
            recorder.record_state(trial)
            self._writer.finish(recorder.files)
            self._info.seconds = self._budget.seconds
            self._store.save(self._info)
            self.progress.ended(trial)

    def save(self, trial: Trial) -> None:
        with self._lock:
            self._ledger.save(trial)

    def rungs_ahead(self, trial: Trial) -> list[float]:
        with self._lock:
            return self._search.rungs.ahead(trial, self.trials)

    def scored_rungs(self) -> list[float]:
        with self._lock:
            return [rung.share for rung in self._search.rungs.of(self.trials) if rung.is_scored]

    def decide(self, trial: Trial) -> ContinueDecision:
        with self._lock:
            return self._search.promotion.decide(trial, self.trials)
