"""Planning, opening and replaying a sweep of the user's own program."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import InputError
from engine.protocol import CHECK_FILE
from orchestrator.base.reporter import Reporter
from orchestrator.report.forecast import show_command_plan
from orchestrator.report.reporter import TerminalReporter
from orchestrator.report.terminal import make_console
from orchestrator.results.rescoring import refuse_other_scores
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.command.comparability import check_space, edits_since, has_results
from orchestrator.runners.command.examples import keep_baselines, score_in_detail
from orchestrator.runners.command.final import command_final
from orchestrator.runners.command.plan import plan_command
from orchestrator.runners.command.replay import command_replays
from orchestrator.runners.command.runner import CommandRunner
from orchestrator.runners.engine.final_evaluation import FinalEvaluation
from orchestrator.runners.engine.opening import checked_preflight, sweep_info
from orchestrator.runners.interface import Finalizing, Opening, OpenSweep, Replaying, TrialRunner
from orchestrator.spec.schema import Spec
from orchestrator.spec.secrets import masked_settings
from orchestrator.store import identity
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import SweepInfo, Trial
from orchestrator.store.store import FORMAT, Store
from orchestrator.store.trial_files import TrialFiles
from orchestrator.tracking.runs import has_artifact
from orchestrator.tracking.writer import Writer
from orchestrator.workers.interface import Pool

_UNRECORDED = (
    "An earlier release ran this sweep's first trials, and did not record the program's files. If you have edited "
    "the program, its data or command.env since, pass --restart"
)


class CommandKind:
    has_portable_spec = False

    def plan(self, spec: Spec, store: Store, *, memory: str | None, device: str, show: bool) -> dict[str, Any]:
        if memory:
            raise InputError("--memory: a command's memory cannot be predicted")
        planned = plan_command(spec, store, TerminalReporter(make_console(stderr=True)))
        if show:
            show_command_plan(make_console(), planned)
        return planned

    def open(self, opening: Opening) -> OpenSweep:
        spec = opening.spec
        notices = [*spec.notices, *check_space(spec)]
        preflight = checked_preflight(opening) if spec.names_model else None
        metrics = opening.metrics
        runner = CommandRunner(
            spec, opening.reporter, preflight, opening.hardware, metrics=metrics, samples=opening.samples
        )
        info = _info_of(runner, opening)
        if opening.resumed:
            notices += _refuse_changes(opening.resumed, info, opening)
        final = None
        if preflight:
            final = FinalEvaluation(preflight, metrics, opening.reporter, samples=opening.samples, knows_split=False)
            notices += final.notices()

        def score_winner(info: SweepInfo, trials: Sequence[Trial], store: Store, pool: Pool, writer: Writer) -> None:
            if any(trial.state == "complete" for trial in trials):
                stored = StoredSweep(info.name, store)
                files = stored.files(stored.winner())
                if files:
                    score_in_detail(stored.winner(), files, metrics)
                    keep_baselines(files, metrics)
                    writer.finish(files)
            if final:
                final.run(info, trials, store, pool, writer)

        held_out = preflight.held_out if preflight else None
        return OpenSweep(info, runner, notices, held_out=held_out, score_winner=score_winner)

    def replays(self, replaying: Replaying) -> list[tuple[Trial, TrialRunner]]:
        return command_replays(replaying)

    def final(self, finalizing: Finalizing) -> Spec:
        return command_final(finalizing)

    def refuse_doctor(self) -> None:
        raise InputError("`doctor` tries finesweep's own engine. `finesweep plan` shows a command, and `run` tries it")

    def training_examples(
        self, stored: StoredSweep, trial: Trial, changes: Mapping[str, Any], reporter: Reporter
    ) -> int:
        raise InputError(
            "--data-curve cannot tell your own program to train on less data; `replay --set args.NAME=VALUE` can"
        )

    def why_not_loadable(self, stored: StoredSweep, trial: Trial) -> str | None:
        files = stored.files(trial)
        if files and (files.adapter / CHECK_FILE).exists():
            return None
        if not files and has_artifact(stored.tracking, trial.run_id or "", f"adapter/{CHECK_FILE}"):
            return None
        return (
            f"your own program trained {stored.name}. This needs its spec to have `model` and `data` too, and the "
            "program to save a peft adapter of that model. `finesweep export` hands over what it wrote"
        )


def _info_of(runner: CommandRunner, opening: Opening) -> SweepInfo:
    spec = opening.spec
    settings = identity.learned_settings(runner.configure({}))
    if runner.preflight:
        info = sweep_info(runner.preflight, opening)
        info.settings = settings | {"model.revision": info.settings["model.revision"]}
        return info
    return SweepInfo(
        id=opening.resumed.id if opening.resumed else uuid.uuid4().hex,
        name=spec.name,
        objectives=spec.search.objectives,
        settings=settings,
        swept=list(spec.space.keys),
        made_in_format=FORMAT,
        metric_revisions={metric.name: metric.revision for metric in opening.metrics if metric.revision},
        judge=spec.judge,
        modules=spec.modules,
        origin=spec.origin,
        tracking_uri=opening.tracking.address,
        experiment=opening.tracking.experiment_name,
    )


def _refuse_changes(earlier: SweepInfo, info: SweepInfo, opening: Opening) -> list[str]:
    """Refuse a changed command once a trial has results. Return notices of what cannot be checked."""
    earlier.settings = masked_settings(earlier.settings, earlier.swept)  # an earlier release knew fewer secrets
    ranked = list(filter(has_results, read_trials(opening.store, info.name)))
    rankings = [[(one.name, one.direction, one.pattern) for one in each.objectives] for each in (earlier, info)]
    if rankings[0] == rankings[1]:  # who scores an objective is settled in each trial
        earlier.objectives = info.objectives
    directions = [[one.direction for one in each.objectives] for each in (earlier, info)]
    if ranked or "command.run" not in earlier.settings or directions[0] != directions[1]:
        identity.refuse_changes(earlier, info)
    if any(trial.trained for trial in ranked):
        refuse_other_scores(earlier, opening.store, opening.metrics)
    trials_folder = opening.store.trial(info.name, 0).parent
    edits = edits_since(opening.spec, ranked, trials_folder)
    if edits:
        raise identity.incomparable(earlier, [edits])
    if any(not TrialFiles(trials_folder / str(trial.number)).inputs.exists() for trial in ranked):
        return [_UNRECORDED]
    return []
