"""Whether a sweep's data suits its losses, and what each of them would leave out."""

from collections import Counter
from collections.abc import Iterator

from engine.config import TAKES, Takes
from engine.data.conversation import read_conversations
from engine.data.split import PreparedData
from engine.errors import InputError
from engine.facts import Lengths
from orchestrator.spec.schema import Spec, followed

_PAIRS = "rows with `chosen` and `rejected`"
_THUMBS = "answers with a `label` of true or false"


def counted_for(spec: Spec) -> Takes:
    """The examples that the sweep's notices count: those of its most inclusive loss."""
    return max((TAKES[loss] for loss in spec.losses), key=("pairs", "good", "all").index)


def _needing_pairs(spec: Spec) -> str:
    return ", ".join(loss for loss in spec.losses if TAKES[loss] == "pairs")


def _kinds(data: PreparedData) -> tuple[int, int, int]:
    """The good answers, the bad ones and the pairs that are trained on."""
    kinds = Counter(data.train_kinds)
    if kinds.total() > data.train_count:
        sample = read_conversations(data.train, keep_bad=True)
        kinds = Counter("pair" if found.rejected else "bad" if found.bad else "good" for found in sample)
    return kinds["good"], kinds["bad"], kinds["pair"]


def refuse_unfit_training(spec: Spec, data: PreparedData) -> None:
    good, bad, pairs = _kinds(data)
    is_sample = data.train_count < sum(data.train_kinds.values())
    where = f"the sample of {data.train_count:,} (data.max_train_examples)" if is_sample else "data.train"
    if (losses := _needing_pairs(spec)) and not pairs:
        advice = f"It has {_THUMBS}: set train.loss: kto" if bad else "Give it some, or set train.loss: sft"
        raise InputError(f"train.loss: {losses} needs {_PAIRS}, and {where} has none. {advice}")
    if not good + pairs:
        raise InputError(f"every answer in {where} is marked bad, so there is nothing to prefer to them")
    if "kto" in spec.losses and not bad + pairs:
        raise InputError(
            f"train.loss: kto needs bad answers beside the good ones, and {where} has none. Give it {_THUMBS}, "
            f"or {_PAIRS}; or set train.loss: sft"
        )


def refuse_unfit_held_out(spec: Spec, held_out: Lengths, cutoff: int) -> None:
    named = (objective.name for objective in spec.search.objectives)
    if "preference_accuracy" not in (followed(spec.search.objectives, spec.losses), *named):
        return
    rows = zip(held_out.bad, held_out.rejected, held_out.floors, strict=False)
    if not any((bad or rejected) and floor <= cutoff for bad, rejected, floor in rows):
        raise InputError(
            f"preference_accuracy needs held-out {_PAIRS}, or {_THUMBS}, and no held-out example has a rejected or "
            f"bad answer within {cutoff:,} tokens. Give data.eval such a file or a larger share, or set "
            "search.objective: eval_loss"
        )


def notices(spec: Spec, data: PreparedData) -> Iterator[str]:
    if (losses := _needing_pairs(spec)) and (unpaired := sum(_kinds(data)[:2])):
        yield f"train.loss: {losses} skips {unpaired:,} training examples that are not pairs"
