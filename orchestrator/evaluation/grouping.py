"""Which scored rows are one piece of evidence, and so are drawn together for an interval."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from engine.data.conversation import read_conversations
from engine.data.groups import GroupedFile, group_numbers, same_prompts
from engine.protocol import Answer, Trained
from engine.scores import ExampleScores
from orchestrator.store.trial_files import GroupedScores, RowScores

# Fewer texts than this can only be resampled by their windows.
_ENOUGH_TEXTS = 20


class Grouping:
    def __init__(self, file: GroupedFile, cut: Path | None = None) -> None:
        """`cut` is what was scored in the place of `file`, if that had to be cut to fit several tokenizers."""
        self._conversations = list(read_conversations(cut or file.path, keep_bad=True))
        paths = [file.path]
        cells = file.cell_keys()
        if cut and cut != file.path:  # its lines have no cells, and reach the file's through their prompts
            paths = [cut, file.path]
            cells = np.pad(cells, (len(self._conversations), 0))
        numbers = group_numbers(same_prompts(paths), cells)[: len(self._conversations)]
        self._groups = list(map(str, numbers.tolist()))
        self._good = [line for line, conversation in enumerate(self._conversations) if not conversation.bad]
        self._bad = [line for line, conversation in enumerate(self._conversations) if conversation.bad]

    def of_examples(self, conversations: Sequence[int]) -> list[str]:
        """Return each example's group. `conversations` are numbered as in `Examples.conversations`."""
        lines = [self._good[at] if at >= 0 else self._bad[-1 - at] for at in conversations]
        groups = [self._groups[line] for line in lines]
        if len(set(groups)) < _ENOUGH_TEXTS:
            windows: Counter[str] = Counter()
            for at, line in enumerate(lines):
                if self._conversations[line].plain:
                    windows[groups[at]] += 1
                    groups[at] += f".{windows[groups[at]]}"
        return groups

    def of_rows(self, rows: ExampleScores) -> GroupedScores:
        return GroupedScores(**vars(rows), groups=self.of_examples(rows.conversations))

    def of_answers(self, answers: Sequence[Answer]) -> list[str]:
        numbers = [answer.conversation for answer in answers if answer.conversation is not None]
        if len(numbers) < len(answers):  # they were stored before format 3
            return [answer.prompt for answer in answers]
        return self.of_examples(numbers)


def row_scores(result: Trained, held_out: Grouping, retain: GroupedFile | None) -> RowScores:
    return RowScores(
        held_out=held_out.of_rows(result.held_out) if result.held_out else None,
        retain=Grouping(retain).of_rows(result.retain) if retain and result.retain else None,
        answer_groups=held_out.of_answers(result.answers),
    )
