"""What a program has saved: which weights are the trial's result, and which are spare."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from engine.command.hook.finesweep_places import is_weights_file
from engine.command.rendering import OUTPUT
from engine.files import remove

COPIES = "copies"
"""Beside `{output}`: what the hook has kept from being written to the user's own paths."""
_OURS = ".for-resuming"
"""Marks a checkpoint that the program did not ask for."""
_NUMBERED = re.compile(r"checkpoint-(\d+)")
_MODEL_FILE = re.compile(r"(adapter_|pytorch_)?model([-._].*)?\.(safetensors|bin)")
# Under ZeRO-3, a model may be saved with none of its tensors.
_LEAST_MODEL_BYTES = 1024
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state).*")


@dataclass(frozen=True)
class Save:
    folder: Path
    step: int
    """The Trainer's own step, whose weights these are."""


@dataclass(frozen=True)
class Ending:
    """How a Trainer's training ended."""

    output: Path
    step: int
    best: Path | None
    has_loaded_best: bool
    saves_only_best: bool

    @property
    def final_step(self) -> int:
        """The step of the weights that the program goes on with."""
        if self.best and self.has_loaded_best:
            return step_of(self.best) or self.step
        return self.step


def step_of(checkpoint: Path) -> int | None:
    found = _NUMBERED.fullmatch(checkpoint.name)
    return int(found[1]) if found else None


def checkpoints_in(folder: Path) -> list[Save]:
    numbered = ((path, step_of(path)) for path in folder.glob("checkpoint-*") if path.is_dir())
    return [Save(path, step) for path, step in numbered if step is not None]


def mark_as_ours(checkpoint: Path) -> None:
    (checkpoint / _OURS).touch()


def is_ours(checkpoint: Path) -> bool:
    return (checkpoint / _OURS).exists()


def weights_in(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        is_state = _TRAINING_STATE.fullmatch(path.name)
        if is_weights_file(path.name) and not is_state and path.is_file():
            yield path


def _has_model(folder: Path) -> bool:
    """Return whether the folder holds a whole model or adapter, in the files that the libraries load."""
    files = (path for path in folder.glob("*") if _MODEL_FILE.fullmatch(path.name) and path.is_file())
    return any(path.stat().st_size > _LEAST_MODEL_BYTES for path in files)


class Outputs:
    """The files of one trial's program, all of which lie in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.output = self.folder / OUTPUT
        self.copies = self.folder / COPIES
        self._saves: list[Save] = []
        self._untrained: list[Path] = []
        self._began_at = 0.0

    def begin_training(self, began_at: float) -> None:
        """Forget the saves so far, since what an earlier Trainer of the program saved is not the result."""
        self._saves = []
        self._began_at = began_at

    def add_save(self, folder: Path, step: int) -> None:
        """Note a model that was saved outside the Trainer's checkpoints."""
        if step == 0 and self._began_at:
            self._untrained.append(folder)
        elif not self._is_in_checkpoint(folder):
            self._saves.append(Save(folder, step))

    def _is_in_checkpoint(self, path: Path) -> bool:
        if not self._began_at:  # there is no Trainer, so these are the program's own
            return False
        return any(_NUMBERED.fullmatch(part) for part in path.parts[len(self.folder.parts) :])

    def _other_weights(self) -> list[Path]:
        """Return the weights that were written since training began, but for the Trainer's checkpoints."""
        saved = {save.folder for save in self._saves}
        return [
            path
            for path in weights_in(self.folder)
            if path.stat().st_mtime >= self._began_at
            and not self._is_in_checkpoint(path)
            and (path.parent in saved or path.parent not in self._untrained)
        ]

    def _chosen(self, ending: Ending) -> Save | None:
        """Return the saved weights that are the result, or None if they are in files that no library has named."""
        named = {save.folder: save for save in self._saves}.values()  # a later save replaces an earlier one
        saves = [save for save in named if _has_model(save.folder)]
        final = next((save for save in saves if save.step == ending.final_step), None)
        if final:
            return final
        checkpoints = [
            save
            for save in checkpoints_in(ending.output)
            if any(weights_in(save.folder)) and (save.folder == ending.best or not is_ours(save.folder))
        ]
        wanted = step_of(ending.best) if ending.best and ending.saves_only_best else ending.final_step
        final = next((save for save in checkpoints if save.step == wanted), None)
        if final:
            return final
        if any(path.parent not in {save.folder for save in saves} for path in self._other_weights()):
            return None
        return max([*saves, *checkpoints], key=lambda save: save.step, default=None)

    def collect_trainers(self, ending: Ending) -> Save:
        """Gather a Trainer's weights in one folder, and return it with their step."""
        chosen = self._chosen(ending)
        self._remove_spare_checkpoints(ending, chosen)
        if not chosen:
            return Save(self._gathered(ending.output), ending.final_step)
        result = chosen.folder
        is_in_subfolder = result.is_relative_to(ending.output) and not result.name.startswith("checkpoint-")
        if is_in_subfolder and not result.is_relative_to(self.copies):  # the program's own layout stays
            result = ending.output
        if step_of(chosen.folder) is not None:
            self._remove_training_state(chosen.folder)
        for checkpoint in checkpoints_in(ending.output):
            if not checkpoint.folder.is_relative_to(result) and not (result / checkpoint.folder.name).exists():
                checkpoint.folder.rename(result / checkpoint.folder.name)
        return Save(self._gathered(result), chosen.step)

    def collect_plain(self) -> Path:
        """Gather the weights of a program that has no Trainer in one folder, and return it."""
        saves = [save for save in self._saves if _has_model(save.folder)]
        if saves and not any(weights_in(self.output)):
            return self._gathered(saves[-1].folder)
        return self._gathered(self.output)

    def _remove_spare_checkpoints(self, ending: Ending, chosen: Save | None) -> None:
        for checkpoint in checkpoints_in(ending.output):
            if not chosen:
                is_spare = is_ours(checkpoint.folder)
            elif checkpoint.folder == ending.best:
                is_spare = checkpoint != chosen and checkpoint.step == chosen.step
            else:
                is_spare = checkpoint != chosen
            if is_spare:
                shutil.rmtree(checkpoint.folder)

    def _remove_training_state(self, checkpoint: Path) -> None:
        """Delete what only resuming needs. DeepSpeed's `global_step` folder stays, as it may hold the only weights."""
        for path in checkpoint.iterdir():
            if _TRAINING_STATE.fullmatch(path.name) or path.name == _OURS:
                remove(path)

    def _gathered(self, result: Path) -> Path:
        """Move the trained weights that lie elsewhere into this folder, each under its own name."""
        result.mkdir(parents=True, exist_ok=True)
        for path in sorted(self._other_weights(), key=lambda path: len(path.parts)):
            if not path.exists() or path.is_relative_to(result):
                continue
            source = path.parent
            is_shared_folder = source in (self.output, self.copies / "here") or result.is_relative_to(source)
            if is_shared_folder:
                # Beside the result's own files, they could be loaded in their place.
                source = path
                target = result / "also-saved" / path.name if _has_model(result) else result / path.name
            else:
                target = result / source.name
            while target.exists():
                target = target.with_name(f"other-{target.name}")
            target.parent.mkdir(exist_ok=True)
            source.rename(target)
        for link in [path for path in result.rglob("*") if path.is_symlink()]:
            if not link.exists() or link.readlink().is_relative_to(self.folder):  # the folder is about to move
                link.unlink()
        return result
