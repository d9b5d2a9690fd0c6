"""Trying a Modelfile in a private Ollama, which leaves the user's own models alone."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engine.command.program import free_port
from engine.errors import InputError
from engine.serving import Probe
from orchestrator.base.processes import HOST, Post, private_server, run_program
from orchestrator.export.agreement import Served

_MODEL = "exported"


def find() -> Path:
    found = shutil.which("ollama")
    if not found:
        raise InputError("--check-ollama: there is no `ollama` on your PATH; https://ollama.com/download has it")
    return Path(found).absolute()


@dataclass(frozen=True)
class Ollama:
    program: Path
    env: dict[str, str]
    home: Path
    post: Post

    def create(self, name: str, modelfile: Path) -> None:
        run_program("`ollama create`", [self.program, "create", name, "-f", modelfile], self.env, self.home)


@contextmanager
def private(program: Path, home: Path) -> Iterator[Ollama]:
    home.mkdir()
    port = free_port()
    env = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    env |= {"HOME": str(home), "USERPROFILE": str(home), "OLLAMA_MODELS": str(home / "models")}
    env |= {"OLLAMA_HOST": f"{HOST}:{port}", "OLLAMA_NO_CLOUD": "1"}
    with private_server("Ollama", [program, "serve"], env, port, "/api/version", home) as post:
        yield Ollama(program, env, home, post)


def ask(program: Path, modelfile: Path, probes: list[Probe], max_new_tokens: int, scratch: Path) -> Served:
    answers = []
    misread = 0
    with private(program, scratch / "ollama") as ollama:
        ollama.create(_MODEL, modelfile)
        for probe in probes:
            options = {"num_predict": max_new_tokens}
            body = {"model": _MODEL, "messages": probe.messages, "stream": False, "options": options}
            reply = ollama.post("/api/chat", body)
            answers.append(reply["message"]["content"])
            misread += reply["prompt_eval_count"] != len(probe.prompt)  # it does not show the tokens themselves
    return Served(answers, misread)
