"""Exporting a stored sweep's trial."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from engine.errors import FinesweepError, InputError
from engine.protocol import Exported
from orchestrator.base.reporter import Notice, Reporter
from orchestrator.evaluation.training_data import remember_export
from orchestrator.export import folder, gguf, modelfile, ollama, registry
from orchestrator.export.agreement import Agreement, compare
from orchestrator.export.card import Contents, model_card, repository_name
from orchestrator.export.handover import hand_over
from orchestrator.export.llama_cpp import LlamaCpp
from orchestrator.export.retraining import add_recipe
from orchestrator.inference.adapter import OpenAdapter, choose_adapter, open_adapter, trial_with_adapter
from orchestrator.metrics.table import METRICS, Metric
from orchestrator.results.retraining import recipe_of
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.kinds import kind_of
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.paths import without_folders
from orchestrator.spec.writing import dump_trial
from orchestrator.store.inputs import Inputs, refuse_writing_over
from orchestrator.store.recipe import Recipe
from orchestrator.store.records import Trial

_QUESTIONS = 32
_UNTRIED = (
    "The Modelfile has not been tried. Ollama imports fewer kinds of model than llama.cpp, and guesses at tokenizers "
    "that it does not know: --check-ollama tries it, and --gguf avoids that import."
)
_LOCAL_BASE = (
    "Its adapter_config.json names the base model's folder on this machine. If that model is on the Hub, export with "
    "--set model.name=HUB_ID before you publish."
)


@dataclass(frozen=True)
class ExportRequest:
    out: Path
    trial: int | None = None
    merged: bool = False
    gguf: str | None = None
    check_ollama: bool = False
    register: str | None = None
    force: bool = False
    overrides: Overrides = ()
    device: str = "auto"


@dataclass
class _Draft:
    """An export that is still in the scratch folder."""

    name: str
    chosen: OpenAdapter
    result: Exported
    files: Path
    notices: list[Notice]
    agreements: list[Agreement] = field(default_factory=list)
    converted: gguf.Gguf | None = None

    def add_gguf(self, writer: gguf.GgufWriter, merged: Path) -> None:
        self.converted = writer.write(merged, self.name, self.result, self.chosen.scratch)
        self.converted.file.rename(self.files / self.converted.file.name)
        self.notices += self.converted.notices
        self.agreements += self.converted.agreements

    def add_modelfile(self) -> None:
        source = f"./{self.converted.file.name}" if self.converted else "."
        written = modelfile.modelfile(
            source, self.chosen.config, self.result.serving, self.chosen.system_prompt, self.result.plain
        )
        (self.files / modelfile.FILE).write_text(written.text, encoding="utf-8", newline="\n")
        self.notices += written.notices

    def try_in_ollama(self, program: Path, metrics: Sequence[Metric]) -> None:
        probes = [probe for probe in self.result.serving.probes if probe.messages]
        if not probes:
            self.notices.append(Notice("Ollama was not tried, since there is no question to ask it.", True))
            return
        longest = self.chosen.config.generation.limit
        if self.converted:
            remedy = "Serve it with llama.cpp."
        else:
            remedy = "--gguf has llama.cpp convert it instead."
        try:
            served = ollama.ask(program, self.files / modelfile.FILE, probes, longest, self.chosen.scratch)
        except FinesweepError as error:
            self.notices += [Notice(f"Ollama cannot run it. {remedy}", True), Notice(str(error), is_private=True)]
            return
        self.agreements.append(compare("Ollama", probes, served, metrics))
        self.notices += self.agreements[-1].notices(remedy)

    def add_card(self, stored: StoredSweep, target: Path, merged: bool) -> None:
        config = self.chosen.trial.config_as_asked.model_copy(update={"model": self.chosen.config.model})
        published = config.with_values(
            {key: without_folders(key, value, target) for key, value in config.flat().items()}
        )
        modules = Path(without_folders("search.modules", str(stored.folder / "module"), target)).parent
        if kind_of(config).has_portable_spec:
            spec = dump_trial(published, self.name, stored.objectives, modules)
            (self.files / "spec.yaml").write_text(spec, encoding="utf-8")
        if merged:
            adapter = None
        else:
            adapter = json.loads((self.files / "adapter_config.json").read_bytes())
        contents = Contents(adapter, self.converted.file.name if self.converted else None)
        card = model_card(self.name, self.chosen, published, self.result, contents, self.notices)
        (self.files / "README.md").write_text(card, encoding="utf-8")


def _drafted(stored: StoredSweep, chosen: OpenAdapter, request: ExportRequest, reporter: Reporter) -> _Draft:
    questions = 0
    if request.gguf or request.check_ollama:
        questions = chosen.config.generation.examples or _QUESTIONS
    result, notices = folder.write_and_verify(stored, chosen, request.merged or bool(request.gguf), questions, reporter)
    chosen.worker.fetch(result.path, chosen.scratch / "unmerged")
    remember_export(stored, chosen.trial, chosen.adapter, chosen.scratch / "unmerged", reporter)
    if result.merged_path:
        chosen.worker.fetch(result.merged_path, chosen.scratch / "merged")
    name = f"{stored.name[:150]}-trial-{chosen.trial.number}"
    return _Draft(name, chosen, result, chosen.scratch / ("merged" if request.merged else "unmerged"), notices)


def _upload_command(sweep: str, out: Path, written: list[Path]) -> str:
    command = ["hf", "upload", repository_name(sweep) or "model", str(out.expanduser()), "--private"]
    if {path.name for path in out.expanduser().iterdir()} - {file.parts[0] for file in written}:
        for file in written:  # or it would take the user's other files along
            command += ["--include", file.as_posix()]
    return shlex.join(command)


def _announce_command(recipe: Recipe | None, out: Path, reporter: Reporter) -> str | None:
    if not recipe:
        return None
    command = recipe.command_from(out.expanduser())
    reporter.say(f"To train it again without finesweep: {command}")
    return command


def _handed_over(
    stored: StoredSweep, trial: Trial, request: ExportRequest, target: Path, reporter: Reporter
) -> dict[str, Any]:
    refuse_writing_over(target, stored.store, Inputs(stored.name, trial.config))
    folder.refuse_overwriting(target, request.force)
    recipe = recipe_of(stored, trial)
    hand_over(stored, trial, recipe, target)
    warning = "It is as your program wrote it, and was not checked: that takes a peft adapter, `model` and `data`."
    reporter.say(f"Exported trial {trial.number} to {request.out}.", "good")
    reporter.say(warning)
    unchecked: dict[str, Any] = dict.fromkeys(("loss", "merged_loss", "gguf_losses", "version"))
    unchecked["command"] = _announce_command(recipe, request.out, reporter)
    return {"trial": trial.number, "folder": str(target), "served": [], "warnings": [warning]} | unchecked


def export_trial(stored: StoredSweep, request: ExportRequest, reporter: Reporter) -> dict[str, Any]:
    target = request.out.expanduser().resolve()
    kind = None if request.gguf is None else gguf.known_type(request.gguf)
    if request.check_ollama and not (request.merged or kind):
        raise InputError("--check-ollama needs --merged or --gguf, which write a Modelfile")
    trial = trial_with_adapter(stored, request.trial)
    is_plain = not (request.merged or kind or request.register)
    if is_plain and kind_of(trial.config).why_not_loadable(stored, trial):
        return _handed_over(stored, trial, request, target, reporter)
    llama_cpp = LlamaCpp.find() if kind else None
    ollama_program = ollama.find() if request.check_ollama else None
    choice = choose_adapter(stored, request.trial, request.overrides, reporter)
    config = choice.config
    refuse_writing_over(target, stored.store, Inputs(stored.name, config))
    folder.refuse_overwriting(target, request.force)
    if request.register is not None:
        registry.refuse_registering(request.register, stored, trial)
    # Exporting runs none of the user's code.
    metrics = [objective.metric for objective in stored.objectives if objective.is_built_in]
    metrics += [METRICS[name] for metric in metrics if metric.is_generated for name in metric.beside]
    metrics = [metric for metric in metrics if metric.is_generated and metric.needs == "text"]

    target.parent.mkdir(parents=True, exist_ok=True)
    near = target if target.exists() else target.parent
    with open_adapter(choice, request.device, reporter, near, check_base=False) as chosen:
        reporter.status(f"Checking trial {trial.number}")
        draft = _drafted(stored, chosen, request, reporter)
        if llama_cpp and kind:
            writer = gguf.GgufWriter(llama_cpp, kind, metrics, config, choice.system_prompt.text, reporter)
            draft.add_gguf(writer, chosen.scratch / "merged")
        if request.merged or kind:
            draft.add_modelfile()
        if ollama_program:
            reporter.status("Checking it in Ollama")
            draft.try_in_ollama(ollama_program, metrics)
        elif request.merged and not kind:
            draft.notices.append(Notice(_UNTRIED))
        draft.add_card(stored, target, request.merged)
        recipe = recipe_of(stored, trial)
        if recipe:
            add_recipe(recipe, draft.files, target.name)
        written = sorted(path.relative_to(draft.files) for path in draft.files.rglob("*") if path.is_file())
        folder.put_in_place(draft.files, target, chosen.scratch)
    reporter.status(None)
    for notice in draft.notices:
        reporter.say(str(notice), "warning" if notice.warning else "plain")
    reporter.say(f"Exported trial {trial.number} to {request.out}. Its README.md shows how to load it.", "good")
    reporter.say(f"To publish it: {_upload_command(stored.name, request.out, written)}")
    if Path(config.model.name).is_absolute() and not request.merged:
        reporter.say(_LOCAL_BASE)
    command = _announce_command(recipe, request.out, reporter)
    version = None
    name = request.register
    if name is not None:
        version = registry.register(name, choice, target, written, draft.result, request.merged)
        reporter.say(f"Registered as version {version} of {name}.")
    return {
        "trial": trial.number,
        "folder": str(target),
        "loss": draft.result.loss,
        "merged_loss": draft.result.merged_loss,
        "gguf_losses": draft.converted.losses if draft.converted else None,
        "served": [asdict(agreement) for agreement in draft.agreements],
        "warnings": [*choice.notices, *(notice.text for notice in draft.notices if notice.warning)],
        "version": version,
        "command": command,
    }
