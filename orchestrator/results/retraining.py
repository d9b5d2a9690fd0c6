"""The command that trains a trial again with no finesweep, where it has one."""

from pathlib import Path

from orchestrator.results.commands import Advice, Commands
from orchestrator.results.stored import StoredSweep
from orchestrator.spec.secrets import secrets_of
from orchestrator.store.recipe import Recipe
from orchestrator.store.records import Trial

_EXPORT = Path("adapter")  # as in the advice to export it


def recipe_of(stored: StoredSweep, trial: Trial) -> Recipe | None:
    """Return it with those values of `command.env` that are plainly no secret, such as switches and small numbers."""
    if "seed" in (trial.replay or ()):  # the original's would train other weights
        return None
    files = stored.files(stored.trial(trial.number))
    recipe = Recipe.read(files) if files else None
    if not recipe or None not in recipe.env.values():
        return recipe
    spec = Commands(stored).spec or stored.spec
    if not spec:
        return recipe
    secrets = secrets_of(spec)
    return recipe.with_env({name: value for name, value in spec.command.env.items() if _is_plain(value, secrets)})


def _is_plain(value: str, secrets: list[str]) -> bool:
    return value not in secrets and "{" not in value and "\n" not in value


def retraining(stored: StoredSweep, trial: Trial) -> Advice | None:
    recipe = recipe_of(stored, trial)
    if not recipe:
        return None
    text = "This trains it again without finesweep"
    if recipe.needs_export:
        text += f", once it is exported to `{_EXPORT}`"
    return Advice("optional", f"{text}:", recipe.command_from(_EXPORT))
