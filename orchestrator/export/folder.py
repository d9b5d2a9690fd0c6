"""Writing an export, which appears only once it has reproduced its trial's loss."""

import re
import shutil
from pathlib import Path

from engine import protocol
from engine.digests import file_digest
from engine.errors import FinesweepError, InputError
from orchestrator.export.card import SIGNATURE
from orchestrator.export.gguf import TYPES
from orchestrator.export.notes import Note
from orchestrator.export.snippets import made_up_question
from orchestrator.export.training_data import find_training_data
from orchestrator.export.winner import Winner
from orchestrator.report.progress import Progress
from orchestrator.sweep.rendering import rendering_difference
from orchestrator.sweep.resume import HELD_OUT
from orchestrator.sweep.stored import StoredSweep

# An earlier export's files that would be loaded in place of the new ones. Whatever else the user keeps there stays.
_MISLEADING = re.compile(
    r"(adapter_|generation_)?config\.json|(adapter_)?model.*\.safetensors.*|tokenizer\.model|added_tokens\.json"
    rf"|Modelfile|model-({'|'.join(TYPES)})\.gguf"
)


def refuse_overwriting(out: Path, force: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out: {out} is a file; name a new folder")
    if out.is_dir() and any(out.iterdir()):
        card = out / "README.md"
        if not card.is_file() or SIGNATURE.encode() not in card.read_bytes():
            raise InputError(f"--out: {out} is not empty, and is not an earlier export; name a new folder")
        if not force:
            raise InputError(f"--out: {out} holds an earlier export; name a new folder, or replace it with --force")


def _held_out(stored: StoredSweep) -> protocol.DataFile | None:
    path = stored.store.sweep(stored.name) / HELD_OUT
    if not stored.info or not path.exists():
        return None
    return protocol.DataFile(path=str(path), digest=file_digest(path))


def _trained_on(stored: StoredSweep, winner: Winner, progress: Progress) -> protocol.DataFile | None:
    data = find_training_data(stored, winner.trial, [stored.locations(), {}], winner.scratch, progress)
    return protocol.DataFile(path=str(data.train), digest=data.train_digest) if data else None


def checked(
    stored: StoredSweep, winner: Winner, merged: bool, questions: int, progress: Progress
) -> tuple[protocol.Exported, list[Note]]:
    """Has the worker write and score the files, and answer this many questions."""
    config, held_out = winner.config, _held_out(stored)
    changed = held_out and rendering_difference(winner.trial.rendering, config.model, [held_out], winner.worker)
    held_out = None if changed else held_out
    # With nothing held out, as after `final`, only the training data has questions to ask.
    stand_in = _trained_on(stored, winner, progress) if config.data.eval == "none" else None
    job = protocol.Export(
        config=config,
        adapter=str(winner.adapter),
        held_out=held_out or stand_in,
        merged=merged,
        questions=questions,
        made_up=made_up_question(winner),
    )
    result = winner.worker.ask(job, protocol.Exported)
    expected = winner.trial.metrics["eval_loss"] if result.expected_loss is None else result.expected_loss
    scored = "the held-out data" if held_out else "the text saved with it"
    check = f"Reloaded with peft, the adapter scores {result.loss:.4f} on {scored}; training recorded {expected:.4f}."
    if not winner.agrees(result.loss, expected, result.facts):
        raise FinesweepError(f"{check} Nothing was exported. Has the base model changed since the sweep?")
    notes = [Note(check)]
    if changed:
        notes.append(Note(f"the held-out data is not scored again for this older sweep: {changed}.", True))
    if stand_in and questions:
        notes.append(Note("Nothing was held out, so the questions below are from the training data."))
    if result.merged_loss is not None:
        notes.append(Note(f"The merged model scores {result.merged_loss:.4f}."))
        if not winner.agrees(result.merged_loss, result.loss, result.facts):
            why = f"merging rounds it to {config.model.precision}"
            if result.quantization not in ("none", "nf4", "fp4"):
                why = f"the base computed in {result.quantization}, and the merged model does not"
            notes.append(Note(f"the merged model differs from the adapter that was ranked, because {why}.", True))
    return result, notes


def put_in_place(folder: Path, out: Path, scratch: Path) -> None:
    aside = scratch / "replaced"
    aside.mkdir()
    # `safetensors` keeps its files from every other user, such as a server's. These two were made under the umask.
    for path in [folder, *folder.rglob("*")]:
        shutil.copymode(aside if path.is_dir() else folder / "README.md", path)
    if not out.exists():
        folder.rename(out)
        return
    for old in list(out.iterdir()):
        if (folder / old.name).exists() or _MISLEADING.fullmatch(old.name):
            old.rename(aside / old.name)
    for new in list(folder.iterdir()):
        new.rename(out / new.name)
