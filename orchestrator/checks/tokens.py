"""Giving a starter spec the tokens that its model has yet to learn."""

from engine import protocol
from engine.config import TrialConfig
from engine.data.sources import read_sources
from engine.errors import FinesweepError
from orchestrator.spec.draft import Draft
from orchestrator.workers.temporary import temporary_pool


def add_train_tokens(draft: Draft, spec: TrialConfig, has_data: bool) -> None:
    """Reads the model's config and tokenizer. One that cannot be read here may be meant for another machine."""
    if has_data and next(read_sources(spec.data, keep_bad=True)).plain:
        return  # plain text has no turns to end
    try:
        with temporary_pool(["cpu"]) as (pool, _):
            facts = pool.first().ask(protocol.Describe(model=spec.model), protocol.Described).facts
    except FinesweepError as error:
        draft.shown.append(f"Whether it needs adapter.train_tokens is left to `finesweep plan`: {error}")
        return
    if untrained := facts.tokens.untrained:
        draft.settings["adapter.train_tokens"] = list(untrained)
        draft.comments["adapter.train_tokens"] = "so that it learns to stop"
        draft.notes.append("This looks like a base model, so the tokens of its chat template are trained too.")
