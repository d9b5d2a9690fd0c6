"""A sweep over `data.prompt` and `data.system`: its wordings, and what makes them fair to rank together."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

from engine.data.conversation import read_conversations
from engine.data.wording import WORDING_KEYS, Wording
from engine.errors import InputError
from engine.protocol import DataFile, Inspected
from orchestrator.spec.schema import Spec
from orchestrator.store.identity import incomparable
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import SweepInfo
from orchestrator.store.store import Store

# Each is read and tokenized before the first trial, and has its digest in a tag of the MLflow experiment.
MOST_WORDINGS = 40
_ROOM_FOR_A_PREFIX = 128


def wordings_of(spec: Spec, earlier: SweepInfo | None, store: Store | None) -> list[Wording]:
    """Return every wording that a trial can have or has had. The sweep's data is known by the first, which stays."""
    swept = {*spec.space.keys, *(key for entry in spec.search.start_with for key in entry)}
    values = []
    for key in WORDING_KEYS:
        own = spec.space.extremes(key) if spec.space.settings else [spec.flat()[key]]
        if earlier and (key in swept or key in earlier.swept):
            own = [earlier.settings[key], *own]
        values.append(own)
    wordings = [Wording(*pair) for pair in product(*values)]
    if earlier and store and earlier.reworded_digests:
        wordings += [Wording.of(trial.config.data) for trial in read_trials(store, earlier.name)]
    wordings = list(dict.fromkeys(wordings))
    if len(wordings) > MOST_WORDINGS:
        raise InputError(
            f"space: data.prompt and data.system give {len(wordings)} wordings together, and the limit is "
            f"{MOST_WORDINGS}. Sweep fewer of them at a time"
        )
    return wordings


def whole_cutoff(inspected: Sequence[Inspected]) -> int:
    """Return the length of the longest held-out example, or 0 if some model has no room for it."""
    longest = max((max(one.held_out.lengths, default=0) for one in inspected if one.held_out), default=0)
    if any(one.facts.positions and one.facts.positions < longest + _ROOM_FOR_A_PREFIX for one in inspected):
        return 0
    return longest


def refuse_other_examples(
    found: Mapping[Wording, tuple[DataFile | None, Mapping[str, Inspected]]], earlier: SweepInfo | None
) -> None:
    """Refuse wordings that are not scored on the same answers. `found` has each one's held-out file and models."""
    first, *others = found
    for other in others:
        if _scored(*found[other]) == _scored(*found[first]):
            continue
        if earlier and not earlier.split_wordings:
            raise incomparable(
                earlier, [f"an earlier release split its data by the wording, so {other} has other rows"]
            )
        raise InputError(
            f"space: {other} would not be scored on the same held-out answers as {first}. If examples are cut or "
            "skipped, raise data.eval_cutoff_len. Otherwise name a file in data.eval"
        )


def _scored(held_out: DataFile | None, models: Mapping[str, Inspected]) -> object:
    conversations = read_conversations(Path(held_out.path), keep_bad=True) if held_out else ()
    answers = [[one.messages[at] for at in one.answers] for one in conversations]
    return answers, [one.held_out_counts and one.held_out_counts.examples for one in models.values()]
