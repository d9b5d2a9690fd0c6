"""Exporting what the user's own program wrote, where our engine cannot load and check it."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from engine.command.outputs import weights_in
from engine.errors import FinesweepError
from orchestrator.base.processes import removed_if_killed
from orchestrator.export import folder
from orchestrator.export.card import SIGNATURE
from orchestrator.export.retraining import add_recipe
from orchestrator.metrics.table import format_score
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.secrets import is_secret
from orchestrator.spec.writing import dump_yaml
from orchestrator.store.recipe import Recipe
from orchestrator.store.records import Trial

# The Trainer's pickled arguments would carry a Hub token along. The others quote data rows.
_PRIVATE_FILES = ("training_args.bin", "*.log", "generated_predictions.jsonl", "val_dataset.jsonl", "completions")


def _refuse_without_weights(trial: Trial, files: Path) -> None:
    """Raise if there are no weights. A program with no Trainer may save in any format, so any file of its counts."""
    if any(weights_in(files)) or (not trial.had_trainer and any(path.is_file() for path in files.rglob("*"))):
        return
    raise FinesweepError(
        f"trial {trial.number} has no weights, so nothing was exported. Have the program save them, as "
        "`trainer.save_model()` does, or write them to {output}. Then run the sweep again with --restart"
    )


def _drop_saved_secrets(files: Path) -> None:
    """Blank the secrets in saved arguments. The file itself stays, since ms-swift reads it to load the weights."""
    for path in files.rglob("*args.json"):
        with suppress(ValueError, AttributeError):  # not a JSON object
            saved = json.loads(path.read_bytes())
            secrets = [name for name, value in saved.items() if is_secret(name) and isinstance(value, str)]
            if secrets:
                path.write_text(json.dumps(saved | dict.fromkeys(secrets), indent=2), encoding="utf-8")


def hand_over(stored: StoredSweep, trial: Trial, recipe: Recipe | None, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    near = target if target.exists() else target.parent
    with TemporaryDirectory(prefix=".finesweep-", dir=near) as name, removed_if_killed(Path(name)):
        scratch = Path(name)
        ignored = shutil.ignore_patterns(*_PRIVATE_FILES)
        files = shutil.copytree(stored.adapter(trial, scratch), scratch / "files", ignore=ignored)
        _refuse_without_weights(trial, files)
        _drop_saved_secrets(files)
        scores = {one.name: format_score(one.name, trial.metrics.get(one.name)) for one in stored.objectives}
        summary = dump_yaml({"trial": trial.number, **trial.params, **scores})
        with (files / "README.md").open("a", encoding="utf-8") as card:
            card.write(f"\n## The sweep\n\n```yaml\n{summary}```\n\n{SIGNATURE}\n")
        if recipe:
            add_recipe(recipe, files, target.name)
        folder.put_in_place(files, target, scratch)
