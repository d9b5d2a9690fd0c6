"""The values that a script has written in it. It is started as a trial would be, and ended before its first step."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine import protocol
from engine.command.guardian import kill_writers_of
from engine.command.rendering import OUTPUT
from engine.errors import InputError
from orchestrator.report.terminal import make_console, say
from orchestrator.spec.loading import load_spec
from orchestrator.spec.secrets import secrets_of, without_secrets
from orchestrator.workers.local_pool import temporary_pool

_IMPORT = re.compile(r"^\s*(?:from|import)\s+(\.*[\w.]*)", re.MULTILINE)
_TRAINER_LIBRARIES = ("transformers", "trl", "unsloth", "sentence_transformers")
_MOST_MODULES = 200


def uses_trainer(script: Path, folder: Path) -> bool:
    """Return whether the script, or a module of the user's that it imports, names a `Trainer`.

    Any other program is not started, since nothing would tell us when it begins to train.
    """
    files = [script]
    for file in files:
        if len(files) > _MOST_MODULES or not file.is_file():
            continue
        text = file.read_text(encoding="utf-8", errors="replace")
        modules = _IMPORT.findall(text)
        if "Trainer" in text and any(module.partition(".")[0] in _TRAINER_LIBRARIES for module in modules):
            return True
        for module in modules:
            stem = module.strip(".").replace(".", "/")
            for root in (file.parent, folder):
                paths = (root / f"{stem}.py", root / stem / "__init__.py")
                files += [path for path in paths if path.is_file() and path not in files]
    return False


def start_trainer(settings: Mapping[str, Any], folder: Path) -> protocol.CommandStarted:
    """Return what the first `Trainer` of the command with these settings got."""
    env = {**settings.get("command.env", {}), "WANDB_MODE": "disabled"}
    # With a field to set, the hook reports the configs that the script makes.
    config = load_spec({**settings, "command.folder": str(folder), "command.env": env, "args.disable_tqdm": True})
    say(make_console(stderr=True), "Starting the script to read its settings. It is ended before its first step")
    with temporary_pool([], devices_per_trial=config.devices, only_commands=True) as (pool, scratch):
        trial = scratch / "trial"
        trial.mkdir()
        job = protocol.RunCommand(
            config=config,
            folder=str(trial),
            objective="train_loss",
            needs_evaluation=False,
            wants_answers=False,
            run_started=time.time(),
        )
        worker = pool.first()
        try:
            for message in worker.submit(job):
                if isinstance(message, protocol.CommandStarted) and message.is_watched:
                    return message
                if isinstance(message, protocol.CommandStarted | protocol.Result):
                    break
        finally:
            worker.stop()
            kill_writers_of(str(trial / OUTPUT))
    cause = "it ran no transformers.Trainer"
    if isinstance(message, protocol.Failed):
        cause = without_secrets(message.finding.evidence, known=secrets_of(config))
    raise InputError(f"--command sets no learning rate, and starting the script did not show one: {cause}")
