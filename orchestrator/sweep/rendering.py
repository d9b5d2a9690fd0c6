"""Keeping a sweep's text the same: one template, one date, and one version of the rendering."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from engine import protocol
from engine.config import ModelConfig
from engine.errors import InputError
from engine.facts import RENDERING
from orchestrator.workers.interface import Worker


def rendering_difference(
    version: int, model: ModelConfig, files: Sequence[protocol.DataFile], worker: Worker
) -> str | None:
    """Why these files no longer give the tokens that they gave under that version. None if they still do."""
    if version == RENDERING:
        return None
    if version > RENDERING:
        return "its chat template was applied by a newer finesweep"
    job = protocol.CompareRendering(model=worker.put_model(model), files=[worker.put_data(file) for file in files])
    return worker.ask(job, protocol.Compared).difference


def refuse_other_rendering(
    version: int, models: Sequence[ModelConfig], files: Sequence[protocol.DataFile], worker: Worker
) -> None:
    for model in models:
        if difference := rendering_difference(version, model, files, worker):
            raise InputError(
                f"new trials could not be compared with this sweep's old ones, so it cannot be resumed or replayed:\n"
                f"  {model.name}: {difference} (rendering version {version} before, {RENDERING} now)\n"
                "It still reports and exports. To train again, give the spec another name (--set name=NEW), "
                "or pass --restart to `run`, which sets the old sweep aside."
            )


def counted_remarks(*counts: Mapping[str, int]) -> Iterator[str]:
    for remark, count in sum(map(Counter, counts), Counter[str]()).items():
        yield f"{count:,} record{'s' * (count != 1)}: {remark}"
