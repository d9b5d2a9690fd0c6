"""A trial's record, from the tags of its journal or its MLflow run."""

import json
from typing import Any

from engine.config import TrialConfig, nest
from engine.facts import Counts
from engine.failures.modes import Failure
from orchestrator.store.records import Trial

FINGERPRINT = "trial.fingerprint"
SHARES_ANSWERS = "trial.shares_answers"
WITHHELD_DIGEST = "config.withheld_digest"


def _joined(tags: dict[str, str], key: str) -> Any:
    pieces = sorted(
        (int(name.removeprefix(f"{key}.")), text) for name, text in tags.items() if name.startswith(f"{key}.")
    )
    return json.loads("".join(text for _, text in pieces))


def trial_of(tags: dict[str, str], run_id: str | None = None) -> Trial:
    failure = None
    if tags["trial.state"] == "failed":
        failure = Failure.model_validate(nest({k: v for k, v in tags.items() if k.startswith("failure.")})["failure"])
    counts = None
    if "data.examples" in tags:
        counts = Counts.model_validate({name: tags[f"data.{name}"] for name in Counts.model_fields})
    config = TrialConfig.model_validate(nest(_joined(tags, "trial.config")))
    withheld_digest = tags.get(WITHHELD_DIGEST, "none")
    return Trial(
        number=tags["trial.number"],
        state=tags["trial.state"],
        params=json.loads(tags["trial.params"]),
        config=config,
        config_digest=tags["config.digest"],
        withheld_digest=None if withheld_digest == "none" else withheld_digest,
        data_digest=tags["data.digest"],
        fingerprint=json.loads(tags.get(FINGERPRINT, "null")),
        counts=counts,
        total_steps=config.train.total_steps(counts.examples) if counts else tags.get("trial.total_steps", 0),
        metrics=json.loads(tags.get("trial.metrics", "{}")),
        failure=failure,
        hardware=tags.get("hardware", ""),
        versions={key.removeprefix("version."): value for key, value in tags.items() if key.startswith("version.")},
        run_id=run_id,
        start_with=json.loads(tags["trial.start_with"]),
        added="trial.added" in tags,
        shares_answers=json.loads(tags.get(SHARES_ANSWERS, "false")),
        rungs=json.loads(tags.get("trial.rungs", "{}")),
        rung_scores=json.loads(tags.get("trial.rung_scores", "{}")),
        promoted_at=tags.get("trial.promoted_at", 0),
        runs_whole="trial.runs_whole" in tags,
        draw=tags.get("trial.draw"),
        retry_of=tags.get("trial.retry_of"),
        replay=json.loads(tags.get("replay.changes", "null")),
        replay_of=tags.get("replay.of"),
    )
