"""The sampler and the rungs under a generated objective, replayed over recorded losses and scores under many seeds."""

import argparse
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from benchmarks.materials import header, row
from benchmarks.recorded import Table
from benchmarks.simulation import simulate, trainings
from engine.config import TrialConfig

TASKS = {"classes": "accuracy", "json": "json_f1"}
_WIDTH = 576


@dataclass(frozen=True)
class Outcome:
    trainings: float
    generations: int
    lost: float
    """How far the winner's score is under that of the same trials, run to their end."""
    score: float
    lost_by_loss: float
    """The same, had the loss picked the trial and its checkpoint."""
    loss_disagrees: bool


def sweep(task: str, changes: dict[str, Any]) -> Outcome:
    losses = Table(task)
    scores = Table(f"{task}-scores")
    objective = TASKS[task]
    spec = losses.spec({"search.objective": objective} | changes)
    trials = simulate(spec, losses.loss, _WIDTH, scores=scores.loss)
    steps = spec.train.eval_steps(losses.steps[-1])

    def best_score(config: TrialConfig) -> float:
        return max(scores.loss(config, step) for step in steps)

    configs = [trial.config for trial in trials if not trial.failure]
    unpruned = max(map(best_score, configs))
    won = max(trial.metrics[objective] for trial in trials if trial.state == "complete")
    by_loss = min(configs, key=losses.unpruned)
    checkpoint = min(steps, key=lambda step: losses.loss(by_loss, step))
    return Outcome(
        trainings=trainings(trials),
        generations=sum(len(trial.scores) for trial in trials),
        lost=unpruned - won,
        score=won,
        lost_by_loss=unpruned - scores.loss(by_loss, checkpoint),
        loss_disagrees=best_score(by_loss) < unpruned,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=50)
    arguments = parser.parse_args()
    columns = "Trainings", "Generations", "Points lost", "At worst", "Score", "The loss picks another", "And loses"
    header("Task", "Sampler", *columns)
    for task in arguments.tasks:
        for sampler in ("tpe", "random"):
            found = [sweep(task, {"search.sampler": sampler, "seed": seed}) for seed in range(arguments.seeds)]
            row(
                task,
                f"`{sampler}`",
                f"{fmean(one.trainings for one in found):.2f}",
                f"{fmean(one.generations for one in found):.1f}",
                f"{100 * fmean(one.lost for one in found):.2f}",
                f"{100 * max(one.lost for one in found):.2f}",
                f"{fmean(one.score for one in found):.4f}",
                f"{fmean(one.loss_disagrees for one in found):.0%}",
                f"{100 * fmean(one.lost_by_loss for one in found):.2f}",
            )


if __name__ == "__main__":
    main()
