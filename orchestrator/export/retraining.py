"""The files and the README section of an export that train it again with no finesweep."""

import json
import shlex
import shutil
from pathlib import Path

from engine.command import hook
from orchestrator.store.recipe import FIELDS_FOLDER, OUTPUT, Recipe

SCRIPT = "train_again.sh"
_SCRIPT_START = '#!/bin/sh\n# Run this in the folder of your own command.\nhere=$(cd "$(dirname "$0")" && pwd)\n'
_HOOK_FILES = ("finesweep_fields.py", "finesweep_imports.py")
_SITECUSTOMIZE = '''"""With this folder on PYTHONPATH, a script's configs get the values in values.json."""

import json
import os

import finesweep_fields
import finesweep_imports

with open(os.path.join(os.path.dirname(__file__), "values.json"), encoding="utf-8") as file:
    finesweep_imports.patch_on_import(finesweep_fields.patches(json.load(file)))
finesweep_imports.run_hidden_sitecustomize()
'''


def add_recipe(recipe: Recipe, files: Path, export_name: str) -> None:
    """Write its files into this folder, and its section at the end of the README."""
    parts = ["## Train it again"]
    if recipe.config_name:
        path = files / recipe.config_name
        path.parent.mkdir(exist_ok=True)
        path.write_text(recipe.config_text or "", encoding="utf-8")
        parts.append(f"`{recipe.config_name}` is the program's config, with this trial's values.")
    if recipe.fields:
        folder = files / FIELDS_FOLDER
        folder.mkdir(exist_ok=True)
        for name in _HOOK_FILES:
            shutil.copyfile(Path(hook.__file__).with_name(name), folder / name)
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE, encoding="utf-8")
        (folder / "values.json").write_text(json.dumps(recipe.fields, indent=2) + "\n", encoding="utf-8")
        parts.append(
            f"`{FIELDS_FOLDER}/values.json` has this trial's values. The command sets them in the unchanged script, "
            "which saves where it always does. You can as well write them into the script."
        )
    line = recipe.command('"$here"')
    (files / SCRIPT).write_text(f"{_SCRIPT_START}{line}\n", encoding="utf-8", newline="\n")
    parts.append(f"Run `{SCRIPT}` with `sh`, in the folder of your own command. With this export in there, it runs:")
    parts.append(f"````sh\n{recipe.command(shlex.quote(export_name))}\n````")
    if OUTPUT in line + (recipe.config_text or ""):
        parts.append(f"It writes to `{OUTPUT}`.")
    unset = [name for name, value in recipe.env.items() if value is None]
    if unset:
        parts.append(f"Export {', '.join(unset)} first, as in the spec's `command.env`.")
    if recipe.left_out:
        parts.append(f"These secrets are left out: {', '.join(f'`{name}`' for name in recipe.left_out)}.")
    with (files / "README.md").open("a", encoding="utf-8") as card:
        card.write("\n" + "\n\n".join(parts) + "\n")
