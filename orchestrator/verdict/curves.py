"""Advice that follows from the winner's curve and its place in the space."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from orchestrator.report.comparison import loss_metric
from orchestrator.report.importance import levels
from orchestrator.report.text import figure
from orchestrator.report.verdict import Advice
from orchestrator.spec.dimensions import written
from orchestrator.spec.schema import followed
from orchestrator.spec.space import Dimension, distinct
from orchestrator.spec.writing import short
from orchestrator.store.records import Trial, ranked_settings
from orchestrator.sweep.stored import StoredSweep
from orchestrator.verdict.commands import Commands

# The settings for which more, or less, may be better, and how far one step beyond a range goes.
_FACTORS = dict.fromkeys(("optimizer.lr", "optimizer.weight_decay", "optimizer.loraplus_ratio", "train.beta"), 3)
_FACTORS |= dict.fromkeys(("adapter.rank", "adapter.alpha", "adapter.alpha_ratio", "adapter.prefix_len"), 2)
_FACTORS |= dict.fromkeys(("adapter.dropout", "train.steps", "train.epochs", "train.batch_size"), 2)
_EDGE_SHARE = 0.1
_MORE_TRIALS = 6
# Shares of a score.
_NO_GAIN, _NO_DIFFERENCE, _A_TREND = 0.001, 0.005, 0.01
_LOSSES = ("eval_loss", "eval_bits_per_byte")


def _scaled(value: Any, factor: float) -> Any:
    return max(1, round(value * factor)) if isinstance(value, int) else float(f"{value * factor:.3g}")


class Adviser:
    def __init__(self, stored: StoredSweep, commands: Commands) -> None:
        self._stored, self._commands = stored, commands
        self._settings = ranked_settings(stored.trials, stored.objectives)
        self._winner, self._objective = self._settings[0][0], stored.objectives[0]
        self._sign = 1 if self._objective.direction == "maximize" else -1

    def advice(self) -> Iterator[Advice]:
        if useless := self._no_better_than_base():
            yield useless
            return
        keys = [key for key in self._winner.params if key != "seed"]
        idle = {key: found for key in keys if (found := self._no_difference(key))}
        if not self._objective.measures_the_plan:
            yield from filter(None, (self._at_an_edge(key) for key in keys if key in _FACTORS and key not in idle))
        yield from filter(None, [self._length(), *idle.values()])

    def _tried(self, key: str) -> list[Any]:
        """Where the conditions were the winner's, since each case has a range of its own."""
        conditions = case.when if (case := self._case(key)) else ["optimizer.name"] * (key == "optimizer.lr")
        own = self._winner.params
        alike = (t for t in self._stored.trials if all(t.params.get(other) == own.get(other) for other in conditions))
        return distinct(trial.params[key] for trial in alike if trial.params.get(key) is not None)

    def _case(self, key: str) -> Dimension | None:
        active = spec.space.active(self._winner.params) if (spec := self._commands.spec) else ()
        return next((case for case in active if case.key == key), None)

    def _no_better_than_base(self) -> Advice | None:
        winner, name, sign = self._winner, self._objective.name, self._sign
        if self._objective.measures_the_plan or name == "retain_loss":
            name, sign = loss_metric(self._stored.objectives), -1
        own, base = winner.metrics.get(name), winner.metrics.get(f"base_{name}")
        base, rival = (0.5, "chance") if name == "preference_accuracy" else (base, "the base model")
        complete = (trial.metrics.get(name) for setting in self._settings for trial in setting)
        if (
            own is None
            or base is None
            or any(v is not None and sign * (v - base) > _NO_GAIN * abs(base) for v in complete)
        ):
            return None
        harmed = winner.metrics.get("eval_loss", 0) > (1 + _NO_GAIN) * winner.metrics.get("base_eval_loss", math.inf)
        rates = self._tried("optimizer.lr") or [winner.config.optimizer.lr]
        rate = _scaled(min(rates), 0.1) if harmed else _scaled(max(rates), 10)
        return Advice(
            f"Nothing beat {rival}: the winner's {name} is {figure(name, own)}, against {figure(name, base)}. Check "
            f"that the training and held-out data are alike, and try a {'lower' if harmed else 'higher'} optimizer.lr:",
            self._commands.replay([winner], {"optimizer.lr": rate}),
        )

    def _at_an_edge(self, key: str) -> Advice | None:
        value, tried, case = self._winner.params[key], self._tried(key), self._case(key)
        if not value or len(tried) < (2 if key == "optimizer.lr" else 3) or min(tried) < value < max(tried):
            return None
        high = value == max(tried)
        factor = _FACTORS[key] ** (1 if high else -1)
        if (beyond := _scaled(value, factor)) == value or (key == "adapter.dropout" and beyond >= 1):
            return None
        side = f"The winner has the {'highest' if high else 'lowest'} {key} that was tried, {short(value)}"
        if case and (wider := _widened(case, value, factor)) and (spec := self._commands.spec):
            cases = [wider if one is case else one for one in spec.space.cases(key)]
            if command := self._commands.extend({f"space.{key}": written(cases)}, _MORE_TRIALS):
                return Advice(f"{side}, at the edge of its range. The best may lie beyond. Widen it:", command)
        if case and (command := self._commands.extend({}, _MORE_TRIALS)) and not wider:
            return Advice(f"{side}, though its range goes further. Search on:", command)
        command = self._commands.replay([self._winner], {key: beyond})
        return Advice(f"{side}. The best may lie beyond that edge. Try {short(beyond)}:", command)

    def _length(self) -> Advice | None:
        winner, train = self._winner, self._winner.config.train
        name = followed(self._stored.objectives, [train.loss])
        best, steps = int(winner.metrics.get("best_step", 0)), int(winner.metrics.get("steps", 0))
        curve = dict(self._stored.curve(winner, name))
        if best not in curve or steps not in curve:
            return None
        sign, halfway = -1 if name in _LOSSES else 1, max((step for step in curve if 2 * step <= steps), default=0)
        if best == steps and halfway and sign * (curve[steps] - curve[halfway]) > _A_TREND * curve[halfway]:
            longer = {"train.steps": 2 * train.steps} if train.steps else {"train.epochs": 2 * (train.epochs or 1)}
            return Advice(
                f"The winner was still improving when it ended: {name} went from {figure(name, curve[halfway])} at "
                f"step {halfway} to {figure(name, curve[steps])} at step {steps}. Train twice as long:",
                self._commands.another("longer", longer) or self._commands.replay([winner], longer),
            )
        if best <= steps / 2 + 0.5 and sign * (curve[best] - curve[steps]) > _A_TREND * curve[best]:
            shorter = {"train.steps": best}
            return Advice(
                f"The winner overfitted early: {name} was {figure(name, curve[best])} at step {best}, where its "
                f"adapter is from, and {figure(name, curve[steps])} at step {steps}. Add data, or train for less:",
                self._commands.another("shorter", shorter) or self._commands.replay([winner], shorter),
            )
        return None

    def _no_difference(self, key: str) -> Advice | None:
        """Every value that was tried, or every part of a range, led to a result as good as the winner's."""
        name, winner = self._objective.name, self._winner
        level = levels({trial.number: trial.params[key] for trial in self._stored.trials if key in trial.params})
        bests: dict[int, float] = {}
        for setting in (setting for setting in self._settings if setting[0].number in level):
            bests.setdefault(level[setting[0].number], _mean(setting, name))
        if len(bests) < 2 or bests.keys() != set(level.values()):
            return None
        score, spread = _mean(self._settings[0], name), max(bests.values()) - min(bests.values())
        gain = abs(score - winner.metrics.get(f"base_{name}", math.inf))
        if not spread <= min(_NO_DIFFERENCE * abs(score), gain / 10):
            return None
        values = self._tried(key)
        value = min(values) if key in ("adapter.rank", "train.steps", "train.epochs") else winner.params[key]
        text = f"{key} made no difference: across its values, the best {name} differs by only {spread:.2g}."
        goes_on = (spec := self._commands.spec) and spec.space.size is None and len(winner.params.keys() - {"seed"}) > 1
        if goes_on and (command := self._commands.extend({key: value}, _MORE_TRIALS)):
            return Advice(f"{text} Fix it at {short(value)}, and spend further trials on the rest:", command)
        chosen = next((s[0] for s in self._settings if s[0].params.get(key) == value), winner)
        return self._commands.take(chosen, f"{text} Trial {chosen.number} will do")


def _mean(setting: Sequence[Trial], name: str) -> float:
    return fmean(trial.metrics.get(name, math.nan) for trial in setting)


def _widened(case: Dimension, value: Any, factor: float) -> Dimension | None:
    """None if the value is not at that end of the range."""
    ends = [end for end in case.ends if end is not None]
    end = max(ends) if factor > 1 else min(ends)
    if case.choices is not None:
        if value != end:
            return None
        further = distinct(_scaled(value, factor**power) for power in (1, 2))
        return replace(case, choices=(*case.choices, *further))
    place = math.log if case.log else float
    beyond_it = value > end if factor > 1 else value < end
    if not beyond_it and abs(place(value) - place(end)) > _EDGE_SHARE * (place(case.high) - place(case.low)):
        return None
    if factor > 1:
        return replace(case, high=_scaled(max(end, value), factor**2))
    low = _scaled(min(end, value), factor**2)
    if case.step:  # the old points stay on its steps
        low = case.value_at(-int((case.low - low) // case.step))
    return replace(case, low=low) if low < case.low else None
