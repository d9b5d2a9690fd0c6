"""A sweep over several models: the best trial of each, and the smallest model that is good enough."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.metrics.table import RESOURCES, format_score
from orchestrator.results.baselines import Baselines, baselines_of
from orchestrator.results.commands import Advice, Commands
from orchestrator.results.evidence import Evidence
from orchestrator.results.ranking import in_rank_order, ranked
from orchestrator.results.requirements import Requirement
from orchestrator.results.significance import Contender, Lead, Standings, leads
from orchestrator.results.stored import StoredSweep
from orchestrator.store.records import Trial

_SEEDS = 3


@dataclass(frozen=True)
class ModelResult:
    name: str
    trial: Trial
    """The model's best trial."""
    baselines: Baselines
    lead: Lead | None
    """The winner's lead over it. None for the winner's own model."""

    @property
    def is_close(self) -> bool:
        return self.lead is None or self.lead.standing == "tied"

    @property
    def size(self) -> str:
        count = self.baselines.parameters
        if not count:
            return ""
        if count >= 1e9:
            return f"{count / 1e9:.3g}B"
        return f"{count / 1e6:.3g}M"

    def describe(self, metric: str) -> str:
        scores = self.trial.metrics
        facts = [f"{self.size} parameters", f"{metric} {format_score(metric, scores[metric])}"]
        if all(name in scores for name in RESOURCES):
            memory, speed = (format_score(name, scores[name]) for name in RESOURCES)
            facts.append(f"trained in {memory} GiB at {speed} tokens a second")
        return f"{self.name} (trial {self.trial.number}: {', '.join(facts)})"

    def public(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "parameters": self.baselines.parameters,
            "trial": self.trial.number,
            "metrics": self.trial.public_metrics(),
            "lead": self.lead.public() if self.lead else None,
            **self.baselines.public(),
        }


@dataclass(frozen=True)
class Models:
    metric: str = ""
    results: Sequence[ModelResult] = ()
    """From the smallest up. There are none unless the sweep tried several models."""
    unfinished: Sequence[Trial] = ()
    """The furthest trial of each model that has no complete one."""
    requirements: Sequence[Requirement] = ()
    smallest: ModelResult | None = None

    def sentences(self) -> Iterator[str]:
        wanted = " and ".join(map(str, self.requirements))
        smallest = self.smallest
        if smallest and wanted:
            yield f"The smallest model that meets {wanted} is {smallest.describe(self.metric)}."
        elif smallest and smallest.lead:
            text = f"The smallest model that cannot be told from the best is {smallest.describe(self.metric)}."
            if smallest.lead.sample_margin is not None:
                text += f" It may still be up to {smallest.lead.at_most:.3g} worse."
            yield text
        elif smallest and len(self.results) > 1:
            if smallest is self.results[0]:
                yield f"The smallest model is also the best: {smallest.describe(self.metric)}."
            else:
                yield f"No smaller model comes as close as luck would explain to {smallest.describe(self.metric)}."
        elif wanted and self.results and all(one.baselines.parameters for one in self.results):
            yield f"No model's best trial meets {wanted}."
        for trial in self.unfinished:
            yield f"No trial of {trial.params['model.name']} has run to its end, so that model is not judged."

    def advice(self, winner: Trial, commands: Commands) -> Iterator[Advice]:
        if self.smallest and self.smallest.lead:
            yield commands.take("optional", self.smallest.trial, f"To take the smaller model, {self.smallest.name}")
        pruned = [trial for trial in self.unfinished if trial.state == "pruned"]
        if pruned:
            command = commands.replay([winner, *pruned], seeds=_SEEDS)
            yield Advice(
                "optional", "To judge the models that were pruned, train their best trials to the end:", command
            )

    def public(self) -> dict[str, Any]:
        """Return its fields of `best --json`."""
        return {
            "models": [one.public() for one in self.results],
            "smallest_model": self.smallest.name if self.smallest else None,
        }


def best_of_each_model(best_first: Sequence[Trial]) -> list[Trial]:
    first: dict[str | None, Trial] = {}
    for trial in best_first:
        first.setdefault(trial.params.get("model.name"), trial)
    return list(first.values())


def models_of(
    stored: StoredSweep,
    evidence: Evidence,
    standings: Standings,
    baselines: Baselines,
    requirements: Sequence[Requirement],
) -> Models:
    """Set each model's best trial against the winner. `baselines` are the winner's."""
    winner = standings.winner
    own, *others = best_of_each_model([winner, *in_rank_order(stored.trials, stored.objectives, winner)])
    if not others or any("model.name" not in trial.params for trial in (own, *others)):
        return Models()
    results = [ModelResult(winner.params["model.name"], winner, baselines, lead=None)]
    unfinished = []
    for trial in others:
        name = trial.params["model.name"]
        replays = [run for run in stored.seed_replays.runs if run.params.get("model.name") == name]
        complete = ranked([trial], stored.objectives) or ranked(replays, stored.objectives)
        if not complete:
            unfinished.append(trial)
            continue
        best = complete[0]
        lead = next((lead for lead in standings.leads if lead.rival == best.number), None)
        if not lead:  # it ranks below the rivals that the verdict tests
            rival = Contender(best.number, {best.config.seed: evidence.run(best)})
            (lead,) = leads(evidence.winner(), [rival], evidence.objective, evidence.tried)
        results.append(ModelResult(name, best, baselines_of(stored, best, evidence), lead))

    sizes = {one.baselines.parameters for one in results}
    results.sort(key=lambda one: one.baselines.parameters or 0)
    if requirements:
        fit = [one for one in results if all(wanted.is_met(stored.scores(one.trial)) for wanted in requirements)]
    else:
        fit = [one for one in results if one.is_close]
    smallest = next(iter(fit), None) if None not in sizes else None
    return Models(standings.metric, results, unfinished, requirements, smallest)
