"""One model's loss and answers for each row. What its sweep or an earlier comparison scored is not scored again."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from engine.config import TrialConfig
from engine.data import code_digest
from engine.data.conversation import Conversation, read_conversations
from engine.errors import FinesweepError
from engine.files import file_digest, write_whole
from engine.protocol import Answer, Value
from engine.scores import ExampleScores
from orchestrator.evaluation.assessment import AnyModel
from orchestrator.evaluation.samples import Sample
from orchestrator.inference.candidates import ADAPTER_WEIGHTS, adapter_settings
from orchestrator.results.held_out import held_out_file
from orchestrator.results.stored import StoredSweep
from orchestrator.store.identity import content_of
from orchestrator.store.records import Trial
from orchestrator.store.store import FORMAT


class RowResult(Value):
    """One row's scores and answers. None means not worked out yet. A row too long for the model has empty lists."""

    scores: ExampleScores | None = None
    answers: list[Answer] | None = None


Results = dict[str, RowResult]
"""Results by each conversation's `key_of`."""
_RESULTS = TypeAdapter(Results)
_OF_EACH_EXAMPLE = ("conversations", "nats", "tokens", "sizes", "rewards")


def key_of(conversation: Conversation) -> str:
    return hashlib.sha256(conversation.to_json().encode()).hexdigest()[:24]


def by_row(file: Path, scores: ExampleScores | None, answers: Sequence[Answer], answered_all: bool) -> Results:
    """Divide a worker's results for a file among its rows. Unless `answered_all`, only the first few were answered."""
    conversations = list(read_conversations(file, keep_bad=True))
    good = [one for one in conversations if not one.bad]
    bad = [one for one in conversations if one.bad]
    numbered = [*enumerate(good), *((-1 - at, one) for at, one in enumerate(bad))]
    examples: dict[int, list[int]] = {}
    for at, number in enumerate(scores.conversations if scores else ()):
        examples.setdefault(number, []).append(at)
    answers_of: dict[int | None, list[Answer]] = {}
    for answer in answers:
        answers_of.setdefault(answer.conversation, []).append(answer)
    results = {}
    for number, conversation in numbered:
        own = _some_of(scores, examples.get(number, [])) if scores else None
        is_settled = answered_all or number < 0 or (own is not None and not own.nats)
        results[key_of(conversation)] = RowResult(
            scores=own, answers=answers_of.get(number, [] if is_settled else None)
        )
    return results


def _some_of(scores: ExampleScores, places: Sequence[int]) -> ExampleScores:
    lists = {name: getattr(scores, name) for name in _OF_EACH_EXAMPLE}
    return ExampleScores(**{name: [values[at] for at in places] if values else [] for name, values in lists.items()})


def joined(rows: Sequence[ExampleScores]) -> ExampleScores:
    """Return the scores of several rows as one file's, with the place of its row as each example's conversation."""
    has_rewards = any(row.rewards for row in rows)
    return ExampleScores(
        conversations=[at for at, row in enumerate(rows) for _ in row.nats],
        nats=[value for row in rows for value in row.nats],
        tokens=[value for row in rows for value in row.tokens],
        sizes=[value for row in rows for value in row.sizes],
        rewards=[pair for row in rows if has_rewards for pair in row.rewards or [(None, None)] * len(row.nats)],
    )


def merged(known: Results, more: Results) -> Results:
    """Return `known`, with whatever it lacks taken from `more`."""
    results = dict(known)
    for key, new in more.items():
        old = known.get(key, RowResult())
        results[key] = RowResult(
            scores=old.scores or new.scores, answers=new.answers if old.answers is None else old.answers
        )
    return results


def from_the_sweep(stored: StoredSweep, trial: Trial, sample: Sample) -> Results:
    """Return what the trial's sweep found on its held-out data, and on `data.test` if that is this sample."""
    results: Results = {}
    if stored.made_in_format != FORMAT:  # another release may have made other tokens of a row
        return results
    with suppress(FinesweepError):  # a server's files may be out of reach
        file = held_out_file(stored, trial)
        if file:
            results = by_row(file, stored.row_scores(trial).held_out, stored.answers(trial), answered_all=False)
        right = sample.right_answers(())
        for found in stored.eval_results(trial):
            if found.kind == "test" and found.data_digest == sample.file.digest and len(found.answers) == len(right):
                answers = [
                    question.model_copy(update={"reference": given.reference, "answer": given.answer})
                    for question, given in zip(right, found.answers, strict=True)
                ]
                results = merged(results, by_row(Path(sample.file.path), None, answers, answered_all=True))
    return results


class ResultCache:
    """What one model has been found to do, in the store's cache. It goes by content, so a copy shares it."""

    def __init__(self, model: AnyModel, preferences: bool, fits_limit: bool, folder: Path) -> None:
        facts = [*_identity(model.config, model.adapter), preferences, fits_limit]
        self._path = folder / f"rows-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]}.json"

    def read(self) -> Results:
        try:
            return _RESULTS.validate_json(self._path.read_bytes())
        except (OSError, ValidationError):
            return {}

    def write(self, results: Mapping[str, RowResult]) -> None:
        with suppress(OSError):  # the comparison is worth showing all the same
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, _RESULTS.dump_json(dict(results)).decode())


def _identity(config: TrialConfig, adapter: Path | None) -> Iterator[object]:
    yield from (code_digest(), FORMAT, version("transformers"), version("peft"))
    yield content_of(config.model.name)
    yield config.model.model_dump(mode="json", exclude={"name", "trust_remote_code"})
    yield config.adapter.train_tokens, content_of(config.adapter.init_from)
    yield config.generation.limit, config.data.eval_cutoff
    if adapter:
        yield [file_digest(adapter / name) for name in ADAPTER_WEIGHTS if (adapter / name).exists()]
        settings = adapter_settings(adapter.name, adapter)
        for name in sorted(settings.keys() - {"base_model_name_or_path", "revision"}):
            value = settings[name]
            yield name, sorted(value) if name == "target_modules" and isinstance(value, list) else value
