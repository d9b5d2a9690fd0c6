"""Exporting a stored sweep's trial, for the command and the function alike."""

import json
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from engine.errors import FinesweepError, InputError
from engine.protocol import Exported
from orchestrator.export import folder, gguf, modelfile, ollama, registry, winner
from orchestrator.export.agreement import Agreement, compare
from orchestrator.export.card import Contents, model_card, repository_name
from orchestrator.export.llama_cpp import LlamaCpp
from orchestrator.export.notes import Note
from orchestrator.report.progress import Progress
from orchestrator.search.objectives import Metric, load_metrics
from orchestrator.spec.overrides import Overrides
from orchestrator.spec.paths import without_folders
from orchestrator.spec.writing import dump_trial
from orchestrator.store.inputs import Inputs, refuse_writing_over
from orchestrator.sweep.stored import StoredSweep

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
class Request:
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
    chosen: winner.Winner
    result: Exported
    files: Path
    notes: list[Note]
    agreements: list[Agreement] = field(default_factory=list)
    converted: gguf.Gguf | None = None

    def add_gguf(self, writer: gguf.GgufWriter, merged: Path) -> None:
        self.converted = writer.write(merged, self.name, self.result, self.chosen.scratch)
        self.converted.file.rename(self.files / self.converted.file.name)
        self.notes += self.converted.notes
        self.agreements += self.converted.agreements

    def add_modelfile(self) -> None:
        source = f"./{self.converted.file.name}" if self.converted else "."
        written = modelfile.modelfile(
            source, self.chosen.config, self.result.serving, self.chosen.system_prompt, self.result.plain
        )
        (self.files / modelfile.FILE).write_text(written.text, encoding="utf-8", newline="\n")
        self.notes += written.notes

    def try_in_ollama(self, program: Path, metrics: dict[str, Metric]) -> None:
        if not (probes := [probe for probe in self.result.serving.probes if probe.messages]):
            self.notes.append(Note("Ollama was not tried, since there is no question to ask it.", True))
            return
        longest = self.chosen.config.generation.max_new_tokens
        remedy = "Serve it with llama.cpp." if self.converted else "--gguf has llama.cpp convert it instead."
        try:
            served = ollama.ask(program, self.files / modelfile.FILE, probes, longest, self.chosen.scratch)
        except FinesweepError as error:
            self.notes += [Note(f"Ollama cannot run it. {remedy}", True), Note(str(error), is_private=True)]
            return
        self.agreements.append(compare("Ollama", probes, served, metrics))
        self.notes += self.agreements[-1].notes(remedy)

    def add_card(self, stored: StoredSweep, target: Path, merged: bool) -> None:
        config = self.chosen.trial.config_as_asked.model_copy(update={"model": self.chosen.config.model})
        published = config.with_values(
            {key: without_folders(key, value, target) for key, value in config.flat().items()}
        )
        modules = Path(without_folders("search.modules", str(stored.folder / "module"), target)).parent
        spec = dump_trial(published, self.name, stored.objectives, modules)
        (self.files / "spec.yaml").write_text(spec, encoding="utf-8")
        adapter = None if merged else json.loads((self.files / "adapter_config.json").read_bytes())
        contents = Contents(adapter, self.converted.file.name if self.converted else None)
        card = model_card(self.name, self.chosen, published, self.result, contents, self.notes)
        (self.files / "README.md").write_text(card, encoding="utf-8")


def _drafted(stored: StoredSweep, chosen: winner.Winner, request: Request, progress: Progress) -> _Draft:
    questions = (chosen.config.generation.examples or _QUESTIONS) * bool(request.gguf or request.check_ollama)
    result, notes = folder.checked(stored, chosen, request.merged or bool(request.gguf), questions, progress)
    chosen.worker.fetch(result.path, chosen.scratch / "unmerged")
    if result.merged_path:
        chosen.worker.fetch(result.merged_path, chosen.scratch / "merged")
    name = f"{stored.name[:150]}-trial-{chosen.trial.number}"
    return _Draft(name, chosen, result, chosen.scratch / ("merged" if request.merged else "unmerged"), notes)


def _upload_command(sweep: str, out: Path, written: list[Path]) -> str:
    command = ["hf", "upload", repository_name(sweep) or "model", str(out.expanduser()), "--private"]
    if {path.name for path in out.expanduser().iterdir()} - {file.parts[0] for file in written}:
        for file in written:  # or it would take the user's other files along
            command += ["--include", file.as_posix()]
    return shlex.join(command)


def export(stored: StoredSweep, request: Request, progress: Progress) -> dict[str, Any]:
    target = request.out.expanduser().resolve()
    kind = None if request.gguf is None else gguf.known_type(request.gguf)
    if request.check_ollama and not (request.merged or kind):
        raise InputError("--check-ollama needs --merged or --gguf, which write a Modelfile")
    llama_cpp = LlamaCpp.find() if kind else None
    ollama_program = ollama.find() if request.check_ollama else None
    choice = winner.choose(stored, request.trial, request.overrides, progress)
    trial, config = choice.trial, choice.config
    refuse_writing_over(target, stored.store, Inputs(stored.name, config))
    folder.refuse_overwriting(target, request.force)
    if request.register is not None:
        registry.refuse_registering(request.register, stored, trial)
    # Exporting runs none of the user's code.
    metrics = load_metrics([objective for objective in stored.objectives if ":" not in objective.name], stored.folder)

    target.parent.mkdir(parents=True, exist_ok=True)
    near = target if target.exists() else target.parent
    with winner.opened(choice, request.device, near, check_base=False) as chosen:
        progress.status(f"Checking trial {trial.number}")
        draft = _drafted(stored, chosen, request, progress)
        if llama_cpp and kind:
            writer = gguf.GgufWriter(llama_cpp, kind, metrics, config, choice.system_prompt.text, progress)
            draft.add_gguf(writer, chosen.scratch / "merged")
        if request.merged or kind:
            draft.add_modelfile()
        if ollama_program:
            progress.status("Checking it in Ollama")
            draft.try_in_ollama(ollama_program, metrics)
        elif request.merged and not kind:
            draft.notes.append(Note(_UNTRIED))
        draft.add_card(stored, target, request.merged)
        written = sorted(path.relative_to(draft.files) for path in draft.files.rglob("*") if path.is_file())
        folder.put_in_place(draft.files, target, chosen.scratch)
    progress.status(None)
    for note in draft.notes:
        progress.note(str(note), "yellow" if note.warning else "")
    progress.note(f"Exported trial {trial.number} to {request.out}. Its README.md shows how to load it.", "green")
    progress.note(f"To publish it: {_upload_command(stored.name, request.out, written)}")
    if Path(config.model.name).is_absolute() and not request.merged:
        progress.note(_LOCAL_BASE)
    version = None
    if (name := request.register) is not None:
        version = registry.register(name, choice, target, written, draft.result, request.merged)
        progress.note(f"Registered as version {version} of {name}.")
    return {
        "trial": trial.number,
        "folder": str(target),
        "loss": draft.result.loss,
        "merged_loss": draft.result.merged_loss,
        "gguf_losses": draft.converted.losses if draft.converted else None,
        "served": [asdict(agreement) for agreement in draft.agreements],
        "warnings": [*choice.notices, *(note.text for note in draft.notes if note.warning)],
        "version": version,
    }
