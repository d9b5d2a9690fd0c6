"""The one place that chooses between the kinds of trial."""

from engine.config import TrialConfig
from orchestrator.runners.command.kind import CommandKind
from orchestrator.runners.engine.kind import EngineKind
from orchestrator.runners.interface import TrialKind


def kind_of(config: TrialConfig) -> TrialKind:
    if config.command.run is None:
        return EngineKind()
    return CommandKind()
