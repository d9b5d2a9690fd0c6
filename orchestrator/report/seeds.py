"""Each trial's mean and spread over its replays under several seeds."""

from collections.abc import Sequence
from statistics import fmean, stdev

from orchestrator.report.comparison import loss_metric
from orchestrator.report.text import figure
from orchestrator.spec.schema import Objective
from orchestrator.store.records import Trial


def table(replays: Sequence[Trial], objectives: Sequence[Objective]) -> tuple[list[str], list[list[str]]]:
    """On the first objective, or on the loss where these replays were not scored on it."""
    name, rows = objectives[0].name, []
    if not any(name in replay.metrics for replay in replays):
        name = loss_metric(objectives)
    for number in dict.fromkeys(replay.number for replay in replays):
        own = [replay for replay in replays if replay.number == number]
        complete = [replay for replay in own if replay.state == "complete"]
        values = [replay.metrics[name] for replay in complete if name in replay.metrics]
        spread = stdev(values) if len(values) > 1 else None
        figures = (fmean(values), spread, min(values), max(values)) if values else (None,) * 4
        rows.append([str(number), f"{len(complete)} of {len(own)}", *(figure(name, value) for value in figures)])
    return ["trial", "seeds complete", f"mean {name}", "standard deviation", "lowest", "highest"], rows
