"""What a tracking server gets of a trial's files. The user's data rows stay in the store."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.protocol import CHECK_FILE
from orchestrator.store.judgements import JUDGEMENTS, read_judgements
from orchestrator.store.row_scores import ROW_SCORES
from orchestrator.store.tags import SHARES_ANSWERS
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, SYSTEM_PROMPT, TrialFiles

# A file that is not listed here is never sent.
_SHARED = (
    "spec.yaml",
    "log.txt",
    "traceback.txt",
    ROW_SCORES,
    SYSTEM_PROMPT,
    "adapter/adapter_*",
    f"adapter/{CHECK_FILE}",
)


def shares_answers(files: TrialFiles) -> bool:
    first, _ = next(files.journal.events())
    return json.loads(first.tags.get(SHARES_ANSWERS, "false"))


@contextmanager
def shared_copy(files: TrialFiles) -> Iterator[Path]:
    """Yield a folder with those of the trial's artifacts that may leave the store."""
    patterns = [*_SHARED, ANSWERS, BASE_ANSWERS] if shares_answers(files) else _SHARED
    with TemporaryDirectory() as name:
        copy = Path(name)
        for source in (path for pattern in patterns for path in files.artifacts.glob(pattern)):
            link = copy / source.relative_to(files.artifacts)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(source.absolute())
        for judgement in read_judgements(files.artifacts / JUDGEMENTS):
            (copy / JUDGEMENTS).mkdir(exist_ok=True)
            text = judgement.without_text().model_dump_json()
            (copy / JUDGEMENTS / f"{judgement.key}.json").write_text(text, encoding="utf-8")
        yield copy
