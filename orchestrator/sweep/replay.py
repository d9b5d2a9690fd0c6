"""Running a sweep's trials again on this machine: unpruned, outside the search, and recorded only in MLflow."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

from engine.errors import FinesweepError, InputError
from orchestrator.base.reporter import Reporter
from orchestrator.report.progress import SweepProgress
from orchestrator.results.data_curve import subset_changes
from orchestrator.results.evidence import Evidence
from orchestrator.results.ranking import in_rank_order, leaders, ranked, ranked_seed_groups
from orchestrator.results.significance import leads
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.interface import Replaying, TrialRunner
from orchestrator.runners.kinds import kind_of
from orchestrator.store.identity import may_change
from orchestrator.store.records import Trial
from orchestrator.sweep.outbox import open_outbox
from orchestrator.workers import local_pool
from orchestrator.workers.interface import Pool, Worker


def select(stored: StoredSweep, top: int | None, numbers: Sequence[int], failed: bool, default_top: int) -> list[Trial]:
    """Return the trials that any of the options name, best first."""
    best = [setting[0] for setting in ranked_seed_groups(stored.trials, stored.objectives)]
    winner = stored.trial(stored.winner().number) if best else None
    if winner:
        best = [winner, *(trial for trial in best if trial is not winner)]
    chosen = [stored.trial(number) for number in numbers]
    chosen += [trial for trial in stored.trials if failed and trial.failure]
    if top or not (numbers or failed):
        chosen += best[: top or default_top]
        if not chosen:
            raise FinesweepError(f"no trial of {stored.name!r} has completed; choose some with --failed or --trial N")
    if not chosen:
        raise InputError(f"--failed: no trial of {stored.name!r} has failed")
    wanted = {trial.number for trial in chosen}
    return [trial for trial in in_rank_order(stored.trials, stored.objectives, winner) if trial.number in wanted]


def data_curve_variants(stored: StoredSweep, changes: Mapping[str, Any], reporter: Reporter) -> list[dict[str, Any]]:
    """Return the changes of each replay that `--data-curve` makes of the winner."""
    winner = stored.winner()
    objective = stored.objectives[0]
    for key in changes:
        if not may_change(key):
            raise InputError(f"--set {key}: --data-curve trains the winner as it was, on fewer examples")
    examples = kind_of(winner.config).training_examples(stored, stored.trial(winner.number), changes, reporter)
    if objective.name not in winner.metrics:
        raise InputError("--data-curve: with data.eval: none, nothing is scored")
    if objective.metric.is_resource:
        raise InputError(f"--data-curve: {objective.name} ranks this sweep, and says nothing about what was learned")
    return [{**changes, **subset} for subset in subset_changes(winner, examples)]


def run_replays(
    stored: StoredSweep,
    originals: Sequence[Trial],
    variants: Sequence[Mapping[str, Any]],
    reporter: Reporter,
    *,
    seeds: Sequence[int] = (),
    device: str = "auto",
    hardware: str | None = None,
) -> list[Trial]:
    """Run each original with each of these sets of changes: once, or under each of `seeds`."""
    with (
        stored.store.own(stored.name, "replay"),
        open_outbox(stored, "replay", reporter) as outbox,
        _pool(stored, device, only_commands=not originals[0].config.names_model) as pool,
    ):
        for notice in stored.notices:
            reporter.notify(notice)
        replays: list[tuple[Trial, TrialRunner]] = []
        for changes in variants:
            replaying = Replaying(
                stored=stored,
                originals=originals,
                changes=changes,
                seeds=seeds,
                worker=pool.first(),
                reporter=reporter,
                hardware=hardware,
            )
            replays += kind_of(originals[0].config).replays(replaying)
        progress = SweepProgress(reporter, stored.objectives)
        outbox.run(replays, [pool.first()], progress)
        progress.close("ended")
    return [trial for trial, _ in replays]


@contextmanager
def _pool(stored: StoredSweep, device: str, only_commands: bool) -> Iterator[Pool]:
    scratch = stored.store.replays(stored.name) / "scratch"  # the sweep's own may be in use
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with local_pool.LocalPool([device], scratch, stored.store.cache, only_commands=only_commands) as pool:
            yield pool
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def fresh_seeds(trials: Sequence[Trial], how_many: int) -> list[int]:
    """Return seeds that the search did not have: the winner was chosen partly for its luck with those."""
    used = {trial.config.seed for trial in trials}
    return list(islice((seed for seed in count() if seed not in used), how_many))


def confirm(
    stored: StoredSweep, seed_count: int, runner: TrialRunner, pool: Pool, progress: SweepProgress, reporter: Reporter
) -> None:
    """Do `search.confirm`: replay the two leaders under new seeds. MLflow has to be up to date by now."""
    originals = leaders(stored.trials, stored.objectives)[:2]
    if len(originals) < 2 or not ranked(originals, stored.objectives):
        reporter.say("search.confirm has no effect, since there are no two settings to compare")
        return
    try:
        done = {run.config_digest for sweep, run in stored.runs if sweep == stored.id and run.finished}
    except FinesweepError as error:
        reporter.say(f"search.confirm needs MLflow, which keeps replays. Run again once it answers. {error}")
        return
    tie = _tied_by_the_sample(stored, originals[1])
    if tie:
        reporter.say(f"search.confirm is skipped, since no seeds can part trials that the held-out sample ties. {tie}")
        return
    # Seed by seed, so that an interruption leaves pairs.
    wanted = (_under_seed(one, seed, runner) for seed in fresh_seeds(stored.trials, seed_count) for one in originals)
    replays = [(replay, runner) for replay in wanted if replay and replay.config_digest not in done]
    if replays:
        reporter.say(f"Confirming trials {originals[0].number} and {originals[1].number} under new seeds", "heading")
        with open_outbox(stored, "run", reporter) as outbox:
            outbox.run(replays, _fit_workers(pool, stored), progress)


def _tied_by_the_sample(stored: StoredSweep, rival: Trial) -> str | None:
    """Return the winner's lead over this rival in words, if the held-out sample alone explains it."""
    evidence = Evidence(stored)
    winner, *rivals = evidence.contenders()
    for lead in leads(winner, rivals, evidence.objective, evidence.tried):
        if lead.rival == rival.number and lead.seeds == 1 and lead.explained_by:
            return lead.describe(evidence.objective.name)
    return None


def _fit_workers(pool: Pool, stored: StoredSweep) -> list[Worker]:
    """Return the workers that can run what the first can. Memory and speed compare only on one kind of device."""
    first = pool.first()
    device = first.ready()
    same_kind = any(objective.metric.is_resource for objective in stored.objectives)
    others = [
        worker
        for worker in pool.workers()
        if worker is not first and worker.device and not worker.gone and worker.device.backend == device.backend
        if worker.device.name == device.name or (not same_kind and worker.device.memory >= device.memory)
    ]
    return [first, *others]


def _under_seed(original: Trial, seed: int, runner: TrialRunner) -> Trial | None:
    config = runner.current_config(original)
    if not config:
        return None
    replay = runner.new_trial(original.number, original.params, config.with_values({"seed": seed}))
    replay.replay = {"seed": seed}
    replay.replay_of = original.config_digest
    return replay
