"""Writing an export, which appears only once it has reproduced its trial's loss."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

from engine import protocol
from engine.errors import FinesweepError, InputError
from engine.files import file_digest
from orchestrator.base.reporter import Notice, Reporter
from orchestrator.evaluation.training_data import find_training_data
from orchestrator.export.card import SIGNATURE
from orchestrator.export.gguf import TYPES
from orchestrator.export.snippets import made_up_question
from orchestrator.inference.adapter import OpenAdapter, has_its_own_base
from orchestrator.results.held_out import held_out_file
from orchestrator.results.stored import StoredSweep

_NOT_SCORED_AGAIN = "the held-out data no longer gives the loss that it gave, since it now becomes other tokens."
# An earlier export's files that would be loaded in place of the new ones. Whatever else the user keeps there stays.
_MISLEADING = re.compile(
    r"(adapter_|generation_)?config\.json|tokenizer\.model|added_tokens\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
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


def _held_out(chosen: OpenAdapter) -> protocol.DataFile | None:
    path = held_out_file(chosen.stored, chosen.trial)
    if not path:
        return None
    return protocol.DataFile(path=str(path), digest=file_digest(path))


def _trained_on(stored: StoredSweep, chosen: OpenAdapter, reporter: Reporter) -> protocol.DataFile | None:
    data = find_training_data(stored, chosen.trial, [stored.locations(), {}], chosen.scratch, reporter)
    if data:
        return protocol.DataFile(path=str(data.train), digest=data.train_digest)
    return None


def _expected_loss(chosen: OpenAdapter, result: protocol.Exported) -> float:
    if result.expected_loss is None:
        return chosen.trial.metrics["eval_loss"]
    return result.expected_loss


def _reproduces(chosen: OpenAdapter, result: protocol.Exported) -> bool:
    return chosen.agrees(result.loss, _expected_loss(chosen, result), result.facts)


def _has_other_tokens(chosen: OpenAdapter, result: protocol.Exported) -> bool:
    """Return whether the held-out tokens may differ from training's. Without a fingerprint, they may."""
    before = chosen.trial.fingerprint
    return not before or before.held_out != result.held_out_tokens


def write_and_verify(
    stored: StoredSweep, chosen: OpenAdapter, merged: bool, questions: int, reporter: Reporter
) -> tuple[protocol.Exported, list[Notice]]:
    """Have the worker write and score the files, and answer this many questions. Refuse files with another loss."""
    config = chosen.config
    held_out = _held_out(chosen)
    # With nothing held out, as after `final`, only the training data has questions to ask.
    stand_in = _trained_on(stored, chosen, reporter) if config.data.eval == "none" else None
    job = protocol.Export(
        config=config,
        adapter=str(chosen.adapter),
        held_out=held_out or stand_in,
        merged=merged,
        questions=questions,
        made_up=made_up_question(chosen),
    )
    result = chosen.worker.ask(job, protocol.Exported)
    notices = []
    is_rescored = result.expected_loss is None
    if (
        is_rescored
        and not _reproduces(chosen, result)
        and has_its_own_base(chosen)
        and _has_other_tokens(chosen, result)
    ):
        # Another release may have made other tokens of the held-out data. The adapter has its own tokens with it.
        notices.append(Notice(_NOT_SCORED_AGAIN, warning=True))
        result = chosen.worker.ask(job.model_copy(update={"held_out": None}), protocol.Exported)
    scored = "the held-out data" if result.expected_loss is None else "the text saved with it"
    expected = _expected_loss(chosen, result)
    check = f"Reloaded with peft, the adapter's loss on {scored} is {result.loss:.4f}; training gave {expected:.4f}."
    if not _reproduces(chosen, result):
        raise FinesweepError(f"{check} Nothing was exported. Has the base model changed since the sweep?")
    notices.insert(0, Notice(check))
    if stand_in and questions:
        notices.append(Notice("Nothing was held out, so the questions below are from the training data."))
    if result.merged_loss is not None:
        notices.append(Notice(f"The merged model scores {result.merged_loss:.4f}."))
        if not chosen.agrees(result.merged_loss, result.loss, result.facts):
            why = f"merging rounds it to {config.model.precision}"
            if result.quantization not in ("none", "nf4", "fp4"):
                why = f"the base computed in {result.quantization}, and the merged model does not"
            notices.append(Notice(f"the merged model differs from the adapter that was ranked, because {why}.", True))
    return result, notices


def put_in_place(folder: Path, out: Path, scratch: Path) -> None:
    aside = scratch / "replaced"
    aside.mkdir()
    # `safetensors` keeps its files from every other user, such as a server's. These two were made under the umask.
    for path in [folder, *folder.rglob("*")]:
        shutil.copymode(aside if path.is_dir() else folder / "README.md", path)
    if not out.exists():
        folder.rename(out)
        return
    replaced = [old for old in out.iterdir() if (folder / old.name).exists() or _MISLEADING.fullmatch(old.name)]
    moves = [(old, aside / old.name) for old in replaced] + [(new, out / new.name) for new in folder.iterdir()]
    with ExitStack() as undo:  # if we are interrupted, the earlier export has to come back
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()
