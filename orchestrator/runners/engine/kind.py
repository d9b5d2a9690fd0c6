"""Planning, opening and replaying a sweep that our own engine trains."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.data.wording import Wording
from engine.errors import FinesweepError, InputError
from orchestrator.base.reporter import Reporter
from orchestrator.report.forecast import show_forecast
from orchestrator.report.reporter import TerminalReporter
from orchestrator.report.terminal import make_console
from orchestrator.results.ranking import ranked
from orchestrator.results.rescoring import refuse_other_scores, scoring_difference
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine.final import engine_final
from orchestrator.runners.engine.final_evaluation import FinalEvaluation
from orchestrator.runners.engine.opening import checked_preflight, one_plan, refuse_other_training, sweep_info
from orchestrator.runners.engine.plan import plan_sweep
from orchestrator.runners.engine.preflight import Preflight
from orchestrator.runners.engine.reproduction import Reproduction
from orchestrator.runners.engine.runner import EngineRunner
from orchestrator.runners.interface import Finalizing, Opening, OpenSweep, Replaying, TrialRunner
from orchestrator.spec.schema import Spec
from orchestrator.store import identity
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import Store
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Pool, Worker


class EngineKind:
    has_portable_spec = True

    def plan(self, spec: Spec, store: Store, *, memory: str | None, device: str, show: bool) -> dict[str, Any]:
        with TerminalReporter(make_console(stderr=True)) as reporter:
            forecast, notices = plan_sweep(spec, memory, device, store, reporter)
        if show:
            show_forecast(make_console(), forecast, notices)
        if not any(estimate["fits"] for estimate in forecast["estimates"]):
            raise FinesweepError(f"no configuration fits on {forecast['device']['name']}").with_result(forecast)
        return forecast

    def open(self, opening: Opening) -> OpenSweep:
        reporter = opening.reporter
        preflight = checked_preflight(opening)
        finals = {
            one.wording: FinalEvaluation(one, opening.metrics, reporter, samples=opening.samples)
            for one in preflight.in_each_wording
        }
        info = sweep_info(preflight, opening)
        if opening.resumed:
            identity.refuse_changes(opening.resumed, info)
            refuse_other_training(preflight, opening.resumed, opening.store, opening.pool.first())
            refuse_other_scores(opening.resumed, opening.store, opening.metrics)
        else:
            info.execution = one_plan(preflight)
        runner = EngineRunner(
            preflight, reporter, metrics=opening.metrics, hardware=opening.hardware, execution=info.execution
        )
        notices = [*preflight.notices(), *finals[preflight.wording].notices()]

        def score_winner(info: SweepInfo, trials: Sequence[Trial], store: Store, pool: Pool, writer: Writer) -> None:
            if ranked(trials, info.objectives):
                winner = StoredSweep(info.name, store).winner()
                finals[Wording.of(winner.config.data)].run(info, trials, store, pool, writer)

        return OpenSweep(
            info,
            runner,
            notices,
            held_out=preflight.held_out,
            reworded=[one.held_out for one in preflight.reworded.values() if one.held_out],
            split=preflight.split,
            score_winner=score_winner,
        )

    def replays(self, replaying: Replaying) -> list[tuple[Trial, TrialRunner]]:
        stored = replaying.stored
        reporter = replaying.reporter
        for key in replaying.changes:
            if not replaying.originals[0].config.has_effect(key):
                raise InputError(f"--set {key}: that is for a command, and finesweep's own engine trained this sweep")
        metrics = stored.trusted_metrics(reporter.notify)
        difference = scoring_difference(stored, metrics)
        if difference:
            raise InputError(f"a replay could not be compared with the trials of {stored.name}, since {difference}")
        reproductions = [Reproduction(one, replaying.changes, stored, reporter) for one in replaying.originals]
        replays: list[tuple[Trial, TrialRunner]] = []
        for reproduction, preflight in _checked(reproductions, replaying.worker, reporter):
            runner = EngineRunner(preflight, reporter, metrics=metrics, hardware=replaying.hardware)
            replays += [(reproduction.trial(preflight, seed), runner) for seed in replaying.seeds or (None,)]
        return replays

    def final(self, finalizing: Finalizing) -> Spec:
        return engine_final(finalizing)

    def refuse_doctor(self) -> None:
        """Refuse nothing, since `doctor` can try the engine's trials."""

    def training_examples(
        self, stored: StoredSweep, trial: Trial, changes: Mapping[str, Any], reporter: Reporter
    ) -> int:
        return Reproduction(trial, changes, stored, reporter).training_examples

    def why_not_loadable(self, stored: StoredSweep, trial: Trial) -> str | None:
        return None


def _checked(
    reproductions: Sequence[Reproduction], worker: Worker, reporter: Reporter
) -> list[tuple[Reproduction, Preflight]]:
    checked = []
    for reproduction in reproductions:
        try:
            checked.append((reproduction, reproduction.check(worker)))
        except InputError as error:
            # Settings that failed in the sweep may be refused outright when they stand alone.
            failure = reproduction.original.failure
            is_hopeless = failure and failure.mode in ("bad_config", "bad_data")
            if not is_hopeless or (not checked and reproduction is reproductions[-1]):
                raise
            reporter.say(f"Trial {reproduction.original.number} is left out: {error}", "warning")
    return checked
