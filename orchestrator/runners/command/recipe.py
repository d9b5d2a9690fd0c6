"""A trial's command and config as the user would run them, without secrets or the store's paths."""

import os
import re
from pathlib import Path

from engine.command.program import METRICS_FILE, own_programs
from engine.command.rendering import PLACEHOLDER, config_values, flat_values, launch_at, words_of
from engine.config import TrialConfig
from orchestrator.spec.secrets import MASK, holds_secret, secrets_in_words, secrets_of, without_secrets
from orchestrator.store.recipe import CONFIG, OUTPUT, Recipe

_USUAL_PORT = 29500
# A shorter secret is taken out by its name. As a text it may be anything.
_FEWEST_CHARACTERS = 8
_MASKED_VALUE = re.compile(rf"(?m)(?<=[:-] ){re.escape(MASK)}(?=$|[,}}\]])")
# The export's own files go by these names, and loaders look for them.
_TAKEN_NAME = re.compile(r"((adapter|generation|tokenizer|preprocessor|processor)_)?config\.json")


def recipe_for(config: TrialConfig, *, has_gpus: bool) -> Recipe:
    command = config.command
    values = flat_values(config_values(command.config)) | config.args
    left_out = [name for name, value in values.items() if _is_secret(name, value)]
    public = config.with_values({f"args.{name}": None for name in left_out})
    launch = launch_at(public, output=Path(OUTPUT), config_path=Path(CONFIG), port=_USUAL_PORT)

    # A value of `command.env`, such as a path, may also stand in the config, where it has to stay.
    named_secret = {name: value for name, value in command.env.items() if holds_secret(name, value)}
    secrets = secrets_of(config.with_values({"command.env": named_secret}))
    secrets = [secret for secret in secrets if len(secret) >= _FEWEST_CHARACTERS]
    on_the_line = secrets_in_words(words_of(command))
    words = [MASK if word in on_the_line else word for word in launch.words]
    for secret in on_the_line:
        words = [word.replace(f"={secret}", f"={MASK}") for word in words]
    words = [without_secrets(word, known=secrets) for word in words]
    if words != launch.words:
        left_out.append(f"{MASK} in the command")

    env: dict[str, str | None] = {}
    if has_gpus:  # many programs take every GPU that they see
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(config.devices)))
    for variable, value in command.env.items():
        env[variable] = launch.env[variable] if PLACEHOLDER.fullmatch(value) else None

    name = text = None
    if command.config and launch.config_text:
        name = Path(command.config).name
        if _TAKEN_NAME.fullmatch(name):
            name = f"training/{name}"
        text = _MASKED_VALUE.sub("null", without_secrets(launch.config_text, known=secrets))
    return Recipe(
        words=words,
        folder=str(Path(command.folder or "").absolute()),
        env=env,
        first_on_path=own_programs(launch, command.folder or "."),
        config_name=name,
        config_text=text,
        fields={name: value for name, value in launch.fields.items() if name not in left_out},
        left_out=left_out,
    )


def without_trainer(recipe: Recipe) -> Recipe:
    """Adapt the recipe to a program with no Trainer, which may read our variables and expects its output folder."""
    ours = {"FINESWEEP_OUTPUT": OUTPUT, "FINESWEEP_METRICS": os.path.join(OUTPUT, METRICS_FILE)}
    return recipe.model_copy(update={"env": ours | recipe.env, "needs_output_folder": True})


def _is_secret(name: str, value: object) -> bool:
    is_switch = str(value).lower() in ("", "true", "false", "none", "null", "~")
    return not is_switch and holds_secret(name.rpartition(".")[2], value)
