"""Finding what a trial was trained on, by its content."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.data.split import prepare
from engine.errors import InputError
from orchestrator.report.progress import Progress
from orchestrator.store.records import Trial
from orchestrator.sweep.stored import StoredSweep


def find_training_data(
    stored: StoredSweep, trial: Trial, places: Sequence[dict[str, Any]], scratch: Path, progress: Progress
) -> Path | None:
    """Its conversations, if one of these changes to the trial's paths leads to them."""
    cache = stored.store.cache if stored.info and os.access(stored.store.root, os.W_OK) else scratch / "cache"
    for data in (trial.config.with_values(place).data for place in places):
        for keep_bad in (False, True):  # which depended on the sweep's other trials too
            with suppress(InputError):
                found = prepare(data, cache, lambda done: progress.count("Reading", done), keep_bad)
                if found.digest == trial.data_digest:
                    return found.train
    return None
