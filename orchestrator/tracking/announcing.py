"""Keeping a running sweep's experiment up to date, with few requests. Only the writer's thread does this."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from orchestrator.tracking.connection import Tracking, is_refusal, is_rejection
from orchestrator.tracking.experiments import Announcement, describe, tag_run

# While no trial starts or ends, the pause between two announcements is this share of the run so far, up to a limit.
_PAUSE_SHARE = 0.05
_LONGEST_PAUSE_SECONDS = 30


class Announcer(Protocol):
    sweep_id: str

    def announcement(self) -> Announcement:
        """Return what MLflow should show now."""

    def on_experiment(self, experiment: Any) -> None:
        """Hear, once, that there is an experiment to look at."""


class Announcements:
    def __init__(self, tracking: Tracking, announcer: Announcer) -> None:
        self._tracking = tracking
        self._announcer = announcer
        self._began = time.monotonic()
        self._sent_at = -math.inf
        self._run_tags: dict[str, Mapping[str, str | None]] = {}
        """By run id, what was last sent."""
        self._is_introduced = False

    def forget(self) -> None:
        """Send everything again next time, since MLflow may have lost it."""
        self._run_tags = {}
        self._sent_at = -math.inf

    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._sent_at >= min(_PAUSE_SHARE * (now - self._began), _LONGEST_PAUSE_SECONDS)

    def send(self, experiment_id: str, run_ids: Collection[str]) -> bool:
        """Return whether the server took the saved views."""
        tracking = self._tracking
        announcement = self._announcer.announcement()
        for run_id, tags in announcement.run_tags.items():
            if run_id and run_id in run_ids and tags != self._run_tags.get(run_id):
                try:
                    tag_run(tracking, tracking.client.get_run(run_id), tags)
                except Exception as error:
                    if not (is_rejection(error) or is_refusal(error)):  # the results matter, and these marks do not
                        raise
                self._run_tags[run_id] = tags
        experiment = tracking.client.get_experiment(experiment_id)
        has_views = describe(tracking, experiment, self._announcer.sweep_id, announcement)
        self._sent_at = time.monotonic()
        if not self._is_introduced:
            self._is_introduced = True
            self._announcer.on_experiment(experiment)
        return has_views
