"""Which of the values that a program has reported are the scores of the weights that it ends with."""

import math
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from itertools import pairwise
from statistics import fmean

from engine.failures.modes import Finding
from orchestrator.store.journal import Journal, metric_key

# A metric of single training steps, such as a reward, is averaged over this share of the steps so far.
_AVERAGED_SHARE = 0.1
_NOT_RESULTS = ("lr", "memory_gib", "grad_norm")
_COUNTS = ("steps", "train_seconds", "best_step")
_OF_TRAINING = ("train_loss", "tokens_per_second")
_TURN_EVALUATION_ON = (
    "Turn evaluation on: `eval_strategy: steps` with an evaluation set, which is `val_size: 0.1` in LLaMA-Factory and "
    "`val_set_size: 0.1` in Axolotl. Or name a metric that it does report in `search.objective`."
)
_REPORT_IT = (
    'Have it evaluate, and append lines such as {"step": 10, "eval_loss": 1.2} to the file that FINESWEEP_METRICS '
    "names. Or name a metric that it does report in `search.objective`."
)


def unscored_weights(name: str, weights_step: int, scored_at: int) -> Finding:
    return Finding(
        "bad_config",
        f"the weights that the program keeps are from step {weights_step}, and were not scored: its last {name} is "
        f"from step {scored_at}",
        "Have the program evaluate and save the weights that it ends with, as `trainer.evaluate()` and "
        "`trainer.save_model()` do after training.",
    )


class Scores:
    def __init__(self, is_watched: bool = False) -> None:
        self._is_watched = is_watched
        self._curves: dict[str, dict[int, float]] = {}
        self._stepwise: set[str] = set()
        """The metrics that a Trainer logs with each step."""
        self.earlier_steps = 0
        """The steps of the Trainers that the program has run before its last one."""

    def restore(self, journal: Journal, until: int, objectives: Collection[str]) -> None:
        """Take in what earlier attempts reported up to this step."""
        names = {metric_key(name): name for name in objectives}
        for event, _ in journal.events():
            if 0 < event.step <= until and not event.status:
                kept = {key: value for key, value in event.metrics.items() if not key.startswith("rung_")}
                self.add(event.step, {names.get(key, key): value for key, value in kept.items()})

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._curves.setdefault(name, {})[step] = value

    def add_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self.add(step, metrics)
        if self._is_watched:
            self._stepwise |= metrics.keys() - {"tokens_per_second"}

    def latest(self, name: str) -> float | None:
        curve = self._curves.get(name)
        if not curve:
            return None
        last = max(curve)
        if name in self._stepwise:
            return fmean(value for step, value in curve.items() if step > last - math.ceil(_AVERAGED_SHARE * last))
        return curve[last]

    def _is_current(self, name: str, last_step: int) -> bool:
        """Return whether the metric's last value still counts. It does until the next evaluation would be due."""
        steps = sorted(self._curves[name])
        if steps[-1] >= last_step:
            return True
        interval = max(later - earlier for earlier, later in pairwise([0, *steps]))
        return steps[-1] > self.earlier_steps and last_step - steps[-1] < interval

    def so_far(self) -> dict[str, float]:
        latest = {name: self.latest(name) for name in self._curves if name not in _NOT_RESULTS}
        return {name: value for name, value in latest.items() if value is not None}

    def final(self, last_step: int, kept_step: int | None) -> dict[str, float]:
        """Return the scores of the last weights, or of those that were kept from an earlier step."""
        scores = {}
        for name, latest in self.so_far().items():
            if name in self._stepwise or name in _OF_TRAINING:
                scores[name] = latest
            elif kept_step is not None:
                if kept_step in self._curves[name]:
                    scores[name] = self._curves[name][kept_step]
            elif self._is_current(name, last_step):
                scores[name] = latest
        return scores

    def why_missing(self, name: str, known: Collection[str], weights_step: int) -> Finding:
        """Say why there is no final score of this name. `known` are the names that the trial has."""
        if name in self._curves or f"base_{name}" in known:
            return unscored_weights(name, weights_step, scored_at=max(self._curves.get(name, [0])))
        reported = [one for one in known if one not in _COUNTS and not one.startswith("base_")]
        evidence = f"the program ended without reporting {name}; it has only {', '.join(reported)[:300]}"
        scores = [one for one in reported if one not in (*_OF_TRAINING, "peak_memory_gib")]
        similar = get_close_matches(name, scores, n=3, cutoff=0.4)
        if self._is_watched and not any(one.startswith("eval") for one in scores):
            return Finding("bad_config", evidence, _TURN_EVALUATION_ON)
        if not self._is_watched or not scores:
            return Finding("bad_config", evidence, _REPORT_IT)
        names = " or ".join(f"`{one}`" for one in similar or scores[:3])
        return Finding("bad_config", evidence, f"Set `search.objective` to a metric that it reports, such as {names}.")
