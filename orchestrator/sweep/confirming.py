"""`search.confirm`: training a sweep's two leading settings under new seeds, as replays on its own workers."""

import threading
from collections.abc import Sequence
from itertools import count, islice

from engine.errors import FinesweepError
from orchestrator.store.identity import config_digest
from orchestrator.store.records import SweepInfo, Trial, leaders, ranked
from orchestrator.sweep.attempts import Context
from orchestrator.sweep.outbox import Outbox
from orchestrator.sweep.resume import resumed_config
from orchestrator.sweep.stored import StoredSweep
from orchestrator.sweep.tracking import writing
from orchestrator.workers.interface import Pool


def fresh_seeds(trials: Sequence[Trial], how_many: int) -> list[int]:
    """None that the search had: the winner was chosen partly for its luck with those."""
    used = {trial.config.seed for trial in trials}
    return list(islice((seed for seed in count() if seed not in used), how_many))


def _due(stored: StoredSweep, info: SweepInfo, context: Context, originals: Sequence[Trial]) -> list[Trial]:
    """Seed by seed, so that an interruption leaves pairs. What an earlier run has done is not done again."""
    done = {run.config_digest for sweep, run in stored.runs if sweep == info.id and run.finished}
    due = []
    for seed in fresh_seeds(stored.trials, context.preflight.spec.search.confirm):
        for original in originals:
            if config := resumed_config(original, context.preflight, info):
                config = config.with_values({"seed": seed})
                kept = original.model_dump(include={"number", "params", "data_digest", "rendering", "shares_answers"})
                digest, replay_of = config_digest(config, original.data_digest), original.config_digest
                due.append(
                    Trial(**kept, config=config, config_digest=digest, replay={"seed": seed}, replay_of=replay_of)
                )
    return [replay for replay in due if replay.config_digest not in done]


def confirm(stored: StoredSweep, info: SweepInfo, context: Context, pool: Pool) -> None:
    """Comes after the sweep's own writer has closed, so that MLflow is up to date."""
    progress, originals = context.progress, leaders(stored.trials, info.objectives)[:2]
    if len(originals) < 2 or not ranked(originals, info.objectives):
        return progress.note("search.confirm has no effect, since there are no two settings to compare")
    try:
        replays = _due(stored, info, context, originals)
    except FinesweepError as error:
        return progress.note(f"search.confirm needs MLflow, which keeps replays. Run again once it answers. {error}")
    if not replays:
        return None
    progress.note(f"Confirming trials {originals[0].number} and {originals[1].number} under new seeds", "bold")
    progress.expect(info.objectives, len(replays))
    shared = context.preflight, progress, replays, context.metrics, context.hardware, len(replays), context.one_plan
    with (
        Outbox(stored, "run") as outbox,
        writing(stored.tracking, info.name, {}, progress) as writer,
    ):
        outbox.take_over(writer)
        for replay in replays:
            worker = pool.first()  # one device for all, or its rounding would count as the seeds' noise
            worker.stopping = threading.Event()  # the loop has set the one that it shared
            outbox.run(replay, worker, Context(*shared), writer)
    return None
