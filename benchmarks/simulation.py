"""A sweep whose scores are looked up, not trained. Every decision is the product's own."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from engine.config import TrialConfig
from engine.failures.modes import Failure
from engine.scores import rung_step
from orchestrator.search.policy import Search
from orchestrator.search.warm_start import PriorSweeps
from orchestrator.spec.learning_rate import known_learning_rate
from orchestrator.spec.schema import Spec
from orchestrator.store.records import Trial

Curves = Callable[[TrialConfig, int], float]
"""What every evaluation measures, such as the held-out loss, after a step. It is NaN once the trial has failed."""


@dataclass(frozen=True)
class Program:
    """Stands for a user's trainer. A trial's score is its last, and a rung is judged at the next evaluation."""

    evaluation_steps: list[int]
    pauses: bool = True


@dataclass
class _Simulation:
    spec: Spec
    curves: Curves
    scores: Curves | None
    program: Program | None
    search: Search
    trials: list[Trial]
    saved: set[int] = field(default_factory=set)
    has_budget: bool = True

    def take(self, is_idle: bool, queue: list[Trial]) -> Trial | None:
        """Return the next trial for a free device, as `TrialScheduler.take` does."""
        self.has_budget &= self.spec.stops_by_itself or len(self.trials) < self.spec.trial_count
        if not queue:
            for trial in self.search.promotions(self.trials, more_to_come=self.has_budget):
                trial.promoted_at = max(trial.rungs)
                queue.append(trial)
        if queue:
            return queue.pop(0)
        self.saved &= self.search.promotion.contenders(self.trials)
        if not self.has_budget:
            return None
        proposal = self.search.propose(self.trials, {})
        if not proposal:
            self.has_budget = self.spec.stops_by_itself and not is_idle
            return None if self.has_budget else self.take(is_idle, queue)
        config = self.spec.trial(proposal.params)
        trial = Trial(number=len(self.trials), config=config, config_digest="", data_digest="", **vars(proposal))
        trial.total_steps = max(self.program.evaluation_steps) if self.program else config.train.total_steps(0)
        trial.pauses = not self.program or self.program.pauses
        trial.metrics = {"steps": 0}
        self.trials.append(trial)
        return trial

    def train(self, trial: Trial) -> Iterator[float]:
        """Take a trial to its end, or to where it is stopped. Yield the steps that come before each evaluation."""
        trial.move("start")
        total = trial.total_steps
        objective = self.spec.search.objectives[0]
        scheduled = set(self.program.evaluation_steps if self.program else trial.config.train.eval_steps(total))
        rungs = {rung_step(share, total) for share in self.search.rungs.ahead(trial, self.trials)} - {total}
        scored = {rung_step(rung.share, total) for rung in self.search.rungs.of(self.trials) if rung.is_scored} & rungs
        done = trial.metrics["steps"] if trial.number in self.saved else 0
        for step in sorted(scheduled if self.program else scheduled | rungs):
            if step <= trial.metrics["steps"]:
                continue
            yield step - done
            trial.seconds += step - done  # a step takes a second
            done = trial.metrics["steps"] = step
            value = self.curves(trial.config, step)
            if math.isnan(value):
                trial.move("fail", Failure(mode="divergence", phase="train", step=step, evidence="", remedy=""))
                return
            cost = objective.metric.cost(value) if self.program else value
            if step in scheduled:
                trial.evaluations[step] = cost
            if self.scores and step in scheduled | scored:
                trial.scores[step] = objective.metric.cost(self.scores(trial.config, step))
            if step in scored:
                trial.rung_scores[step] = min(trial.scores.values())
            rung = max((rung for rung in rungs if trial.promoted_at < rung <= step < total), default=None)
            if rung:
                trial.rungs[rung] = min([cost, *trial.evaluations.values(), *trial.rungs.values()])
            decision = step < total and self.search.promotion.decide(trial, self.trials)
            if decision and not decision.go_on:
                trial.move("pause" if trial.at_rung and trial.pauses else "prune")
                self.saved = self.saved | {trial.number} if decision.save else self.saved - {trial.number}
                return
        if self.program:
            trial.metrics[objective.name] = value
        else:
            trial.metrics["eval_loss"] = min(trial.evaluations.values())
            trial.metrics["best_step"] = min(trial.evaluations, key=trial.evaluations.__getitem__)
        if self.scores:
            trial.metrics[objective.name] = objective.metric.cost(min(trial.scores[step] for step in scheduled))
        trial.move("complete")

    def run(self, devices: int) -> None:
        queue = [trial for trial in self.trials if not trial.finished and not trial.at_rung]
        running: list[tuple[float, int, Iterator[float]]] = []
        now = 0.0
        while True:
            while len(running) < devices and (trial := self.take(is_idle=not running, queue=queue)):
                training = self.train(trial)
                heapq.heappush(running, (now + next(training), trial.number, training))
            if not running:
                break
            steps: float | None = 0
            while steps is not None:
                now, number, training = heapq.heappop(running)
                steps = next(training, None)
                if steps is not None:
                    heapq.heappush(running, (now + steps, number, training))
        for trial in self.trials:
            if trial.at_rung:
                trial.move("prune")


def simulate(
    spec: Spec,
    curves: Curves,
    width: int = 2000,
    *,
    prior: PriorSweeps | None = None,
    earlier: list[Trial] | None = None,
    scores: Curves | None = None,
    program: Program | None = None,
    devices: int = 1,
) -> list[Trial]:
    """Return the trials of a sweep. With no `program`, `spec` has to give `train.steps`.

    `earlier` are the trials of the sweep that this one resumes. `scores` are the curves of an objective that is not
    the loss.
    """

    def usual_learning_rate(params: dict[str, Any]) -> float | None:
        if program:
            return spec.present_values().get(spec.learning_rate_key)
        config = spec.trial(params)
        return known_learning_rate(config, width, config.train.total_steps(0))

    search = Search(spec, usual_learning_rate, prior)
    simulation = _Simulation(spec, curves, scores, program, search, list(earlier or ()))
    simulation.run(devices)
    return simulation.trials


def best(trials: list[Trial]) -> float:
    return min((trial.metrics["eval_loss"] for trial in trials if trial.state == "complete"), default=math.inf)


def trainings(trials: list[Trial]) -> float:
    return sum(trial.seconds / trial.total_steps for trial in trials)
