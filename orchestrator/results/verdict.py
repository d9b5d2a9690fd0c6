"""The one verdict that `best`, the end of `run` and `replay`, the report and MLflow's UI all show."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from engine.errors import FinesweepError
from engine.units import counted
from orchestrator.results.advice import Adviser
from orchestrator.results.baselines import Baselines, baselines_of
from orchestrator.results.between_sweeps import gain_over_parent
from orchestrator.results.commands import Advice, Commands
from orchestrator.results.data_curve import DataCurve, data_curve_of
from orchestrator.results.evidence import Evidence
from orchestrator.results.models import Models, models_of
from orchestrator.results.next_steps import (
    against_baselines,
    cheapest_as_good,
    choosing,
    has_too_few_examples,
    more_examples,
    most_pressing_first,
    numbered,
    settling,
)
from orchestrator.results.ranking import ranked
from orchestrator.results.requirements import Requirement
from orchestrator.results.retraining import retraining
from orchestrator.results.significance import FEWEST_GROUPS, Contender, Lead, Run, Standings, leads
from orchestrator.results.stored import StoredSweep
from orchestrator.results.winner import failed_seeds, run_of
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial
from orchestrator.store.status import SweepStatus

_RIVALS_DESCRIBED = 3


@dataclass(frozen=True)
class Verdict(Standings):
    caveats: Sequence[str] = ()
    """What could not be tested, and why."""
    cheapest: int | None = None
    advice: Sequence[Advice] = ()
    """The recommended step, then the other options."""
    warnings: Sequence[str] = ()
    """What undermines the result. They are shown before it."""
    too_few: int = 0
    """The number of held-out prompts, if that is what keeps trials from being told apart."""
    gain: str | None = None
    """How the sweep did against the one that it follows on from."""
    retraining: Advice | None = None
    """The user's own command, with the winner's values."""
    baselines: Baselines = field(default_factory=Baselines)
    models: Models = field(default_factory=Models)
    data_curve: DataCurve | None = None
    status: SweepStatus | None = None

    @property
    def is_provisional(self) -> bool:
        """The sweep is still running."""
        return bool(self.status and self.status.is_running)

    @property
    def is_good_news(self) -> bool:
        if self.is_provisional:
            return False
        return self.standing == "clear" and not (self.baselines.falls_short or self.baselines.may_be_luck)

    @property
    def headline(self) -> str:
        if self.baselines.falls_short:
            return f"{self._among_trials}. It does not beat {self.baselines.rival}"
        return self._among_trials

    @property
    def _among_trials(self) -> str:
        who = f"Trial {self.winner.number}"
        if self.is_provisional:
            return f"{who} leads so far"
        if self.standing == "tied":
            rivals = numbered(self.rivals("tied"))
            if self.too_few:
                return f"{who} scored best, but {self.too_few} held-out prompts are too few to tell it from {rivals}"
            return f"{who} scored best, but cannot be told apart from {rivals}"
        if self.standing == "clear":
            if self.leads[0].is_reported:
                return f"{who} is the clear winner on the program's own evaluation"
            return f"{who} is the clear winner"
        return f"{who} leads, but that is unconfirmed"

    def findings(self) -> Iterator[str]:
        """Yield whether tuning was worth it, which model is enough, and what more data did."""
        yield from filter(None, [self.baselines.sentence()])
        yield from self.models.sentences()
        if self.data_curve:
            yield self.data_curve.sentence()

    @property
    def deciding(self) -> list[Lead]:
        """The leads that give the verdict its standing, from the nearest rival down."""
        return [lead for lead in self.leads if lead.standing == self.standing]

    def reasons(self) -> Iterator[str]:
        """Yield the rivals that decide the standing. Of those that are clearly beaten, only the nearest."""
        for lead in self.deciding[: _RIVALS_DESCRIBED if self.standing == "tied" else 1]:
            yield lead.describe(self.metric)
        yield from self.caveats
        if self.gain:
            yield self.gain

    def public(self) -> dict[str, Any]:
        """Return it as `best --json` prints it."""
        return {
            "trial": self.winner.number,
            "params": self.winner.params,
            "verdict": self.standing,
            "status": self.status.state if self.status else None,
            "tied_with": self.rivals("tied"),
            "advice": list(map(str, self.advice)),
            "commands": [advice.command for advice in self.advice if advice.command],
            "warnings": list(self.warnings),
            "reasons": list(self.reasons()),
            "cheapest": self.cheapest,
            "objective": self.metric,
            "metrics": self.winner.public_metrics(),
            "leads": [lead.public() for lead in self.leads],
            "findings": list(self.findings()),
            **self.baselines.public(),
            **self.models.public(),
            "data_curve": self.data_curve.public() if self.data_curve else [],
        }


def verdict_of(stored: StoredSweep, requirements: Sequence[Requirement] = ()) -> Verdict:
    """Return the sweep's verdict. With `requirements`, the smallest model that meets them is good enough."""
    winner = stored.winner()
    objective = stored.objectives[0]
    if objective.name not in winner.metrics:
        caveats = [*stored.winner_notices, "With data.eval: none, nothing was scored."]
        return Verdict(winner, objective.name, caveats=caveats, status=stored.status)
    evidence = Evidence(stored)
    commands = Commands(stored)
    first, *rivals = evidence.contenders()
    found = _tied_in_order(leads(first, rivals, objective, evidence.tried))
    verdict = Verdict(winner, objective.name, found, status=stored.status)
    prompt_count = max(len(set(run.groups)) if run.statistic else 0 for run in first.runs)
    lacks_examples = has_too_few_examples(verdict, prompt_count)
    tied = [stored.trial(number) for number in verdict.rivals("tied")]
    cheapest, saving = cheapest_as_good(verdict, list(filter(stored.with_adapter, tied)), stored.objectives)
    advice = [
        *settling(verdict, stored, commands, prompt_count),
        *choosing(verdict, commands, cheapest, saving),
    ]
    if lacks_examples:
        advice.append(more_examples(verdict, stored, commands, prompt_count))
    try:
        advice += Adviser(stored, commands, found).advice()
    except FinesweepError as error:
        evidence.notices.append(f"The winner's curve could not be read. {error}")
    gain = gain_over_parent(stored)
    baselines = baselines_of(stored, winner, evidence)
    models = models_of(stored, evidence, verdict, baselines, requirements)
    advice += models.advice(winner, commands)
    data_curve = data_curve_of(stored, evidence, winner)
    advice = against_baselines(most_pressing_first(advice, gain), baselines)
    return replace(
        verdict,
        caveats=[*stored.winner_notices, *_caveats(verdict, stored, evidence, first, prompt_count), *evidence.notices],
        cheapest=cheapest.number if verdict.rivals("tied") else None,
        advice=[] if stored.is_running else advice,  # the search may be about to do what they advise
        warnings=list(_warnings(stored, winner)),
        too_few=prompt_count if lacks_examples else 0,
        gain=gain.text if gain else None,
        retraining=retraining(stored, winner),
        baselines=baselines,
        models=models,
        data_curve=data_curve,
    )


def _tied_in_order(found: Sequence[Lead]) -> list[Lead]:
    """Count a rival as tied if one that is further behind is tied, unless new seeds have ruled it out.

    Each rival has its own margin, so luck may explain a far one's gap and not a nearer one's.
    """
    ordered = []
    for lead in found:
        further = [other.rival for other in found if other.standing == "tied" and other.size >= lead.size]
        ordered.append(replace(lead, ahead_of_tied=further[0]) if further and lead.standing == "unconfirmed" else lead)
    return ordered


def _warnings(stored: StoredSweep, winner: Trial) -> Iterator[str]:
    if stored.held_out_overlap:
        yield (
            f"The prompts or groups of {counted(stored.held_out_overlap, 'held-out example')} were also trained on. "
            "So the scores look better than they are, and favour trials that memorize."
        )
    with suppress(FinesweepError):  # a server's files may be out of reach when its runs are not
        for result in stored.eval_results(winner):
            if result.kind == "test" and result.overlap:
                yield (
                    f"The prompts or groups of {counted(result.overlap, 'example')} in {result.source} were also "
                    "trained on, so its scores look better than they are."
                )
    retried = {trial.retry_of for trial in stored.trials}
    ended = [trial for trial in stored.trials if trial.finished and trial.number not in retried]
    modes = Counter(trial.failure.mode for trial in ended if trial.failure)
    if 2 * modes.total() >= len(ended):
        yield (
            f"{modes.total()} of {len(ended)} trials failed ({', '.join(mode for mode, _ in modes.most_common())}), "
            "so much of the search space is untested. The failures' remedies say what to change."
        )
    if winner.warning:
        yield f"Trial {winner.number}: {winner.warning}."
    if stored.held_out_recalled:
        yield (
            f"Most held-out answers ({stored.held_out_recalled:,} of them) also occur in training, so the scores "
            "reward recalling them. If rows are rewordings of one another, keep them on one side with data.group_by."
        )


def among_replays(replays: Sequence[Trial], objective: Objective) -> list[str]:
    """Return the first trial against each other one, by the seeds alone: for replays that the verdict is not about."""
    runs: dict[int, dict[int, Run]] = {}
    for replay in replays:
        if replay.state == "complete" and objective.name in replay.metrics:
            runs.setdefault(replay.number, {})[replay.config.seed] = run_of(replay, objective)
    if len(runs) < 2:
        return []
    first, *rivals = (Contender(number, own) for number, own in runs.items())
    found = leads(first, rivals, objective, len(runs))
    sentences = [*(lead.describe(objective.name) for lead in found), *_ignored_seeds(found)]
    return [f"Trial {first.number} in these replays:", *(f"  {sentence}" for sentence in sentences)]


def _ignored_seeds(found: Sequence[Lead]) -> Iterator[str]:
    count = max((lead.ignored_seeds for lead in found), default=0)
    if count:
        yield (
            f"The results are identical under {count} different seeds, so the seed did not reach the program or had "
            "no effect. They are no evidence about luck with the seeds."
        )


def _untested_winner(stored: StoredSweep, winner: Trial, leader: Trial) -> Iterator[str]:
    def is_tested(trial: Trial) -> bool:
        return any(result.kind == "test" for result in stored.eval_results(trial))

    with suppress(FinesweepError):
        if winner.replay is None and is_tested(leader) and not is_tested(winner):
            yield f"data.test was scored on trial {leader.number}. `finesweep run` on the spec scores the winner."


def _caveats(
    verdict: Verdict, stored: StoredSweep, evidence: Evidence, first: Contender, prompt_count: int
) -> Iterator[str]:
    leader = ranked(stored.trials, stored.objectives)[0]
    if leader.number != first.number:
        yield from _untested_winner(stored, verdict.winner, leader)
    if not stored.is_running and not all(trial.finished for trial in stored.trials):
        yield "Some trials have not ended, so this may change."
    if stored.source.never_started:
        left = counted(stored.source.never_started, "planned trial")
        yield f"{left} never started, since search.time was used up or the sweep stopped early."
    if stored.source.stop_reason:
        yield stored.source.stop_reason
    yield from _ignored_seeds(verdict.leads)
    if not verdict.leads:
        yield "No other configuration has run to its end, so there is nothing to compare it with."
    elif 0 < prompt_count < FEWEST_GROUPS:
        yield f"The held-out sample is too small to test: that takes {FEWEST_GROUPS} different prompts or groups."
    elif any(lead.sample_margin is None for lead in verdict.leads if not lead.explained_by):
        if verdict.leads[0].is_reported:
            yield (
                "The held-out sample was not tested, since the program reports no per-example scores. "
                "Other held-out examples might rank the trials differently."
            )
        elif not (evidence.notices or stored.seed_replays.notice):  # which say what could not be read
            yield "The held-out sample is untested, since the per-example scores were not kept or are not usable."
    behind = {lead.rival for lead in verdict.leads if lead.size < 0 and lead.seeds > 1}
    for group in evidence.configurations:
        number = group[0].number
        if number != first.number and number not in behind:
            continue
        failed = failed_seeds([*group, *evidence.replays_of(group)])
        if failed:
            yield f"Trial {number} failed under {counted(len(failed), 'seed')}, which the figures leave out."
        elif number in behind and leader.number == first.number:
            yield f"Once the search's own seed is counted too, trial {first.number} is ahead of trial {number}."
