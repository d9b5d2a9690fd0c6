"""The line that names a sweep's winner, and what that winner does not beat."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from engine.data.readers.records import counted
from orchestrator.report.comparison import loss_metric
from orchestrator.report.text import figure
from orchestrator.spec.schema import Objective
from orchestrator.store.records import Trial, compared_seeds, lacks_seeds, ranked_settings, under_seeds


def _against(name: str, metrics: dict[str, float]) -> str:
    own, base, majority = metrics[name], metrics.get(f"base_{name}"), metrics.get(f"majority_{name}")
    text = f"{name} {figure(name, own)}"
    if base and name in ("eval_loss", "eval_bits_per_byte", "retain_loss"):
        return f"{text}, {abs(1 - own / base):.1%} {'under' if own <= base else 'over'} the base model's {base:.4f}"
    rivals = {"the base model's {:.4f}": base, "{:.4f} for always giving the commonest label": majority}
    shown = " and ".join(words.format(value) for words, value in rivals.items() if value is not None)
    return f"{text}, against {shown}" if shown else text


def summary(best: Trial, objectives: Sequence[Objective]) -> str | None:
    """The objectives in their order. The loss follows if none of them says how well it learned."""
    names = [objective.name for objective in objectives]
    if "preference_accuracy" in names:
        names.append("reward_margin")
    elif all(objective.measures_the_plan or objective.name == "retain_loss" for objective in objectives):
        names.append(loss_metric(objectives))
    scores = "; ".join(_against(name, best.metrics) for name in names if name in best.metrics)
    return f"Best: trial {best.number}, {scores}" if scores else None


def by_mean(trials: Sequence[Trial], objectives: Sequence[Objective]) -> str | None:
    """Why another trial may have a better score than the winner."""
    settings, name = ranked_settings(trials, objectives)[:2], objectives[0].name
    if not any("seed" in setting[0].params and len(setting) > 1 for setting in settings):
        return None
    seeds, means = compared_seeds(trials), []
    for setting in settings:
        counted_trials = under_seeds(setting, seeds)
        mean = figure(name, fmean(trial.metrics[name] for trial in counted_trials))
        means.append(f"{mean} for trial {setting[0].number}'s, over {counted(len(counted_trials), 'seed')}")
    text = f"Settings rank by their mean {name}: {', then '.join(means)}."
    if short := [str(s[0].number) for s in ranked_settings(trials, objectives) if lacks_seeds(s, seeds)]:
        text += f" Those that completed only some of the seeds rank last: trial {', '.join(short)}."
    return text


def shortfalls(best: Trial, objectives: Sequence[Objective]) -> Iterator[str]:
    rivals = {"majority": "the majority baseline, which always gives the commonest label", "base": "the base model"}
    for objective in (objective for objective in objectives if objective.generated and objective.name in best.metrics):
        own, sign = best.metrics[objective.name], 1 if objective.direction == "maximize" else -1
        for key, rival in rivals.items():
            if (other := best.metrics.get(f"{key}_{objective.name}")) is not None and sign * own <= sign * other:
                yield f"On {objective.name}, the winner does not beat {rival}."
                break
