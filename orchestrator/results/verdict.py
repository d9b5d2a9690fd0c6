"""The one verdict that `best`, the end of `run` and `replay`, the report and MLflow's UI all show."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from engine.data.groups import HELD_OUT_CAP
from engine.errors import FinesweepError
from engine.units import counted
from orchestrator.results.advice import Adviser
from orchestrator.results.commands import Advice, Commands
from orchestrator.results.evidence import Evidence
from orchestrator.results.ranking import leaders
from orchestrator.results.significance import FEWEST_GROUPS, Contender, Lead, Run, Standing, leads, standing_of
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.command import takes_seed
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial

_RIVALS_DESCRIBED = 3


@dataclass(frozen=True)
class Verdict:
    winner: Trial
    metric: str
    leads: Sequence[Lead] = ()
    """From the runner-up down."""
    caveats: Sequence[str] = ()
    """What could not be tested, and why."""
    cheapest: int | None = None
    advice: Sequence[Advice] = field(default=())

    @property
    def standing(self) -> Standing:
        return standing_of(self.leads)

    def rivals(self, standing: Standing) -> list[int]:
        return [lead.rival for lead in self.leads if lead.standing == standing]

    @property
    def headline(self) -> str:
        who = f"Trial {self.winner.number}"
        if self.standing == "tied":
            return f"{who} is tied with {numbered(self.rivals('tied'))}"
        if self.standing == "clear":
            return f"{who} is the clear winner"
        return f"{who} leads, but that is unconfirmed"

    def reasons(self) -> Iterator[str]:
        """Yield the rivals that decide the standing. Of those that are clearly beaten, only the nearest."""
        deciding = [lead for lead in self.leads if lead.standing == self.standing]
        for lead in deciding[: _RIVALS_DESCRIBED if self.standing == "tied" else 1]:
            yield lead.describe(self.metric)
        yield from self.caveats

    def public(self) -> dict[str, Any]:
        """Return it as `best --json` prints it."""
        return {
            "trial": self.winner.number,
            "params": self.winner.params,
            "verdict": self.standing,
            "tied_with": self.rivals("tied"),
            "advice": list(map(str, self.advice)),
            "commands": [advice.command for advice in self.advice if advice.command],
            "reasons": list(self.reasons()),
            "cheapest": self.cheapest,
            "objective": self.metric,
            "metrics": self.winner.public_metrics(),
            "leads": [vars(lead) | {"verdict": lead.standing} for lead in self.leads],
        }


def numbered(numbers: Sequence[int]) -> str:
    *first, last = numbers
    if first:
        return f"trials {', '.join(map(str, first))} and {last}"
    return f"trial {last}"


_SEEDS = 3
_MORE_SEEDS = 6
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
    winner = stored.winner()
    objective = stored.objectives[0]
    if objective.name not in winner.metrics:
        return Verdict(winner, objective.name, caveats=[*stored.notices, "With data.eval: none, nothing was scored."])
    evidence = Evidence(stored)
    commands = Commands(stored)
    first, *rivals = evidence.contenders()
    found = leads(first, rivals, objective, evidence.tried)
    verdict = Verdict(winner, objective.name, found)
    prompt_count = max(len(set(run.groups)) if run.statistic else 0 for run in first.runs)
    cheapest, saving = _cheapest(winner, [stored.trial(number) for number in verdict.rivals("tied")], stored)
    advice = [
        *_settling(verdict, stored, commands, prompt_count),
        *_choosing(verdict, stored, commands, cheapest, saving),
    ]
    advice += _more_examples(verdict, stored, commands, prompt_count)
    try:
        advice += Adviser(stored, commands).advice()
    except FinesweepError as error:
        evidence.notices.append(f"The winner's curve could not be read. {error}")
    caveats = [*stored.notices, *_caveats(verdict, stored, evidence, first, prompt_count), *evidence.notices]
    return replace(
        verdict, caveats=caveats, cheapest=cheapest.number if verdict.rivals("tied") else None, advice=advice
    )


def among_replays(replays: Sequence[Trial], objective: Objective) -> list[str]:
    """Return the first trial against each other one, by the seeds alone: for replays that the verdict is not about."""
    runs: dict[int, dict[int, Run]] = {}
    for replay in replays:
        if replay.state == "complete" and objective.name in replay.metrics:
            runs.setdefault(replay.number, {})[replay.config.seed] = Run(replay.metrics[objective.name])
    if len(runs) < 2:
        return []
    first, *rivals = (Contender(number, own) for number, own in runs.items())
    found = leads(first, rivals, objective, len(runs))
    return [f"Trial {first.number} in these replays:", *(f"  {lead.describe(objective.name)}" for lead in found)]


def _caveats(
    verdict: Verdict, stored: StoredSweep, evidence: Evidence, first: Contender, prompt_count: int
) -> Iterator[str]:
    if not all(trial.finished for trial in stored.trials):
        yield "Some trials have not ended, so this may change."
    if not verdict.leads:
        yield "No other setting has run to its end, so there is nothing to compare it with."
    elif 0 < prompt_count < FEWEST_GROUPS:
        yield f"The held-out sample is too small to test: that takes {FEWEST_GROUPS} different prompts or groups."
    elif not evidence.notices and any(lead.sample_margin is None for lead in verdict.leads if not lead.explained_by):
        why = "the scores of single examples were not kept or are not usable"
        if verdict.winner.config.is_command:
            why = "a command reports no scores of single examples"
        yield f"The held-out sample is untested, since {why}."
    failed = [replay for replay in evidence.replays_of(evidence.configurations[0]) if replay.failure]
    if failed:
        yield f"Trial {first.number} failed under {counted(len(failed), 'new seed')}, which the figures leave out."


def _settling(verdict: Verdict, stored: StoredSweep, commands: Commands, prompt_count: int) -> Iterator[Advice]:
    winner = verdict.winner
    if winner.config.is_command and (not takes_seed(winner.config) or not verdict.leads or verdict.leads[0].seeds > 1):
        return  # its held-out sample cannot be tested, so the seeds are all that replays can settle
    seeds = max([_SEEDS, *(lead.seeds for lead in verdict.leads)])
    if verdict.standing == "tied":
        tied = [lead for lead in verdict.leads if lead.standing == "tied"]
        if seeds < _MORE_SEEDS and all(lead.size > (lead.sample_margin or 0) for lead in tied):
            trials = [winner, *(stored.trial(lead.rival) for lead in tied[:_RIVALS_REPLAYED])]
            yield Advice("More seeds may tell them apart:", commands.replay(trials, seeds=_MORE_SEEDS))
    elif verdict.standing == "unconfirmed" and not 0 < prompt_count < FEWEST_GROUPS:
        rivals = [stored.trial(number) for number in verdict.rivals("unconfirmed")[:_RIVALS_REPLAYED]]
        rivals = rivals or leaders(stored.trials, stored.objectives)[1:2]
        if rivals:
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
        cheaper = [trial for trial in alike if cost(trial) < share * cost(winner)]
        if cheaper:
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


def _more_examples(verdict: Verdict, stored: StoredSweep, commands: Commands, prompt_count: int) -> Iterator[Advice]:
    winner = verdict.winner
    data = verdict.winner.config.data
    wide = _WIDE_MARGIN * abs(winner.metrics[verdict.metric])
    blurred = [
        lead
        for lead in verdict.leads
        if lead.sample_margin
        and lead.size <= lead.sample_margin
        and (prompt_count < _FEW_GROUPS or lead.sample_margin > wide)
    ]
    if not (blurred or (verdict.leads and 0 < prompt_count < FEWEST_GROUPS)):
        return
    text = f"There are too few held-out examples to tell: {counted(prompt_count, 'different prompt')} or groups."
    changes: dict[str, object] = {}
    if isinstance(data.eval, float) and prompt_count < HELD_OUT_CAP / 2 and data.eval < 0.3:
        changes["data.eval"] = min(0.3, round(3 * data.eval, 4))
    cap = data.max_eval_examples or (HELD_OUT_CAP if isinstance(data.eval, float) else 0)
    if cap and prompt_count >= cap / 2:
        changes["data.max_eval_examples"] = 4 * cap
    if (
        stored.objectives[0].metric.is_generated
        and prompt_count >= (answered := winner.config.generation.examples or 0) / 2
    ):
        changes["generation.examples"] = 4 * answered
    if changes and verdict.metric != "retain_loss" and (command := commands.another("rescored", changes)):
        yield Advice(f"{text} Score more of them:", command)
    else:
        yield Advice(f"{text} Add examples to {'data.retain' if verdict.metric == 'retain_loss' else 'data.eval'}.")
