"""Finding what a trial was trained on, by its content."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.data.columns import Template
from engine.data.split import PreparedData, prepare
from engine.errors import InputError
from engine.serving import SystemPrompt
from orchestrator.report.progress import Progress
from orchestrator.store.records import Trial
from orchestrator.store.trial_files import SYSTEM_PROMPT
from orchestrator.sweep.stored import StoredSweep


def find_training_data(
    stored: StoredSweep, trial: Trial, places: Sequence[dict[str, Any]], scratch: Path, progress: Progress
) -> PreparedData | None:
    """Return its data, if one of these changes to the trial's paths leads to it."""
    cache = stored.store.cache if stored.info and os.access(stored.store.root, os.W_OK) else scratch / "cache"
    reading = partial(progress.count, "Reading")
    for data in (trial.config.with_values(place).data for place in places):
        for keep_bad in (False, True):  # which depended on the sweep's other trials too
            with suppress(InputError):
                found = prepare(data, cache, reading, keep_bad=keep_bad, exact_split=stored.exact_split)
                if found.digest == trial.data_digest:
                    return found
    return None


def find_system_prompt(stored: StoredSweep, trial: Trial, progress: Progress) -> SystemPrompt | None:
    """Return what the trial's chats opened with. Before format 3 only its data tells, so None if that is gone."""
    with TemporaryDirectory() as name:
        scratch = Path(name)
        if path := stored.artifact(trial, SYSTEM_PROMPT, scratch):
            return SystemPrompt.model_validate_json(path.read_bytes())
        if data := find_training_data(stored, trial, [stored.locations(), {}], scratch, progress):
            return data.system_prompt
    if trial.config.data.system is None:
        return None
    template = Template.parse(trial.config.data.system, "data.system")
    return SystemPrompt(varies=True) if template.columns else SystemPrompt(text=template.fill([]) or None)
