"""Which held-out examples are one piece of evidence: those with equal prompts, or one cell in `data.group_by`."""

from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from engine.data.chat import answer_text
from engine.data.conversation import Conversation, read_conversations
from engine.data.split import PreparedData
from engine.protocol import Answer, DataFile, Rows, Trained
from orchestrator.judge.files import ENOUGH_TEXTS, Sample, prompt_key
from orchestrator.store.row_scores import GroupedRows, RowScores


class _Grouping:
    def __init__(self, scored: Path, data: PreparedData | None = None) -> None:
        """`scored` is the held-out file of `data`, perhaps cut to fit several tokenizers, or one with no column."""
        self._conversations = list(read_conversations(scored, keep_bad=True))
        self._joined = DisjointSet(map(prompt_key, self._conversations))
        if data and data.eval and data.eval_groups:
            for conversation, cell in zip(read_conversations(data.eval, keep_bad=True), data.eval_groups, strict=True):
                if cell:
                    self._join(prompt_key(conversation), cell)

    def _join(self, prompt: Hashable, cell: Hashable) -> None:
        self._joined.add(prompt)
        self._joined.add(cell)
        self._joined.merge(prompt, cell)  # a prompt stays the root, since it was added first

    def _of(self, conversation: Conversation) -> str:
        return self._joined[prompt_key(conversation)].hex()

    def of_rows(self, rows: Rows) -> GroupedRows:
        good, bad = ([c for c in self._conversations if c.bad == marked] for marked in (False, True))
        sources = [good[at] if at >= 0 else bad[-1 - at] for at in rows.conversations]
        groups = list(map(self._of, sources))
        if len(set(groups)) < ENOUGH_TEXTS:  # a few long texts are drawn in pieces
            pieces: Counter[str] = Counter()
            for at in (at for at, source in enumerate(sources) if source.plain):
                pieces[groups[at]] += 1
                groups[at] += f".{pieces[groups[at]]}"
        return GroupedRows(**vars(rows), groups=groups)

    def of_answers(self, answers: Sequence[Answer]) -> list[str]:
        """The answers are in the file's order, but some conversations have none."""
        left = (c for c in self._conversations if len(c.messages) > 1 and not c.bad)

        def source(answer: Answer) -> Conversation:
            asked = answer.prompt, answer.reference
            return next(c for c in left if (c.messages[-2]["content"], answer_text(c.messages[-1])) == asked)

        return [self._of(source(answer)) for answer in answers]


def row_scores(result: Trained, held_out: DataFile, data: PreparedData, retain: Sample | None) -> RowScores:
    grouping = _Grouping(Path(held_out.path), data)
    return RowScores(
        held_out=grouping.of_rows(result.held_out) if result.held_out else None,
        retain=_Grouping(Path(retain.file.path)).of_rows(result.retain) if retain and result.retain else None,
        answer_groups=grouping.of_answers(result.answers),
    )
