"""How large a first sweep is. The data decides how long a trial has to be, and the machine how many there are."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from engine.data.groups import HELD_OUT_CAP
from orchestrator.init.sample import Sample
from orchestrator.spec.learning_rate import usual_learning_rate

HELD_OUT_SHARE = 0.2
# What a first sweep may take. On a CPU that is ten minutes, less starting up and a margin for a drifting speed.
BUDGET_SECONDS = {"cpu": 510, "mps": 1800, "cuda": 3600}

# A trial has to see this much to learn. The figures are from SmolLM2-135M, and a larger model needs less.
_FEWEST_STEPS = 32
_FEWEST_CLASSIFIED = 320
_EXAMPLES_A_CLASS = 50
_FEWEST_PREFERENCES = 128
_FEWEST_TRAINED_TOKENS = 4000
_MOST_FOR_SHORT_ANSWERS = 256
# Beyond this many epochs, a small file is only learned by heart.
_MOST_EPOCHS = 6
# With time to spare, a trial is this long.
_AMPLE_STEPS = 300
_AMPLE_EPOCHS = 3

# Held-out prompts. A right or wrong answer says less than a score of its parts, and that says less than a loss.
_PROMPTS_FOR_A_SHARE = 100
_PROMPTS_A_CLASS = 3
_PROMPTS_FOR_ANSWERS = 48
_PROMPTS_FOR_A_LOSS = 32
_MOST_ROWS_A_PROMPT = 4

_SHORT_TOKENS = 150
_LONG_TOKENS = 512
# Three trials bracket the learning rate. The third is worth its time only once each is this many times the shortest.
_LONGER_BEFORE_A_THIRD = 1.5
# A search that stops by itself may take this many times what is expected.
_SEARCH_OVERRUN = 1.5
_STEP_GRAIN = 4
_TRAINING_AN_EVALUATION = 5
_MOST_EVALUATIONS = 4
_CONFIRMING_SEEDS = 3
_LEARNING_RATE_SPAN = 5
_RANK = 16
# These losses need a lower learning rate, and beta matters more than the adapter's size.
_PREFERENCE_SPACE = {
    "space.optimizer.lr": {"low": 2e-5, "high": 5e-4, "log": True},
    "space.train.beta": {"low": 0.03, "high": 0.5, "log": True},
}


@dataclass(frozen=True)
class Needs:
    """What the data asks of a sweep, however fast the machine is."""

    batch_size: int
    fewest_steps: int
    """A shorter trial is unlikely to learn the task."""
    ample_steps: int
    held_out: int
    """The fewest examples that show a gain. A small file gives only its `HELD_OUT_SHARE`."""
    prefers: bool


@dataclass(frozen=True)
class Size:
    steps: int
    held_out: int
    trials: int | None = None
    """With None, the search also tries other LoRA ranks, and stops by itself."""
    evaluations: int = _MOST_EVALUATIONS
    confirms: bool = False


@dataclass(frozen=True)
class Cost:
    """In seconds."""

    sweep: float
    training: float
    """The training of one trial."""
    evaluation: float
    """One evaluation, with its answers."""


def needs_of(sample: Sample, *, cutoff: int, loss: str, classes: int, generates: bool, on_cpu: bool) -> Needs:
    """`classes` is the number of answers that the task chooses among, or 0. With `generates`, answers are scored."""
    length = fmean(tokens - sample.shared if tokens <= cutoff else cutoff for tokens in sample.lengths)
    length *= 2 if loss == "dpo" else 1
    if loss != "sft":
        examples = _FEWEST_PREFERENCES
        prompts = _PROMPTS_FOR_A_SHARE
    elif classes:
        examples = max(_FEWEST_CLASSIFIED, _EXAMPLES_A_CLASS * classes)
        prompts = max(_PROMPTS_FOR_A_SHARE, _PROMPTS_A_CLASS * classes)
    else:
        trained = fmean(min(tokens, cutoff) for tokens in sample.trained)
        examples = min(_MOST_FOR_SHORT_ANSWERS, round(_FEWEST_TRAINED_TOKENS / max(1, trained)))
        prompts = _PROMPTS_FOR_ANSWERS if generates else _PROMPTS_FOR_A_LOSS
    if length > 2 * _SHORT_TOKENS and not classes:  # long examples are slow to score, and each says more
        prompts //= 2

    batch_size = _cpu_batch_size(length, loss, classes) if on_cpu else 8
    # Plain text is not cut, but split into several examples.
    lengths = zip(sample.lengths, sample.fixed, strict=True)
    pieces = fmean(math.ceil(tokens / cutoff) if fixed is None else 1 for tokens, fixed in lengths)
    epoch = sample.kinds.total() * pieces * (1 - HELD_OUT_SHARE) / batch_size
    fewest = min(max(_FEWEST_STEPS, examples / batch_size), _MOST_EPOCHS * epoch)
    ample = max(fewest, min(max(_AMPLE_STEPS, 2 * fewest), _AMPLE_EPOCHS * epoch))
    held_out = prompts * min(sample.rows_a_prompt, _MOST_ROWS_A_PROMPT) / pieces
    return Needs(
        batch_size=batch_size,
        fewest_steps=_whole_steps(fewest),
        ample_steps=_whole_steps(ample),
        held_out=min(HELD_OUT_CAP, max(8, round(held_out))),
        prefers=loss != "sft",
    )


def _cpu_batch_size(length: float, loss: str, classes: int) -> int:
    """A CPU gains no speed from a large batch, so the time goes into more steps. A label is a noisy signal, though."""
    if length < _SHORT_TOKENS:
        return 8 if classes else 4
    if classes:
        return 4
    return 2 if length <= _LONG_TOKENS or loss == "kto" else 1


def _whole_steps(steps: float) -> int:
    return _STEP_GRAIN * math.ceil(round(steps / _STEP_GRAIN, 6))


def unmeasured_size(needs: Needs, backend: str) -> Size:
    """Return the size for a model that cannot be timed here."""
    if backend == "cpu":
        return Size(needs.fewest_steps, needs.held_out, trials=3, evaluations=2)
    return Size(needs.ample_steps, HELD_OUT_CAP, confirms=True)


def size_within(needs: Needs, backend: str, cost_of: Callable[[Size], Cost]) -> Size:
    """Return the largest sweep that ends within the budget. If none does, return the smallest one that can learn."""
    budget = BUDGET_SECONDS[backend]
    searching = _with_evaluations(Size(needs.ample_steps, needs.held_out), cost_of)
    room = budget / _SEARCH_OVERRUN
    if cost_of(searching).sweep <= room:
        larger = (size for size in _enlarged(searching, backend) if cost_of(size).sweep <= room)
        return next(larger, searching)

    longer = min(needs.ample_steps, _whole_steps(_LONGER_BEFORE_A_THIRD * needs.fewest_steps))
    for trials, shortest in ((3, longer), (2, needs.fewest_steps), (1, needs.fewest_steps)):
        size = _with_evaluations(Size(shortest, needs.held_out, trials), cost_of)
        cost = cost_of(size)
        if cost.sweep <= budget:
            spare_steps = (budget - cost.sweep) / (trials * cost.training / shortest)
            return replace(size, steps=min(needs.ample_steps, shortest + _STEP_GRAIN * int(spare_steps / _STEP_GRAIN)))
    return size


def _enlarged(size: Size, backend: str) -> Iterator[Size]:
    """Yield what else the time could go into, from the most costly."""
    if backend != "cpu":
        yield replace(size, held_out=HELD_OUT_CAP, confirms=True)
    yield replace(size, held_out=HELD_OUT_CAP)


def _with_evaluations(size: Size, cost_of: Callable[[Size], Cost]) -> Size:
    """Evaluate only so often that most of a trial's time goes into training."""
    cost = cost_of(size)
    affordable = cost.training / (_TRAINING_AN_EVALUATION * cost.evaluation)
    return replace(size, evaluations=next((count for count in (_MOST_EVALUATIONS, 2) if count <= affordable), 1))


def settings_of(size: Size, needs: Needs, width: int) -> dict[str, Any]:
    """Return the spec's keys for this size, with None for those to leave out. `width` is the model's hidden size."""
    settings: dict[str, Any] = {
        "data.max_eval_examples": size.held_out,
        "train.steps": size.steps,
        "train.batch_size": needs.batch_size,
        "train.eval_every": size.steps // size.evaluations,
        "search.confirm": _CONFIRMING_SEEDS if size.confirms else None,
        "search.trials": size.trials,
    }
    if needs.prefers:
        settings |= _PREFERENCE_SPACE
    else:
        usual = usual_learning_rate(width, size.steps)
        low, high = (float(f"{usual * _LEARNING_RATE_SPAN**side:.0e}") for side in (-1, 1))
        settings["space.optimizer.lr"] = {"low": low, "high": high, "log": True}
    if size.trials:
        # So few trials all go to the learning rate. None of those is pruned, so evaluating at the rungs is a waste.
        return settings | {"adapter.rank": _RANK, "space.adapter.rank": None, "search.pruner": "none"}
    ranks = [8, 16, 32] if needs.prefers else [8, 16, 32, 64]
    return settings | {"adapter.rank": None, "space.adapter.rank": ranks, "search.pruner": None}
