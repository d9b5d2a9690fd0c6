"""An export as a version in MLflow's model registry, which `mlflow.pyfunc` loads and `mlflow models serve` serves."""

import re
from collections.abc import Sequence
from importlib import metadata, resources
from pathlib import Path

import jinja2

from engine.errors import FinesweepError, InputError
from engine.protocol import Exported
from orchestrator.export import snippets
from orchestrator.inference.adapter import AdapterChoice
from orchestrator.results.stored import StoredSweep
from orchestrator.store.records import Trial
from orchestrator.tracking.addresses import refuse_no_registry
from orchestrator.tracking.registry import register_version


def refuse_registering(name: str, stored: StoredSweep, trial: Trial) -> None:
    if not name.strip() or re.search("[/:]", name):
        raise InputError(f"--register: {name!r} cannot name a model in MLflow; leave out / and :")
    refuse_no_registry(stored.tracking.registry_uri)
    missing = stored.not_in_mlflow([trial])
    if missing:
        raise FinesweepError(f"--register: {missing}")


def _loader(choice: AdapterChoice, result: Exported, merged: bool) -> str:
    config = choice.config
    templates = {role: (each.literals, each.columns) for role, each in snippets.templates(config).items()}
    values = {
        "templates": {"user": (("", ""), ("prompt",))} | templates,
        "system": choice.system_prompt.text,
        "takes_system": result.serving.takes_system,
        "plain": result.plain,
        "stops": list(result.serving.stops),
        "max_new_tokens": config.generation.limit,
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
        names.append("peft")
        if result.quantization != "none":
            names.append("bitsandbytes")
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]


def register(
    name: str, choice: AdapterChoice, folder: Path, written: Sequence[Path], result: Exported, merged: bool
) -> str:
    """Return the new version. `written` are the export's files inside `folder`, where the user may keep others."""
    columns = [column for each in snippets.templates(choice.config).values() for column in each.columns]
    return register_version(
        choice.stored.tracking,
        name,
        choice.trial,
        folder=folder,
        files=written,
        loader_source=_loader(choice, result, merged),
        requirements=_requirements(result, merged),
        max_new_tokens=choice.config.generation.limit,
        columns=list(dict.fromkeys(columns)) or ["prompt"],
    )
