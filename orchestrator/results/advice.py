"""Advice that follows from the winner's curve and its place in the space."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from engine.units import counted
from orchestrator.metrics.table import METRICS, format_score
from orchestrator.results.commands import Advice, Commands
from orchestrator.results.effects import (
    curve_ending,
    halfway,
    improves_toward_winner,
    learning_rate_to_try,
    makes_no_difference,
)
from orchestrator.results.evidence import Evidence
from orchestrator.results.ranking import ranked_seed_groups
from orchestrator.results.significance import Lead, Standings, curve_margin
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.dimensions import written
from orchestrator.spec.hyperparameters import hyperparameter_of
from orchestrator.spec.objectives import checkpoint_metric, loss_metric, monitor_metric
from orchestrator.spec.space import Dimension, among, distinct
from orchestrator.spec.writing import short
from orchestrator.store.journal import metric_key
from orchestrator.store.records import Trial

# The settings for which more, or less, may be better, and how far one step beyond a range goes.
_FACTORS = dict.fromkeys(("learning_rate", "optimizer.weight_decay", "optimizer.loraplus_ratio", "train.beta"), 3)
_FACTORS |= dict.fromkeys(("lora_rank", "lora_alpha", "adapter.alpha_ratio", "adapter.prefix_len"), 2)
_FACTORS |= dict.fromkeys(("adapter.dropout", "train.steps", "train.epochs", "train.batch_size"), 2)
_EDGE_SHARE = 0.1
_MORE_TRIALS = 6
_MANY_CUT_OFF = 0.1


def _factor(key: str) -> int | None:
    return _FACTORS.get(hyperparameter_of(key) or key)


def _scaled(value: Any, factor: float) -> Any:
    if isinstance(value, int):
        return max(1, round(value * factor))
    return float(f"{value * factor:.3g}")


class Adviser:
    def __init__(self, stored: StoredSweep, commands: Commands, leads: Sequence[Lead] = ()) -> None:
        self._stored = stored
        self._commands = commands
        self._groups = ranked_seed_groups(stored.trials, stored.objectives)
        self._winner = stored.winner()
        self._objective = stored.objectives[0]
        self._standings = Standings(self._winner, self._objective.name, leads)

    def advice(self) -> Iterator[Advice]:
        cut_off = self._cut_off()
        if cut_off:
            yield cut_off
            if cut_off.purpose == "repair":
                return  # the scores say too little for any other advice
        useless = self._no_better_than_base()
        if useless:
            yield useless
            return
        keys = [key for key in self._winner.params if key != "seed"]
        idle = {key: found for key in keys if (found := self._no_difference(key))}
        if not self._objective.metric.is_resource:
            yield from filter(None, (self._at_an_edge(key) for key in keys if key not in idle))
        yield from filter(None, [self._length(), *idle.values()])

    def _alike(self, key: str) -> list[Trial]:
        """Return the trials that ran under the winner's conditions, since each case has its own range."""
        case = self._case(key)
        conditions = list(case.when) if case else []
        if not case and key == self._winner.key_of("learning_rate"):
            conditions = ["optimizer.name"]
        own = self._winner.params
        return [t for t in self._stored.trials if all(t.params.get(other) == own.get(other) for other in conditions)]

    def _tried(self, key: str) -> list[Any]:
        return distinct(trial.params[key] for trial in self._alike(key) if trial.params.get(key) is not None)

    def _case(self, key: str) -> Dimension | None:
        spec = self._commands.spec
        active = spec.space.active(self._winner.params) if spec else ()
        return next((case for case in active if case.key == key), None)

    def _cut_off(self) -> Advice | None:
        winner = self._winner
        count = int(winner.metrics.get("unended_answers", 0))
        if not count or not self._objective.metric.is_generated:
            return None
        limit = winner.config.generation.limit
        is_many = count > _MANY_CUT_OFF * (winner.config.generation.examples or 0)
        return Advice(
            "repair" if is_many else "optional",
            f"{counted(count, 'answer')} of the winner's reached generation.max_new_tokens ({limit:,}), and so ended "
            "early. Unless they only repeat themselves, raise it, and rank the adapters again with no training:",
            self._commands.evaluate(len(self._groups), {"generation.max_new_tokens": 2 * limit}),
        )

    def _no_better_than_base(self) -> Advice | None:
        winner = self._winner
        metric = self._objective.metric
        if metric.source in ("resource", "retain"):  # these are best when nothing is learned
            metric = METRICS[loss_metric(self._stored.objectives)]
        name = metric.name
        own = winner.metrics.get(name)
        base = metric.baseline(winner.metrics)
        if own is None or base is None:
            return None
        scores = (trial.metrics[name] for group in self._groups for trial in group if name in trial.metrics)
        if any(metric.beats(score, base) for score in (own, *scores)):
            return None
        rival = "the base model" if metric.chance is None else "chance"
        text = (
            f"Nothing beat {rival}: the winner's {name} is {format_score(name, own)}, against "
            f"{format_score(name, base)}. Check that the training and held-out data are alike"
        )
        key = winner.key_of("learning_rate")
        trials = self._alike(key) if key else []
        rate = learning_rate_to_try(trials, metric, base)
        if not key or not rate:
            return Advice("no_gain", f"{text}.")
        tried = [trial.learning_rate for trial in trials if trial.learning_rate]
        if rate < min(tried):
            change = f"a lower {key}"
        elif rate > max(tried):
            change = f"a higher {key}"
        else:
            change = f"a value of {key} between those that were tried"
        return Advice("no_gain", f"{text}, and try {change}:", self._commands.replay([winner], {key: _scaled(rate, 1)}))

    def _at_an_edge(self, key: str) -> Advice | None:
        value = self._winner.params[key]
        tried = self._tried(key)
        case = self._case(key)
        step = _factor(key)
        if (
            not step
            or not value
            or any(type(one) not in (int, float) for one in tried)
            or len(tried) < (2 if key == self._winner.key_of("learning_rate") else 3)
            or min(tried) < value < max(tried)
            or not improves_toward_winner(self._standings, self._alike(key), self._stored.objectives, key)
        ):
            return None
        high = value == max(tried)
        factor = step ** (1 if high else -1)
        beyond = _scaled(value, factor)
        if beyond == value or (key == "adapter.dropout" and beyond >= 1):
            return None
        side = f"The winner has the {'highest' if high else 'lowest'} {key} that was tried, {short(value)}"
        wider = _widened(case, value, factor) if case else None
        if case and wider:
            command = self._commands.extend(self._widening(case, wider, value), _MORE_TRIALS)
            if command:
                text = f"{side}, at the edge of its range. The best may lie beyond. Widen it:"
                return Advice("widen", text, command)
        elif case:
            command = self._commands.extend({}, _MORE_TRIALS)
            if command:
                return Advice("widen", f"{side}, though its range goes further. Search on:", command)
        command = self._commands.replay([self._winner], {key: beyond})
        return Advice("widen", f"{side}. The best may lie beyond that edge. Try {short(beyond)}:", command)

    def _widening(self, case: Dimension, wider: Dimension, best: Any) -> dict[str, Any]:
        """Return the changes to the space that put `wider` in the place of `case`.

        New values get the conditional settings that the winner's value has, and choices that always failed go.
        """
        spec = self._commands.spec
        assert spec
        added = [value for value in wider.choices or () if not case.contains(value)]
        named = {key for dimension in spec.space.dimensions for key in dimension.when}
        changes = {}
        for key in spec.space.keys:
            before = spec.space.cases(key)
            after = [_covering(wider if one is case else one, case.key, best, added) for one in before]
            if key not in named and key != "seed":
                after = [self._without_failures(one) for one in after]
            if after != before:
                changes[f"space.{key}"] = written(after)
        return changes

    def _without_failures(self, case: Dimension) -> Dimension:
        def always_failed(value: Any) -> bool:
            had_it = [trial for trial in self._stored.trials if among(trial.params.get(case.key), [value])]
            failed = [trial for trial in had_it if trial.failure]
            # One failure may be another setting's fault, unless this is the only one that varies.
            is_enough = len(failed) > 1 or (len(failed) == 1 and len(failed[0].params) == 1)
            return is_enough and len(failed) == len(had_it)

        kept = tuple(value for value in case.choices or () if not always_failed(value))
        return replace(case, choices=kept) if kept else case

    def _length(self) -> Advice | None:
        winner = self._winner
        if not winner.config.has_effect("train.steps"):  # a program has its own name for its length
            return None
        train = self._winner.config.train
        metric = (
            checkpoint_metric(self._stored.objectives) or METRICS[monitor_metric(self._stored.objectives, [train.loss])]
        )
        name = metric.name
        best = int(winner.metrics.get("best_step", 0))
        steps = int(winner.metrics.get("steps", 0))
        curve = {step: value for step, value in self._stored.curve(winner, metric_key(name)) if step <= steps}
        if best not in curve or steps not in curve:
            return None
        ending = curve_ending(curve, best, metric, lambda: self._curve_margin(name))
        shown = {step: format_score(name, value) for step, value in curve.items()}
        if ending == "improving":
            middle = halfway(curve)
            longer: dict[str, float]
            if train.steps:
                longer = {"train.steps": 2 * train.steps}
            else:
                longer = {"train.epochs": 2 * (train.epochs or 1)}
            return Advice(
                "train_longer",
                f"The winner was still improving when it ended: {name} went from {shown[middle]} at "
                f"step {middle} to {shown[steps]} at step {steps}. Train twice as long:",
                self._commands.another("longer", longer) or self._commands.replay([winner], longer),
            )
        if ending == "overfitted":
            shorter = {"train.steps": best}
            return Advice(
                "optional",
                f"The winner overfitted early: {name} was {shown[best]} at step {best}, where its "
                f"adapter is from, and {shown[steps]} at step {steps}. Add data, or train for less:",
                self._commands.another("shorter", shorter) or self._commands.replay([winner], shorter),
            )
        return None

    def _curve_margin(self, name: str) -> float:
        if name != self._objective.name:  # only the first objective's examples are tested
            return math.inf
        return curve_margin(Evidence(self._stored).winner().runs[0], self._objective)

    def _no_difference(self, key: str) -> Advice | None:
        winner = self._winner
        if not makes_no_difference(self._standings, self._stored.trials, self._stored.objectives, key):
            return None
        values = self._tried(key)
        if key in (winner.key_of("lora_rank"), "train.steps", "train.epochs"):
            value = min(values)
        else:
            value = winner.params[key]
        text = f"{key} made no difference: with the winner's other settings, each of its values does about as well."
        spec = self._commands.spec
        goes_on = spec and spec.space.size is None and len(winner.params.keys() - {"seed"}) > 1
        if goes_on:
            command = self._commands.extend({key: value}, _MORE_TRIALS)
            if command:
                text = f"{text} Fix it at {short(value)}, and spend further trials on the rest:"
                return Advice("optional", text, command)
        return Advice("optional", text)


def _covering(case: Dimension, key: str, value: Any, added: Sequence[Any]) -> Dimension:
    """Return the case so that it also applies to the `added` values of `key`, if it applies to `value`."""
    if not among(value, case.when.get(key, ())):
        return case
    return replace(case, when=case.when | {key: [*case.when[key], *added]})


def _widened(case: Dimension, value: Any, factor: float) -> Dimension | None:
    """Return the wider range, or None if the value is not at that end of the range."""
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
