"""An export as a version in MLflow's model registry, which `mlflow.pyfunc` loads and `mlflow models serve` serves."""

import os
import re
import uuid
from collections.abc import Sequence
from importlib import metadata, resources
from pathlib import Path
from tempfile import TemporaryDirectory

import jinja2

from engine.errors import FinesweepError, InputError
from engine.protocol import Exported
from orchestrator.export import snippets
from orchestrator.export.winner import Choice
from orchestrator.store.records import Trial
from orchestrator.sweep.stored import StoredSweep
from orchestrator.tracking.connection import import_mlflow


def refuse_registering(name: str, stored: StoredSweep, trial: Trial) -> None:
    if not name.strip() or re.search("[/:]", name):
        raise InputError(f"--register: {name!r} cannot name a model in MLflow; leave out / and :")
    if missing := stored.not_in_mlflow([trial]):
        raise FinesweepError(f"--register: {missing}")


def _loader(choice: Choice, result: Exported, merged: bool) -> str:
    config = choice.config
    templates = {role: (each.literals, each.columns) for role, each in snippets.templates(config).items()}
    values = {
        "templates": {"user": (("", ""), ("prompt",))} | templates,
        "system": choice.system_prompt.text,
        "takes_system": result.serving.takes_system,
        "plain": result.plain,
        "stops": list(result.serving.stops),
        "max_new_tokens": config.generation.max_new_tokens,
    }
    source = (resources.files(__package__) / "served.py.jinja").read_text(encoding="utf-8")
    return jinja2.Template(source, keep_trailing_newline=True).render(
        {name: repr(value) for name, value in values.items()},
        imports=snippets.imports(merged),
        loading="\n".join(snippets.loading(config, result, merged)),
    )


def _requirements(result: Exported, merged: bool) -> list[str]:
    names = ["torch", "transformers", "accelerate"]
    if not merged:
        names += ["peft", *["bitsandbytes"] * (result.quantization != "none")]
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]


def _write_flavour(scratch: Path, key: str, choice: Choice, result: Exported, merged: bool) -> Path:
    """The files that make a folder an MLflow model."""
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")  # it would take the working folder's project along
    mlflow = import_mlflow()
    # Its own name, since one process may load several versions.
    module = scratch / f"finesweep_model_{key}.py"
    module.write_text(_loader(choice, result, merged), encoding="utf-8")
    types = mlflow.types
    signature = mlflow.models.ModelSignature(
        outputs=types.Schema([types.ColSpec("string")]),
        params=types.ParamSchema([types.ParamSpec("max_new_tokens", "long", choice.config.generation.max_new_tokens)]),
    )
    mlflow.pyfunc.save_model(
        scratch / "flavour",
        loader_module=module.stem,
        code_paths=[str(module)],
        signature=signature,
        pip_requirements=_requirements(result, merged),
    )
    return scratch / "flavour"


def register(name: str, choice: Choice, folder: Path, written: Sequence[Path], result: Exported, merged: bool) -> str:
    """Return the new version. It has a copy of its own, which `clean` leaves alone.

    `written` are the export's files inside `folder`, where the user may keep others.
    """
    tracking, trial = choice.stored.tracking, choice.trial
    key = uuid.uuid4().hex[:8]
    artifact = f"exports/{key}"
    with tracking.errors(), TemporaryDirectory() as scratch:
        client = tracking.client
        for file in written:
            client.log_artifact(trial.run_id, str(folder / file), (artifact / file.parent).as_posix())
        client.log_artifacts(trial.run_id, str(_write_flavour(Path(scratch), key, choice, result, merged)), artifact)
        try:
            client.create_registered_model(name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {"trial.number": str(trial.number), "config.digest": trial.config_digest}
        return str(client.create_model_version(name, f"runs:/{trial.run_id}/{artifact}", trial.run_id, tags).version)
