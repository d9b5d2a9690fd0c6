"""An export's model card."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.protocol import Exported
from orchestrator.export import modelfile, snippets, vllm
from orchestrator.export.llama_cpp import server_options
from orchestrator.export.notes import Note
from orchestrator.export.winner import Winner
from orchestrator.spec.writing import dump_yaml

SIGNATURE = "Exported by finesweep"
_KINDS = {"lora": "A LoRA adapter", "dora": "A DoRA adapter", "prefix": "A prefix (P-tuning v2)"}
_LEARNED = {"seed", "adapter", "optimizer", "train"}


@dataclass(frozen=True)
class Contents:
    adapter: dict[str, Any] | None
    """Its `peft` settings, unless it was merged."""
    gguf: str | None

    @property
    def merged(self) -> bool:
        return self.adapter is None


def _fenced(text: str, language: str = "text") -> str:
    """The fence is longer than any in the text, so the text cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _yaml(tree: Any) -> str:
    return _fenced(dump_yaml(tree), "yaml")


def _shell(*command: str | Path) -> str:
    return shlex.join(map(str, command))


def _serving(name: str, winner: Winner, folder: Path, contents: Contents) -> list[str]:
    parts = []
    if contents.merged or contents.gguf:
        commands = [_shell("ollama", "create", name, "-f", folder / modelfile.FILE), _shell("ollama", "run", name)]
        parts += ["### Ollama", _fenced("\n".join(commands), "sh")]
    if contents.gguf:
        options = [*server_options(winner.config), "--temp", "0"]
        parts += ["### llama.cpp", _fenced(_shell("llama-server", "-m", folder / contents.gguf, *options), "sh")]
    parts.append("### vLLM")
    if contents.adapter and (reason := vllm.obstacle(contents.adapter)):
        return [*parts, reason]
    command = _fenced(_shell(*vllm.command(name, winner.config, folder, contents.adapter)), "sh")
    return [*parts, command, *vllm.remarks(name, winner.config, contents.adapter)]


def model_card(
    name: str, winner: Winner, result: Exported, folder: Path, contents: Contents, notes: Sequence[Note]
) -> str:
    config, trial, merged = winner.config, winner.trial, contents.merged
    header = {"library_name": "transformers" if merged else "peft", "pipeline_tag": "text-generation"}
    if not Path(config.model.name).is_absolute():  # the Hub accepts only its own ids here
        header["base_model"] = config.model.name
    templates = config.data.model_dump(include={"system", "prompt", "response"}, exclude_none=True)
    settings = config.model_dump(mode="json", include=_LEARNED, exclude_none=True)
    title = re.sub(r"[^\w .-]", "_", name)
    # Ollama is the strictest about names.
    served_as = re.sub(r"[^a-z0-9_.-]+", "-", name.lower())[-80:].lstrip("_.-")
    parts = [
        f"---\n{dump_yaml(header)}---",
        f"# {title}",
        f"{_KINDS[config.adapter.method]}{', merged into' if merged else ' for'} this base model. {SIGNATURE}.",
        _yaml(config.model.model_dump()),
        "## Scores",
        _yaml({key: round(value, 4) for key, value in trial.public_metrics().items() if value is not None}),
        *map(str, notes),
        "## Use",
        _fenced(snippets.example(config, result, merged, folder), "python"),
        "## Serve",
        "Send the user's whole turn, in the format below, and with the temperature at 0 for the scored answers.",
        *_serving(served_as, winner, folder, contents),
        "## Prompt format",
        *(["Each `{column}` stands for that column's text.", _yaml(templates)] if templates else []),
        "An example as the model saw it, perhaps shortened:",
        _fenced(result.example),
        "## Training",
        "`finesweep run spec.yaml` trains it again.",
        _yaml(settings | {"cutoff_len": config.data.cutoff_len, "data_digest": trial.data_digest}),
        "## Hardware",
        _yaml({"hardware": trial.hardware, "versions": trial.versions}),
    ]
    return "\n\n".join(parts) + "\n"
