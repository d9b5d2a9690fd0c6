"""An export's model card."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.config import TrialConfig
from engine.protocol import Exported
from orchestrator.base.reporter import Notice
from orchestrator.export import modelfile, snippets, vllm
from orchestrator.export.llama_cpp import SERVER_OPTIONS
from orchestrator.inference.adapter import OpenAdapter
from orchestrator.results.baselines import baselines_of
from orchestrator.results.evidence import Evidence
from orchestrator.runners.kinds import kind_of
from orchestrator.spec.writing import dump_yaml
from orchestrator.store.records import Trial

SIGNATURE = "Exported by finesweep"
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
    """Return a Markdown code block, with a fence longer than any in the text so that the text cannot end it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _yaml(tree: Any) -> str:
    return _fenced(dump_yaml(tree), "yaml")


def _shell(*command: str | Path) -> str:
    return shlex.join(map(str, command))


def repository_name(name: str) -> str:
    """Return a name that Ollama and the Hub both take."""
    return re.sub(r"[^a-z0-9_]+", "-", name.lower())[-80:].strip("_-")


def _serving(name: str, config: TrialConfig, contents: Contents) -> list[str]:
    parts = []
    if contents.merged or contents.gguf:
        commands = [_shell("ollama", "create", name, "-f", modelfile.FILE), _shell("ollama", "run", name)]
        parts += ["### Ollama", _fenced("\n".join(commands), "sh")]
    if contents.gguf:
        command = _shell("llama-server", "-m", contents.gguf, *SERVER_OPTIONS, "--temp", "0")
        parts += ["### llama.cpp", _fenced(command, "sh")]
    parts.append("### vLLM")
    if contents.adapter:
        reason = vllm.obstacle(contents.adapter)
        if reason:
            return [*parts, reason]
    command = _fenced(_shell(*vllm.command(name, config, contents.adapter)), "sh")
    return [*parts, command, *vllm.remarks(name, config, contents.adapter)]


def _metadata(config: TrialConfig, contents: Contents) -> dict[str, Any]:
    tags = ["finesweep", config.adapter.method]
    if contents.gguf:
        tags.append("gguf")
    metadata = {
        "library_name": "transformers" if contents.merged else "peft",
        "pipeline_tag": "text-generation",
        "tags": tags,
    }
    if not Path(config.model.name).is_absolute():  # the Hub accepts only its own ids here
        metadata["base_model"] = config.model.name
        metadata["base_model_relation"] = "finetune" if contents.merged else "adapter"
    return metadata


def _prompt_format(config: TrialConfig, result: Exported) -> list[str]:
    if result.plain:
        return ["It was trained on plain text, with no chat template."]
    parts = []
    templates = config.data.model_dump(include={"system", "prompt", "response"}, exclude_none=True)
    if templates:
        parts += ["Each `{column}` stands for that column's text.", _yaml(templates)]
    return [*parts, "A made-up question, as the model is given it:", _fenced(result.example)]


def _baselines(chosen: OpenAdapter) -> list[str]:
    found = baselines_of(chosen.stored, chosen.trial, Evidence(chosen.stored))
    sentence = found.sentence()
    if not (found.gain and sentence):
        return []
    name = found.gain.metric.name
    scores = {found.title(one): round(scores[name], 4) for one, scores in found.scores.items() if name in scores}
    return ["## Baselines", sentence, "On the same held-out examples:", _yaml({name: scores})]


def _training(published: TrialConfig, trial: Trial) -> list[str]:
    if not kind_of(published).has_portable_spec:
        return ["Another program trained it. Its swept arguments were:", _yaml(trial.params)]
    settings = published.model_dump(mode="json", include=_LEARNED, exclude_none=True)
    return [
        "`finesweep run spec.yaml` trains it again. That file names no folders, so give `--set data.train=PATH` and "
        "the like for whatever lies elsewhere.",
        _yaml(settings | {"cutoff_len": published.data.cutoff_len, "data_digest": trial.data_digest}),
    ]


def model_card(
    name: str,
    chosen: OpenAdapter,
    published: TrialConfig,
    result: Exported,
    contents: Contents,
    notices: Sequence[Notice],
) -> str:
    """Return the model card as Markdown. `published` are the trial's settings without their local paths."""
    config = chosen.config
    trial = chosen.trial
    merged = contents.merged
    parts = [
        f"---\n{dump_yaml(_metadata(config, contents))}---",
        "# " + re.sub(r"[^\w .-]", "_", name),
        f"{config.adapter.kind.description}{', merged into' if merged else ' for'} this base model. {SIGNATURE}.",
        _yaml(published.model.model_dump()),
        "## Scores",
        _yaml({key: round(value, 4) for key, value in trial.public_metrics().items() if value is not None}),
        *(str(notice) for notice in notices if not notice.is_private),
        *_baselines(chosen),
        "## Use",
        _fenced(snippets.example(chosen, result, merged), "python"),
        "## Serve",
        "Run these in this folder. Send the user's whole turn, in the format below, and with the temperature at 0 for "
        "the scored answers.",
        *_serving(repository_name(name), config, contents),
        "## Prompt format",
        *_prompt_format(config, result),
        "## Training",
        *_training(published, trial),
        "## Hardware",
        _yaml({"hardware": trial.hardware, "versions": trial.versions}),
    ]
    return "\n\n".join(parts) + "\n"
