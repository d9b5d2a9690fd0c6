"""The one winner of a sweep, chosen on its trials and on their replays under new seeds."""

from collections.abc import Sequence

from orchestrator.results.ranking import SeedGroup, ranked, ranked_seed_groups, seed_groups
from orchestrator.results.replays import SeedReplays
from orchestrator.results.significance import Contender, Run, mean_cost, overtakes
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial


def choose_winner(trials: Sequence[Trial], objectives: Sequence[Objective], replays: SeedReplays) -> Trial | None:
    """Return the first trial in the ranking, unless new seeds show that another configuration is better.

    If the search had pruned that one, it has no result of its own, and the winner is its best replay.
    """
    best = ranked(trials, objectives)
    if not best:
        return None
    objective = objectives[0]
    first, *rivals = configurations(trials, objectives, best[0])
    leader = first
    for rival in rivals:
        if _beats_under_new_seeds(rival, leader, replays, objective):
            leader = rival
    if leader is first:
        return best[0]
    # A rival that ranks above the leader and was never replayed keeps its place, if it also beats the leader's mean
    # over all seeds.
    to_beat = mean_cost(_contender(leader, replays, objective).runs, objective.metric)
    for rival in rivals[: rivals.index(leader)]:
        runs = _contender(rival, replays, objective).runs
        if runs and not replays.of(rival, objective) and mean_cost(runs, objective.metric) < to_beat:
            leader = rival
            break
    return (ranked(leader, objectives) or ranked(replays.of(leader, objective), objectives))[0]


def configurations(trials: Sequence[Trial], objectives: Sequence[Objective], winner: Trial) -> list[SeedGroup]:
    """Return all trials by configuration: the winner's, then in the order of the ranking, then the unranked ones.

    Each begins with the trial that stands for it.
    """
    places = {group[0].number: place for place, group in enumerate(ranked_seed_groups(trials, objectives))}
    places[winner.number] = -1

    def place(trial: Trial) -> int:
        return places.get(trial.number, len(trials))

    return seed_groups(sorted(trials, key=place))


def scored_by_seed(runs: Sequence[Trial], objective: Objective) -> dict[int, Trial]:
    return {run.config.seed: run for run in runs if run.state == "complete" and objective.name in run.metrics}


def failed_seeds(runs: Sequence[Trial]) -> set[int]:
    """Return the seeds under which a configuration failed, and did not complete when it was tried again."""
    completed = {run.config.seed for run in runs if run.state == "complete"}
    return {run.config.seed for run in runs if run.failure} - completed


def run_of(trial: Trial, objective: Objective) -> Run:
    """Return a training's scores, without those of single examples."""
    losses = [trial.metrics[name] for name in ("eval_loss", "train_loss") if name in trial.metrics]
    return Run(trial.metrics[objective.name], losses=losses)


def _contender(group: SeedGroup, replays: SeedReplays, objective: Objective) -> Contender:
    def runs(trials: Sequence[Trial]) -> dict[int, Run]:
        return {seed: run_of(trial, objective) for seed, trial in scored_by_seed(trials, objective).items()}

    return Contender(group[0].number, runs(group), runs(replays.of(group, objective)))


def _beats_under_new_seeds(rival: SeedGroup, leader: SeedGroup, replays: SeedReplays, objective: Objective) -> bool:
    def failures(group: SeedGroup) -> int:
        return len(failed_seeds([*group, *replays.of(group, objective)]))

    # A mean leaves out the seeds that failed, so it would flatter the less reliable of the two.
    if not replays.of(rival, objective) or failures(rival) > failures(leader):
        return False
    return overtakes(_contender(rival, replays, objective), _contender(leader, replays, objective), objective.metric)
