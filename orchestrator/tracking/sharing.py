"""What a tracking server gets of a trial's files. The user's data rows stay in the store."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.protocol import CHECK_FILE
from orchestrator.store.eval_results import EVAL_RESULTS, read_eval_results
from orchestrator.store.tags import SHARES_ANSWERS
from orchestrator.store.trial_files import ANSWERS, BASE_ANSWERS, ROW_SCORES, SYSTEM_PROMPT, TrialFiles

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
        for result in read_eval_results(files.artifacts / EVAL_RESULTS):
            (copy / EVAL_RESULTS).mkdir(exist_ok=True)
            text = result.without_text().model_dump_json()
            (copy / EVAL_RESULTS / f"{result.key}.json").write_text(text, encoding="utf-8")
        yield copy
