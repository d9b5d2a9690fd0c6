"""Writing an export, which appears only once it has reproduced its trial's loss."""

import re
import uuid
from pathlib import Path

from engine import protocol
from engine.digests import file_digest
from engine.errors import FinesweepError, InputError
from orchestrator.export.card import SIGNATURE, model_card
from orchestrator.export.notes import Note
from orchestrator.export.winner import Winner
from orchestrator.spec.writing import dump_trial
from orchestrator.store.records import Trial
from orchestrator.sweep.resume import HELD_OUT
from orchestrator.sweep.stored import StoredSweep
from orchestrator.tracking.connection import Tracking

_FP32_TOLERANCE = 1e-3
# In half precision or int8, another kernel or card rounds differently.
_ROUNDED_TOLERANCE = 0.02


def refuse_overwriting(out: Path, force: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file; name a new folder")
    if out.is_dir() and any(out.iterdir()):
        card = out / "README.md"
        if not card.is_file() or SIGNATURE.encode() not in card.read_bytes():
            raise InputError(f"--out: {out} is not empty, and is not an earlier export; name a new folder")
        if not force:
            raise InputError(f"--out: {out} holds an earlier export; name a new folder, or replace it with --force")


def _agrees(loss: float, expected: float, winner: Winner) -> bool:
    model = winner.config.model
    exact = model.precision == "fp32" and model.quantization != "int8"
    return abs(loss - expected) <= (_FP32_TOLERANCE if exact else _ROUNDED_TOLERANCE) * max(1, expected)


def _held_out(stored: StoredSweep) -> protocol.DataFile | None:
    path = stored.store.sweep(stored.name) / HELD_OUT
    if not stored.info or not path.exists():
        return None
    return protocol.DataFile(path=str(path), digest=file_digest(path))


def write_export(stored: StoredSweep, winner: Winner, out: Path, merged: bool) -> list[Note]:
    """Returns what the checks found."""
    config, held_out = winner.config, _held_out(stored)
    job = protocol.Export(config=config, adapter=str(winner.adapter), held_out=held_out, merged=merged)
    result = winner.worker.ask(job, protocol.Exported)
    expected = winner.trial.metrics["eval_loss"] if result.expected_loss is None else result.expected_loss
    scored = "the held-out data" if held_out else "the examples saved with it"
    check = f"Reloaded with peft, the adapter scores {result.loss:.4f} on {scored}; training recorded {expected:.4f}."
    if not _agrees(result.loss, expected, winner):
        raise FinesweepError(f"{check} Nothing was exported. Has the base model changed since the sweep?")
    notes = [Note(check)]
    if result.merged_loss is not None:
        notes.append(Note(f"The merged model scores {result.merged_loss:.4f}."))
        if not _agrees(result.merged_loss, result.loss, winner):
            why = f"it was trained on a base quantized to {result.quantization}, and merged into unquantized weights"
            why = why if result.quantization != "none" else f"merging rounds it to {config.model.precision}"
            notes.append(Note(f"the merged model differs from the adapter that was ranked, because {why}.", True))

    folder = winner.scratch / "export"
    winner.worker.fetch(result.path, folder)
    name = f"{stored.name[:150]}-trial-{winner.trial.number}"
    (folder / "spec.yaml").write_text(dump_trial(config, name, stored.objectives), encoding="utf-8")
    (folder / "README.md").write_text(model_card(name, winner, result, out, notes), encoding="utf-8")
    _move_files(folder, out, winner.scratch / "replaced")
    return notes


def _move_files(folder: Path, out: Path, aside: Path) -> None:
    if not out.exists():
        folder.rename(out)
        return
    # An earlier export's weights would be loaded in place of these. Whatever else the user keeps there stays.
    aside.mkdir()
    for old in list(out.iterdir()):
        if (folder / old.name).exists() or re.fullmatch(r"(adapter_)?(config\.json|model.*\.safetensors.*)", old.name):
            old.rename(aside / old.name)
    for new in list(folder.iterdir()):
        new.rename(out / new.name)


def refuse_registering(name: str, trial: Trial) -> None:
    if not name.strip() or re.search("[/:]", name):
        raise InputError(f"--register: {name!r} cannot name a model in MLflow; leave out / and :")
    if not trial.run_id:
        raise FinesweepError(f"trial {trial.number} has not reached MLflow yet; `finesweep run` sends it")


def register(tracking: Tracking, name: str, trial: Trial, folder: Path) -> str:
    """Returns the new version. It has a copy of its own, which `clean` leaves alone."""
    artifact = f"exports/{uuid.uuid4().hex[:8]}"
    with tracking.errors():
        client = tracking.client
        client.log_artifacts(trial.run_id, str(folder), artifact)
        try:
            client.create_registered_model(name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {"trial.number": str(trial.number), "config.digest": trial.config_digest}
        return str(client.create_model_version(name, f"runs:/{trial.run_id}/{artifact}", trial.run_id, tags).version)
