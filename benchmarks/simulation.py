"""A sweep on one device whose losses are looked up, not trained. Every decision is the product's own."""

import math
from collections.abc import Callable
from typing import Any

from engine.config import TrialConfig
from engine.failures.modes import Failure
from engine.scores import rung_step
from orchestrator.search.rungs import SuccessiveHalving
from orchestrator.search.sampling import Sampler
from orchestrator.search.warm_start import PriorSweeps
from orchestrator.spec.learning_rate import known_learning_rate
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial

Curves = Callable[[TrialConfig, int], float]
"""The held-out loss after a step, and at 0 the base model's. It is NaN once the trial has failed."""


def _go_on(trial: Trial, curves: Curves, scores: Curves | None, halving: SuccessiveHalving) -> None:
    trial.move("start")
    total = trial.total_steps
    scheduled = trial.config.train.eval_steps(total)
    rungs = {rung_step(share, total) for share in halving.ahead(trial)} - {total}
    scored_rungs = {rung_step(rung.share, total) for rung in halving.rungs if rung.is_scored} & rungs
    for step in sorted(step for step in scheduled | rungs if step > trial.metrics["steps"]):
        trial.seconds += step - trial.metrics["steps"]  # a step takes a second
        trial.metrics["steps"] = step
        loss = curves(trial.config, step)
        if math.isnan(loss):
            trial.move("fail", Failure(mode="divergence", phase="train", step=step, evidence="", remedy=""))
            return
        if step in scheduled:
            trial.evaluations[step] = loss
        if scores and step in scheduled | scored_rungs:
            trial.scores[step] = -scores(trial.config, step)
        if step in scored_rungs:
            trial.rung_scores[step] = min(trial.scores.values())
        if step in rungs:
            trial.rungs[step] = min([loss, *trial.evaluations.values(), *trial.rungs.values()])
            if not trial.start_with:
                trial.move("pause")
                return
            trial.promoted_at = step
    trial.metrics["eval_loss"] = min(trial.evaluations.values())
    if scores:
        trial.metrics[halving.objective.name] = -min(trial.scores[step] for step in scheduled)
    trial.move("complete")


def simulate(
    spec: Spec,
    curves: Curves,
    width: int = 2000,
    prior: PriorSweeps | None = None,
    earlier: list[Trial] | None = None,
    scores: Curves | None = None,
) -> list[Trial]:
    """`spec` has to give `train.steps`. `earlier` are the trials of the sweep that this one resumes.

    `scores` are the curves of an objective that is not the loss, and is maximized.
    """

    def usual_learning_rate(params: dict[str, Any]) -> float | None:
        config = spec.trial(params)
        return known_learning_rate(config, width, config.train.total_steps(0))

    sampler = Sampler(spec, usual_learning_rate, prior)
    halving = SuccessiveHalving(spec)
    trials = list(earlier or ())
    proposing = True
    saved: set[int] = set()
    while True:
        proposing &= len(trials) < spec.trial_count
        promoted = halving.promotions(trials, proposing)
        if promoted:
            for trial in promoted:
                trial.promoted_at = max(trial.rungs)
                trial.seconds += 0 if trial.number in saved else trial.promoted_at  # it starts again
                _go_on(trial, curves, scores, halving)
                saved.add(trial.number)
        elif not proposing:
            break
        elif proposal := sampler.propose(trials, {}):
            config = spec.trial(proposal.params)
            trial = Trial(number=len(trials), config=config, config_digest="", data_digest="", **vars(proposal))
            trial.total_steps = config.train.total_steps(0)
            trial.metrics = {"steps": 0, "base_eval_loss": curves(config, 0)}
            trials.append(trial)
            _go_on(trial, curves, scores, halving)
            saved.add(trial.number)
        else:
            proposing = False
        saved &= halving.contenders(trials)
    for trial in trials:
        if trial.at_rung:
            trial.move("prune")
    return trials


def best(trials: list[Trial]) -> float:
    return min((trial.metrics["eval_loss"] for trial in trials if trial.state == "complete"), default=math.inf)


def trainings(trials: list[Trial]) -> float:
    return sum(trial.seconds / trial.total_steps for trial in trials)
