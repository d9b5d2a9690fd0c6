"""The one verdict that `best`, the end of `run` and `replay`, the report and MLflow's UI all show."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from engine.data.groups import HELD_OUT_CAP
from engine.data.readers.records import counted
from engine.errors import FinesweepError
from orchestrator.judge.leads import Contender, Run, leads
from orchestrator.report.verdict import FEWEST_GROUPS, Advice, Verdict, numbered
from orchestrator.spec.schema import Objective
from orchestrator.store.records import Trial, leaders, pareto_front, ranked
from orchestrator.sweep.stored import StoredSweep
from orchestrator.verdict.commands import Commands
from orchestrator.verdict.curves import Adviser
from orchestrator.verdict.evidence import Evidence

_SEEDS, _MORE_SEEDS = 3, 6
_RIVALS_REPLAYED = 3
_FEW_GROUPS = 30
_WIDE_MARGIN = 0.02
# What a tied trial may save, and the share of the winner's cost that it has to be under. Time and memory are noisy.
_SAVINGS: dict[str, tuple[Callable[[Trial], float], float]] = {
    "trains in less time": (lambda trial: trial.metrics.get("train_seconds", math.nan), 0.7),
    "takes less memory": (lambda trial: trial.metrics.get("peak_memory_gib", math.nan), 0.85),
    "has a lower rank": (lambda trial: trial.config.adapter.rank, 1),
}


def verdict_of(stored: StoredSweep) -> Verdict:
    winner, objective = stored.winner(), stored.objectives[0]
    if objective.name not in winner.metrics:
        return Verdict(winner, objective.name, caveats=[*stored.notices, "With data.eval: none, nothing was scored."])
    evidence, commands = Evidence(stored), Commands(stored)
    first, *rivals = evidence.contenders()
    sign, sampled = 1 if objective.direction == "maximize" else -1, not objective.measures_the_plan
    found = leads(first, rivals, sign, evidence.tried, sampled, timed=":" in objective.name)
    verdict = Verdict(winner, objective.name, found)
    groups = max(len(set(run.groups)) for run in first.runs)
    cheapest, saving = _cheapest(winner, [stored.trial(number) for number in verdict.rivals("tied")], stored)
    advice = [*_settling(verdict, stored, commands, groups), *_choosing(verdict, stored, commands, cheapest, saving)]
    advice += _more_examples(verdict, stored, commands, groups)
    try:
        advice += Adviser(stored, commands).advice()
    except FinesweepError as error:
        evidence.notes.append(f"The winner's curve could not be read. {error}")
    caveats = [*stored.notices, *_caveats(verdict, stored, evidence, first, groups), *evidence.notes]
    return replace(
        verdict, caveats=caveats, cheapest=cheapest.number if verdict.rivals("tied") else None, advice=advice
    )


def worth_keeping(stored: StoredSweep, most: int | None) -> list[Trial]:
    """Return the trials and replays whose adapters `clean` keeps: the best `most`, or all that may be the best."""
    best = ranked(stored.trials, stored.objectives)
    if most is not None or not best:
        return best[:most]
    wanted = [best[0], *map(stored.trial, verdict_of(stored).rivals("tied"))]
    if len(stored.objectives) > 1:
        wanted += pareto_front(stored.trials, stored.objectives)
    return [found for found in map(stored.with_adapter, wanted) if found]


def among_replays(replays: Sequence[Trial], objective: Objective) -> list[str]:
    """The first trial against each other one, by the seeds alone: for replays that the verdict is not about."""
    runs: dict[int, dict[int, Run]] = {}
    for replay in replays:
        if replay.state == "complete" and objective.name in replay.metrics:
            runs.setdefault(replay.number, {})[replay.config.seed] = Run(replay.metrics[objective.name])
    if len(runs) < 2:
        return []
    first, *rivals = (Contender(number, own) for number, own in runs.items())
    found = leads(first, rivals, 1 if objective.direction == "maximize" else -1, len(runs))
    return [f"Trial {first.number} in these replays:", *(f"  {lead.describe(objective.name)}" for lead in found)]


def _caveats(verdict: Verdict, stored: StoredSweep, evidence: Evidence, first: Contender, groups: int) -> Iterator[str]:
    if not all(trial.finished for trial in stored.trials):
        yield "Some trials have not ended, so this may change."
    if not verdict.leads:
        yield "No other setting has run to its end, so there is nothing to compare it with."
    elif 0 < groups < FEWEST_GROUPS:
        yield f"The held-out sample is too small to test: that takes {FEWEST_GROUPS} different prompts or groups."
    elif not evidence.notes and any(lead.sample_margin is None for lead in verdict.leads if not lead.explained_by):
        yield "The held-out sample is untested, since the scores of single examples were not kept or are not usable."
    if failed := [replay for replay in evidence.replays_of(evidence.settings[0]) if replay.failure]:
        yield f"Trial {first.number} failed under {counted(len(failed), 'new seed')}, which the figures leave out."


def _settling(verdict: Verdict, stored: StoredSweep, commands: Commands, groups: int) -> Iterator[Advice]:
    winner, seeds = verdict.winner, max([_SEEDS, *(lead.seeds for lead in verdict.leads)])
    if verdict.standing == "tied":
        tied = [lead for lead in verdict.leads if lead.standing == "tied"]
        if seeds < _MORE_SEEDS and all(lead.size > (lead.sample_margin or 0) for lead in tied):
            trials = [winner, *(stored.trial(lead.rival) for lead in tied[:_RIVALS_REPLAYED])]
            yield Advice("More seeds may tell them apart:", commands.replay(trials, seeds=_MORE_SEEDS))
    elif verdict.standing == "unconfirmed" and not 0 < groups < FEWEST_GROUPS:
        rivals = [stored.trial(number) for number in verdict.rivals("unconfirmed")[:_RIVALS_REPLAYED]]
        if rivals := rivals or leaders(stored.trials, stored.objectives)[1:2]:
            trials = [winner, *rivals]
            text = f"To settle it, train {numbered([trial.number for trial in trials])} under {seeds} new seeds:"
            yield Advice(text, commands.replay(trials, seeds=seeds))
            return
        rates = [float(f"{winner.config.optimizer.lr * factor:.3g}") for factor in (1 / 3, 3)]
        swept = {} if commands.spec and commands.spec.space else {"space.optimizer.lr": rates}
        command = commands.extend(swept | {"search.confirm": seeds}, len(rates))
        yield Advice("Give it a rival:", command or commands.replay([winner], {"optimizer.lr": rates[1]}))


def _cheapest(winner: Trial, tied: Sequence[Trial], stored: StoredSweep) -> tuple[Trial, str | None]:
    """Return the cheapest tied trial that still has its adapter, and what it saves."""
    # Costs compare only on one kind of hardware, and between whole trainings.
    alike = [trial for trial in tied if trial.state == "complete" and trial.hardware == winner.hardware]
    alike = [trial for trial in alike if stored.with_adapter(trial)]
    for saving, (cost, share) in _SAVINGS.items():
        if cheaper := [trial for trial in alike if cost(trial) < share * cost(winner)]:
            return min(cheaper, key=cost), saving
    return winner, None


def _choosing(
    verdict: Verdict, stored: StoredSweep, commands: Commands, cheapest: Trial, saving: str | None
) -> Iterator[Advice]:
    if verdict.standing != "tied":
        return
    worst = min(verdict.leads, key=lambda lead: lead.size + lead.margin)
    if worst.seeds > 1 and -worst.size > worst.margin:
        better = stored.trial(worst.rival)
        text = f"Under new seeds, trial {better.number} is better by more than noise."
        yield commands.take(better, f"{text} Take it instead")
    elif saving:
        text = f"Of the tied trials, {cheapest.number} is the cheapest: it {saving} than trial {verdict.winner.number}."
        yield commands.take(cheapest, f"{text} Take it")
    else:
        yield commands.take(cheapest, f"None of the tied trials is cheaper than {cheapest.number}. Take it")


def _more_examples(verdict: Verdict, stored: StoredSweep, commands: Commands, groups: int) -> Iterator[Advice]:
    winner, data = verdict.winner, verdict.winner.config.data
    wide = _WIDE_MARGIN * abs(winner.metrics[verdict.metric])
    blurred = [
        lead
        for lead in verdict.leads
        if lead.sample_margin
        and lead.size <= lead.sample_margin
        and (groups < _FEW_GROUPS or lead.sample_margin > wide)
    ]
    if not (blurred or (verdict.leads and 0 < groups < FEWEST_GROUPS)):
        return
    text = f"There are too few held-out examples to tell: {counted(groups, 'different prompt')} or groups."
    changes: dict[str, object] = {}
    if isinstance(data.eval, float) and groups < HELD_OUT_CAP / 2 and data.eval < 0.3:
        changes["data.eval"] = min(0.3, round(3 * data.eval, 4))
    if (cap := data.max_eval_examples or (HELD_OUT_CAP if isinstance(data.eval, float) else 0)) and groups >= cap / 2:
        changes["data.max_eval_examples"] = 4 * cap
    if stored.objectives[0].generated and groups >= (answered := winner.config.generation.examples or 0) / 2:
        changes["generation.examples"] = 4 * answered
    if changes and verdict.metric != "retain_loss" and (command := commands.another("rescored", changes)):
        yield Advice(f"{text} Score more of them:", command)
    else:
        yield Advice(f"{text} Add examples to {'data.retain' if verdict.metric == 'retain_loss' else 'data.eval'}.")
