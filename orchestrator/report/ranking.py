"""A sweep's ranking and failures, for a terminal or a spreadsheet."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev

from rich.console import Console

from engine.units import counted
from orchestrator.metrics.table import RESOURCES, Metric, format_score, header_of, metric_named
from orchestrator.report.terminal import say, show_table
from orchestrator.results.baselines import Baselines
from orchestrator.results.failures import group_failures, remedy_among
from orchestrator.results.ranking import (
    compared_seeds,
    in_rank_order,
    lacks_seeds,
    pareto_front,
    ranked,
    ranked_seed_groups,
    under_seeds,
)
from orchestrator.spec.objectives import Objective, loss_metric
from orchestrator.spec.space import distinct
from orchestrator.spec.writing import short
from orchestrator.store.records import Trial

_PREFERENCE = ("preference_accuracy", "reward_margin")
_LEAST_GIB = 0.005


def is_measured(name: str, metrics: Mapping[str, float]) -> bool:
    """Return whether the metric has a value. A peak near 0 only means that the program ended before it was sampled."""
    return name in metrics and not (name == "peak_memory_gib" and metrics[name] < _LEAST_GIB)


def shown_metrics(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[str]:
    """Return the objectives, the loss and the costs, less those that no trial has."""
    loss = loss_metric(objectives)
    names = distinct([*(objective.name for objective in objectives), *_PREFERENCE, loss, "retain_loss", *RESOURCES])
    return [name for name in names if any(is_measured(name, trial.metrics) for trial in trials)]


def _marked_number(trial: Trial, on_front: bool) -> str:
    marks = {"*": trial.start_with, "+": on_front, "!": trial.warning}
    return str(trial.number) + "".join(mark for mark, applies in marks.items() if applies)


def front_numbers(trials: Sequence[Trial], objectives: Sequence[Objective]) -> set[int]:
    if len(objectives) < 2:
        return set()
    return {trial.number for trial in pareto_front(trials, objectives, beyond_noise=True)}


def show_ranking(
    console: Console, trials: Sequence[Trial], objectives: Sequence[Objective], winner: Trial | None = None
) -> None:
    if not trials:
        say(console, "No trial has started yet.")
        return
    keys = distinct(key for trial in trials for key in trial.params)
    leaves = [key.rpartition(".")[2] for key in keys]
    headers = [
        leaf if leaves.count(leaf) == 1 and leaf != "name" else key for key, leaf in zip(keys, leaves, strict=True)
    ]
    metrics = shown_metrics(trials, objectives)
    front = front_numbers(trials, objectives)
    ordered = in_rank_order(trials, objectives, winner)
    rows = [
        [
            _marked_number(trial, on_front=trial.number in front),
            trial.failure.mode if trial.failure else trial.state,
            *(format_score(name, trial.metrics.get(name)) for name in metrics),
            *(short(trial.params[key]) if key in trial.params else "" for key in keys),
        ]
        for trial in ordered
    ]
    show_table(console, ["trial", "state", *(header_of(name) for name in metrics), *headers], rows)
    marks = {
        "* from search.start_with or `add`": any(trial.start_with for trial in trials),
        "+ on the Pareto front": bool(front),
    }
    if any(marks.values()):
        say(console, "   ".join(mark for mark, used in marks.items() if used), "dim")
    for trial in ordered:
        if trial.warning:
            say(console, f"! Trial {trial.number}: {trial.warning}", "yellow")


def show_winner(
    console: Console, trials: Sequence[Trial], objectives: Sequence[Objective], winner: Trial, baselines: Baselines
) -> None:
    line = summary(winner, objectives, baselines)
    if not line:
        return
    say(console, line, "bold")
    means = by_mean(trials, objectives, winner)
    if means:
        say(console, means)
    for shortfall in shortfalls(objectives, baselines):
        say(console, shortfall, "bold yellow")


def show_failures(console: Console, trials: Sequence[Trial]) -> None:
    for group in group_failures(trials):
        numbers = ", ".join(str(trial.number) for trial in group.trials)
        noun = "trials" if len(group.trials) > 1 else "trial"
        say(console, f"\n{group.mode}: {noun} {numbers}", "bold red")
        if group.pattern:
            say(console, f"  Pattern: {group.pattern}")
        say(console, f"  Trial {group.trials[0].number}: {group.example.evidence}")
        say(console, f"  Remedy: {remedy_among(group.trials[0], trials)}")


def _against(metric: Metric, baselines: Baselines) -> str:
    name = metric.name
    own = baselines.tuned[name]
    text = f"{name} {format_score(name, own)}"
    best = baselines.best_in(metric)
    if not best:
        return text
    other = baselines.scores[best][name]
    if other and best == "base" and metric_named(name).is_loss:
        change = f"{abs(1 - own / other):.1%} {'lower' if own <= other else 'higher'}"
        return f"{text}, {change} than the base model's {other:.4f}"
    return f"{text}, against {format_score(name, other)} for {baselines.title(best)}"


def summary(best: Trial, objectives: Sequence[Objective], baselines: Baselines) -> str | None:
    """Return the line that names the winner. The loss follows if no objective says how well it learned."""
    metrics = [objective.metric for objective in objectives]
    shown = [*metrics, *(metric_named(name) for metric in metrics if not metric.is_generated for name in metric.beside)]
    if all(metric.source in ("resource", "retain") for metric in metrics):
        shown.append(metric_named(loss_metric(objectives)))
    scores = "; ".join(_against(metric, baselines) for metric in shown if metric.name in best.metrics)
    return f"Best: trial {best.number}, {scores}" if scores else None


def by_mean(trials: Sequence[Trial], objectives: Sequence[Objective], winner: Trial) -> str | None:
    """Return why another trial may have a better score than the winner."""
    leader = ranked(trials, objectives)[0]
    if leader.number != winner.number:
        return f"Trial {leader.number} led the search, but lost its place under new seeds."
    groups = ranked_seed_groups(trials, objectives)[:2]
    name = objectives[0].name
    if not any("seed" in group[0].params and len(group) > 1 for group in groups):
        return None
    seeds = compared_seeds(trials)
    means = []
    for group in groups:
        counted_trials = under_seeds(group, seeds)
        mean = format_score(name, fmean(trial.metrics[name] for trial in counted_trials))
        means.append(f"{mean} for trial {group[0].number}'s, over {counted(len(counted_trials), 'seed')}")
    text = f"Settings rank by their mean {name}: {', then '.join(means)}."
    short = [str(s[0].number) for s in ranked_seed_groups(trials, objectives) if lacks_seeds(s, seeds)]
    if short:
        text += f" Those that completed only some of the seeds rank last: trial {', '.join(short)}."
    return text


def shortfalls(objectives: Sequence[Objective], baselines: Baselines) -> Iterator[str]:
    """Yield a sentence for each objective on answers in which the winner does not beat a baseline."""
    for metric in (objective.metric for objective in objectives if objective.metric.is_generated):
        best = baselines.best_in(metric)
        if best and not metric.beats(baselines.tuned[metric.name], baselines.scores[best][metric.name]):
            yield f"On {metric.name}, the winner does not beat {baselines.title(best)}."


def seed_table(replays: Sequence[Trial], objectives: Sequence[Objective]) -> tuple[list[str], list[list[str]]]:
    """Return each trial's mean and spread on the first objective, or on the loss if these replays lack that score."""
    name = objectives[0].name
    rows = []
    if not any(name in replay.metrics for replay in replays):
        name = loss_metric(objectives)
    for number in dict.fromkeys(replay.number for replay in replays):
        own = [replay for replay in replays if replay.number == number]
        complete = [replay for replay in own if replay.state == "complete"]
        values = [replay.metrics[name] for replay in complete if name in replay.metrics]
        spread = stdev(values) if len(values) > 1 else None
        figures = (fmean(values), spread, min(values), max(values)) if values else (None,) * 4
        rows.append([str(number), f"{len(complete)} of {len(own)}", *(format_score(name, value) for value in figures)])
    return ["trial", "seeds complete", f"mean {name}", "standard deviation", "lowest", "highest"], rows
