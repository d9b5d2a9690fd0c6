"""A Trainer's held-out examples as the program itself tokenized them, so that no prompt format need be known."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, Iterator  # noqa: UP035  (it runs on Python 3.8)

IGNORED_LABEL = -100
MOST_EXAMPLES = 512
_NOT_TEXT = ("pixel", "image", "video", "audio", "input_features", "input_values")
# A template may close an answer with a line break after its end-of-turn token.
_CLOSING_TOKENS = 3


class UnscorableError(Exception):
    """Its text completes the sentence "finesweep cannot score the held-out examples, since ..."."""


@dataclass
class Example:
    tokens: list[int]
    labels: list[int]
    """One for each token. For an encoder-decoder model they are the answer, and for a classifier its one class."""
    row: dict[str, Any]
    """The plain columns that the program has left in its record."""


@dataclass
class Question:
    example: int
    prompt: list[int]
    reference: list[int]


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _task_of(trainer: Any) -> str:
    model = trainer.model
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    has_shards = any(type(weight.data).__name__ == "DTensor" for weight in model.parameters())
    if trainer.is_fsdp_enabled or getattr(plugin, "zero_stage", 0) == 3 or has_shards:
        raise UnscorableError("the model is sharded over several processes")
    if getattr(model, "can_generate", bool)():
        return "seq2seq" if getattr(model.config, "is_encoder_decoder", False) else "causal"
    if any(type(module).__name__.endswith("ForSequenceClassification") for module in model.modules()):
        return "classes"
    raise UnscorableError("the model neither generates text nor classifies it")


def _collated(trainer: Any, held_out: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each record with the batch that it makes alone. The Trainer's own loader would be split over the ranks."""
    collator = getattr(trainer, "eval_data_collator", None) or trainer.data_collator
    collator = trainer._get_collator_with_removed_columns(collator, description="evaluation")
    sets = list(held_out.values()) if isinstance(held_out, dict) else [held_out]
    for records in sets:
        if not (hasattr(records, "__len__") and hasattr(records, "__getitem__")):
            raise UnscorableError("they are a stream")
        for at in range(min(len(records), MOST_EXAMPLES // len(sets))):
            yield records[at], collator([records[at]])


def _unpacked(batch: Any) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the sequences of a row, without padding. Each starts its positions anew, or has its own mask value."""
    tokens = batch["input_ids"][0].tolist()
    labels = batch["labels"][0].tolist()
    mask = batch.get("attention_mask")
    segments = mask[0].tolist() if mask is not None and mask.dim() == 2 else [1] * len(tokens)
    positions = batch.get("position_ids")
    positions = range(len(tokens)) if positions is None else positions.reshape(-1, len(tokens))[0].tolist()
    starts = [at for at in range(len(tokens)) if not at or positions[at] == 0 or segments[at] != segments[at - 1]]
    for start, end in zip(starts, [*starts[1:], len(tokens)]):  # noqa: B905
        if segments[start]:
            yield tokens[start:end], [IGNORED_LABEL, *labels[start + 1 : end]]


def _examples_in(record: Any, batch: Any, task: str) -> list[Example]:
    if not hasattr(batch, "keys") or not {"input_ids", "labels"} <= set(batch.keys()):
        raise UnscorableError("their batches have no input_ids and labels, as in training on preferences or rewards")
    if any(name.startswith(_NOT_TEXT) and value is not None for name, value in batch.items()):
        raise UnscorableError("they hold images or sound")
    columns = record.items() if hasattr(record, "items") else ()
    row = {name: value for name, value in columns if isinstance(value, (str, int, float))}
    if task == "causal":
        sequences = list(_unpacked(batch))
        return [Example(tokens, labels, row if len(sequences) == 1 else {}) for tokens, labels in sequences]
    tokens = batch["input_ids"][0]
    if batch.get("attention_mask") is not None:
        tokens = tokens[batch["attention_mask"][0].bool()]
    labels = batch["labels"].reshape(-1)
    if task == "classes" and (len(labels) > 1 or labels.is_floating_point()):
        raise UnscorableError("they have no single class each")
    return [Example(tokens.tolist(), [label for label in labels.tolist() if label != IGNORED_LABEL], row)]


class HeldOut:
    def __init__(self, trainer: Any, held_out: Any) -> None:
        if held_out is None:
            raise UnscorableError("the Trainer has no eval_dataset")
        self.task = _task_of(trainer)
        found = (one for pair in _collated(trainer, held_out) for one in _examples_in(*pair, self.task))
        scored = [one for one in found if any(label != IGNORED_LABEL for label in one.labels)]
        if not scored:
            raise UnscorableError("none of their tokens has a label")
        # Trials line up row by row, however each one shuffles.
        self.examples = sorted(scored, key=lambda one: _digest([one.tokens, one.labels]))[:MOST_EXAMPLES]
        self.digest = _digest([[one.tokens, one.labels] for one in self.examples])
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        self.tokenizer: Any = getattr(processor, "tokenizer", processor)
        self.questions = [question for at in range(len(self.examples)) for question in self._questions_of(at)]

    def _questions_of(self, number: int) -> Iterator[Question]:
        """Yield a question for each run of trained tokens. An example that is trained from its start has none."""
        example = self.examples[number]
        if self.task == "seq2seq":
            yield Question(number, example.tokens, example.labels)
        if self.task != "causal" or example.labels[1] != IGNORED_LABEL:
            return
        is_trained = [label != IGNORED_LABEL for label in [*example.labels, IGNORED_LABEL]]
        for start in range(1, len(example.tokens)):
            if is_trained[start] and not is_trained[start - 1]:
                yield Question(number, example.tokens[:start], example.tokens[start : is_trained.index(False, start)])

    @property
    def why_no_answers(self) -> str | None:
        if self.task == "classes":
            return "the model is a classifier, which generates nothing"
        if not self.questions:
            return (
                "they have no answer part: the program trains on every token. Have it train on the answers alone, as "
                "with `completion_only_loss`, `assistant_only_loss` or `train_on_inputs: false`"
            )
        if not hasattr(self.tokenizer, "decode"):
            return "the Trainer was given no tokenizer. Pass it as `processing_class`"
        return None

    def groups(self) -> list[str]:
        """Return a group for each example. Examples with the same first prompt share one."""
        prompts = {question.example: question.prompt for question in reversed(self.questions)}
        keys = [tuple(prompts.get(at, one.tokens)) for at, one in enumerate(self.examples)]
        numbers = {key: str(number) for number, key in enumerate(dict.fromkeys(keys))}
        return [numbers[key] for key in keys]

    def special_tokens(self) -> dict[int, str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return {number: token.content for number, token in added.items() if token.special}

    def stop_tokens(self, model: Any) -> list[int]:
        """Return the model's EOS tokens, and the special token that ends most of the program's answers."""
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        stops = {self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
        special = self.special_tokens()
        endings = [question.reference[-_CLOSING_TOKENS:] for question in self.questions]
        lasts = [next((token for token in reversed(ending) if token in special), None) for ending in endings]
        stops |= {token for token in set(lasts) if 2 * lasts.count(token) > len(lasts)}
        return sorted(stops - {None})
