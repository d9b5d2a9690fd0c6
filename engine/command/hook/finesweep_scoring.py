"""Scores the live model on each held-out example, and has it answer their prompts. Training notices nothing of it."""

from __future__ import annotations

import math
import sys
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence  # noqa: UP035  (it runs on Python 3.8)

from finesweep_examples import IGNORED_LABEL, Example, HeldOut, Question

_PROBED_EXAMPLES = 2
_ANSWERS_A_BATCH = 32
_PROMPT_TOKENS_A_BATCH = 8192
_FEWEST_NEW_TOKENS = 16
_LONGEST_PROMPT_SHOWN = 20_000


@contextmanager
def _inference(trainer: Any) -> Iterator[None]:
    modules = list(trainer.model.modules())
    modes = [module.training for module in modules]
    for module in modules:
        if hasattr(module, "support_avx512bf16_for_cpu"):  # it would repack its 4-bit weights, and lose its gradient
            module.support_avx512bf16_for_cpu = False
    trainer.model.eval()
    try:
        with sys.modules["torch"].no_grad(), trainer.accelerator.autocast():
            yield
    finally:
        for module, mode in zip(modules, modes):  # noqa: B905
            module.training = mode


def _batches(lengths: Sequence[int], most: int, most_tokens: int = sys.maxsize) -> Iterator[list[int]]:
    """Yield batches of indices, grouped so that the items of a batch have similar lengths."""
    order = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    while order:
        size = max(1, min(most, most_tokens // lengths[order[0]]))
        yield order[:size]
        order = order[size:]


class Scorer:
    def __init__(self, trainer: Any, held_out: Any, beat: Callable[[], None]) -> None:
        self._trainer = trainer
        self._beat = beat
        self.held_out = HeldOut(trainer, held_out)
        self._can_answer = not self.held_out.why_no_answers
        self._stops = self.held_out.stop_tokens(trainer.model) if self._can_answer else []

    def describe(self, with_questions: bool) -> dict[str, Any]:
        """Report what can be scored, after trying a few examples. Their loss also tells two models apart."""
        held_out = self.held_out
        with _inference(self._trainer):
            probe = sum(self._losses(held_out.examples[:_PROBED_EXAMPLES]))
            if with_questions and self._can_answer:
                self._answers(held_out.questions[:1], limit=2)
        found = {"digest": held_out.digest, "probe": probe, "groups": held_out.groups()}
        if not self._can_answer:
            return {**found, "why_no_answers": held_out.why_no_answers}
        questions = [
            {
                "example": one.example,
                "prompt": held_out.tokenizer.decode(one.prompt, skip_special_tokens=True)[-_LONGEST_PROMPT_SHOWN:],
                "reference": self._text(one.reference)[0],
                "row": held_out.examples[one.example].row,
            }
            for one in (held_out.questions if with_questions else ())
        ]
        return {**found, "questions": questions, "special_tokens": list(held_out.special_tokens().values())}

    def score(self, answers: int, max_new_tokens: int | None) -> dict[str, Any]:
        """Return each example's loss, and generate answers for the first `answers` examples."""
        held_out = self.held_out
        questions = [one for one in held_out.questions if one.example < answers and self._can_answer]
        longest = max((len(one.reference) for one in questions), default=0)
        limit = max_new_tokens or max(_FEWEST_NEW_TOKENS, math.ceil(1.25 * longest))
        with _inference(self._trainer):
            nats = self._on_all_ranks(self._losses, held_out.examples)
            replies = self._on_all_ranks(lambda own: self._answers(own, limit), questions)
        labels = [[label for label in one.labels if label != IGNORED_LABEL] for one in held_out.examples]
        return {"nats": nats, "tokens": [len(one) for one in labels], "replies": replies}

    def _on_all_ranks(self, work: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
        """Share the items among the ranks, and gather the results in order.

        A rank that fails still joins the gather, or the others would wait for it forever.
        """
        args = self._trainer.args
        if args.world_size == 1:
            return work(items)
        own: Any
        try:
            own = work(items[args.process_index :: args.world_size])
        except Exception as error:
            own = repr(error)
        shares: list[Any] = [None] * args.world_size
        sys.modules["torch"].distributed.all_gather_object(shares, own)
        for share in shares:
            if isinstance(share, str):
                raise RuntimeError(share)
        return [shares[at % args.world_size][at // args.world_size] for at in range(len(items))]

    def _padded(self, rows: Sequence[list[int]], filler: int, on_left: bool = False) -> Any:
        width = max(map(len, rows))
        if on_left:
            padded = [[filler] * (width - len(row)) + row for row in rows]
        else:
            padded = [row + [filler] * (width - len(row)) for row in rows]
        return sys.modules["torch"].tensor(padded, device=self._trainer.args.device)

    def _inputs(self, rows: Sequence[list[int]], on_left: bool = False) -> dict[str, Any]:
        filler = getattr(self._trainer.model.config, "pad_token_id", None) or 0  # a classifier finds the end by it
        mask = self._padded([[1] * len(row) for row in rows], 0, on_left)
        return {"input_ids": self._padded(rows, max(filler, 0), on_left), "attention_mask": mask}

    def _losses(self, examples: Sequence[Example]) -> list[float]:
        """Return the summed loss of each example's labels."""
        cross_entropy = sys.modules["torch"].nn.functional.cross_entropy
        task = self.held_out.task
        nats = [0.0] * len(examples)
        for batch in _batches([len(one.tokens) for one in examples], self._trainer.args.per_device_eval_batch_size):
            inputs = self._inputs([examples[at].tokens for at in batch])
            labels = self._padded([examples[at].labels for at in batch], IGNORED_LABEL)
            if task == "seq2seq":
                inputs["labels"] = labels  # from which the decoder's input is made
            logits = self._trainer.model(**inputs).logits
            if task == "causal":  # prompt tuning puts its own tokens first
                logits, labels = logits[:, -labels.shape[1] : -1], labels[:, 1:]
            elif task == "classes":
                logits = logits[:, None]
            for row, at in enumerate(batch):
                scored = labels[row].to(logits.device) != IGNORED_LABEL
                wanted = labels[row].to(logits.device)[scored]
                nats[at] = cross_entropy(logits[row][scored].float(), wanted, reduction="sum").item()
            self._beat()
        return nats

    def _text(self, tokens: list[int]) -> tuple[str, bool]:
        """Return the text before the first stop token, and whether there is one."""
        end = next((at for at, token in enumerate(tokens) if token in self._stops), len(tokens))
        return self.held_out.tokenizer.decode(tokens[:end]), end < len(tokens)

    def _answers(self, questions: Sequence[Question], limit: int) -> list[dict[str, Any]]:
        """Generate greedily."""
        model = self._trainer.model
        is_causal = self.held_out.task == "causal"
        positions = getattr(model.config, "max_position_embeddings", None) if is_causal else None
        replies: list[dict[str, Any]] = [{} for _ in questions]

        def beat(tokens: Any, scores: Any) -> Any:
            self._beat()
            return scores

        for batch in _batches([len(one.prompt) for one in questions], _ANSWERS_A_BATCH, _PROMPT_TOKENS_A_BATCH):
            inputs = self._inputs([questions[at].prompt for at in batch], on_left=is_causal)
            width = inputs["input_ids"].shape[1]
            output = model.generate(
                **inputs,
                max_new_tokens=max(1, min(limit, positions - width)) if positions else limit,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                repetition_penalty=1.0,
                use_cache=True,
                return_dict_in_generate=False,
                eos_token_id=self._stops or None,
                pad_token_id=min(self._stops, default=0),
                logits_processor=sys.modules["transformers"].LogitsProcessorList([beat]),
            )
            for at, tokens in zip(batch, output[:, width if is_causal else 1 :].tolist()):  # noqa: B905
                text, ended = self._text(tokens)
                replies[at] = {"text": text, "ended": ended}
        return replies
