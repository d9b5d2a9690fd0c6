"""A sweep's first trials: configurations that are known to be good, or that did best in earlier sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.errors import InputError
from orchestrator.results.ranking import order_of, rank_key, seed_groups
from orchestrator.search.points import Points
from orchestrator.search.standing import Params
from orchestrator.spec.objectives import Objective
from orchestrator.spec.problems import suggestion
from orchestrator.spec.schema import Spec
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import Trial
from orchestrator.store.store import Store

_FAVOURITES_EACH = 2
_KNOWN = {"adapter.targets": "all", "adapter.rank": 64}


@dataclass
class PriorSweeps:
    """What the sweeps in `search.learn_from` teach a new one."""

    favourites: list[Params] = field(default_factory=list)
    """The best configurations, which are tried first."""
    laggards: list[Params] = field(default_factory=list)
    """The worse half, and the failures."""
    outcomes: list[tuple[Params, bool]] = field(default_factory=list)
    """Every configuration, and whether it failed."""

    def learn(self, trials: Sequence[Trial], objectives: Sequence[Objective]) -> None:
        """Add an earlier sweep. Its data differed, so only the order of its trials counts."""
        groups = [group for group in seed_groups(trials) if rank_key(group, objectives)]
        groups.sort(key=lambda group: order_of(group, objectives))
        favourites = []
        for place, group in enumerate(groups):
            values = group[0].config.flat() | group[0].params
            has_failed = all(trial.failure for trial in group if rank_key([trial], objectives))
            self.outcomes.append((values, has_failed))
            if has_failed or 2 * place >= len(groups):
                self.laggards.append(values)
            elif any(trial.state == "complete" for trial in group):
                favourites.append(values)
        self.favourites += favourites[:_FAVOURITES_EACH]


def starting_points(spec: Spec, points: Points, prior: PriorSweeps) -> list[Params]:
    """Return the favourites of earlier sweeps, or else the spec's own values, with known good ones for the rest."""
    if prior.favourites:
        return [points.like(spec.present_values() | values) for values in prior.favourites]
    stated = {f"adapter.{name}" for name in spec.adapter.model_fields_set}
    start = points.like(spec.present_values() | {key: value for key, value in _KNOWN.items() if key not in stated})
    if "lr" in spec.optimizer.model_fields_set:
        return [start]
    return [points.with_usual_learning_rate(start)]


def read_prior_sweeps(spec: Spec, store: Store) -> PriorSweeps:
    prior = PriorSweeps()
    for name in dict.fromkeys(spec.search.learn_from):
        if name not in (others := [other for other in store.names() if other != spec.name]):
            hint = suggestion(name, others) if others else "it has no other sweep"
            raise InputError(f"search.learn_from: {name!r} is not an earlier sweep in {store.root}; {hint}")
        prior.learn(read_trials(store, name), store.info(name).objectives)
    return prior
