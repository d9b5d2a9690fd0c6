"""Writes one trial as a spec that `run` accepts."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from engine.config import TrialConfig, nest
from orchestrator.spec.objectives import Objective


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break as it is.
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(tree: Any, flow: bool = False) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30, default_flow_style=flow)


def dump_trial(
    config: TrialConfig, name: str, objectives: Iterable[Objective] = (), modules: Path | None = None
) -> str:
    """Return the trial as YAML. Defaults are written too, so that the trial stays the same when they change."""
    tree: dict[str, Any] = {"name": name}
    tree |= config.model_dump(mode="json", include=set(TrialConfig.model_fields), exclude_none=True)
    if config.command.run:
        kept = {key: value for key, value in config.in_effect().items() if key != "command.config_digest"}
        tree = {"name": name} | nest({k: v for k, v in kept.items() if v is not None or k.startswith("args.")})
    else:
        del tree["command"]
    listed = [objective.model_dump(exclude_none=True) for objective in objectives]
    if listed and (config.command.run or config.data.eval != "none"):
        tree["search"] = {"objective": listed}
        if modules and any(":" in objective["name"] for objective in listed):
            tree["search"]["modules"] = str(modules)
    return dump_yaml({key: value for key, value in tree.items() if value != {}})


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def short(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(short, value))
    return f"{value:.3g}" if isinstance(value, float) else as_text(value)


def describe_params(params: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={short(value)}" for key, value in params.items())
