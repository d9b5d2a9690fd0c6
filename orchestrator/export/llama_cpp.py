"""llama.cpp's converter, quantizer and server."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Self

from engine.command.program import free_port
from engine.config import TrialConfig
from engine.errors import InputError
from engine.serving import Probe, Serving
from orchestrator.base.processes import HOST, Post, private_server, run_program
from orchestrator.export.agreement import Served

_VARIABLE = "LLAMA_CPP_DIR"
_PROGRAMS = ("convert_hf_to_gguf.py", "llama-quantize", "llama-server")
_HARDWARE_OPTIONS = {"LLAMA_ARG_THREADS", "LLAMA_ARG_DEVICE", "LLAMA_ARG_N_GPU_LAYERS"}
_HOW = f"""Put llama.cpp's programs on your PATH: `brew install llama.cpp`, or `conda install -c conda-forge llama.cpp`.
The converter is in its source: `git clone https://github.com/ggml-org/llama.cpp`, and set {_VARIABLE} to that folder.
The converter also needs `pip install sentencepiece`."""
SERVER_OPTIONS = ("--jinja", "--host", HOST)


def _environment() -> dict[str, str]:
    # These stand for options, such as a model to download or another chat template.
    unwanted = {name for name in os.environ if name.startswith(("LLAMA_ARG_", "LLAMA_API_"))} - _HARDWARE_OPTIONS
    return {name: value for name, value in os.environ.items() if name not in unwanted}


def _find(name: str) -> Path | None:
    folder = os.environ.get(_VARIABLE)
    source = [Path(folder).expanduser()] if folder else []
    folders = [*source, *(folder / "build" / "bin" for folder in source), *map(Path, os.get_exec_path())]
    if name.endswith(".py"):
        return next((folder.resolve() / name for folder in folders if (folder / name).is_file()), None)
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found).absolute() if found else None


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantizer: Path
    server: Path

    @classmethod
    def find(cls) -> Self:
        found = {name: _find(name) for name in _PROGRAMS}
        missing = [name for name, path in found.items() if not path]
        if not importlib.util.find_spec("sentencepiece"):
            missing.append("sentencepiece")
        if missing:
            raise InputError(f"--gguf needs llama.cpp, and did not find {', '.join(missing)}.\n{_HOW}")
        return cls(*filter(None, found.values()))

    def convert(self, model: Path, name: str, out: Path) -> None:
        options = ["--outtype=f16", f"--outfile={out}", f"--model-name={name}"]
        command: list[str | Path] = [sys.executable, self.converter, model, *options]
        run_program("llama.cpp's converter", command, _environment(), out.parent)

    def reveal_tokens(self, file: Path, tokens: Sequence[int]) -> None:
        """Mark these tokens as text. The converter makes `<|yes|>` a control token, which servers hide."""
        script = Path(__file__).with_name("gguf_tokens.py")
        command: list[str | Path] = [sys.executable, "-P", script, self.converter.parent, file, *map(str, tokens)]
        run_program("marking the trained tokens as text", command, _environment(), file.parent)

    def quantize(self, source: Path, kind: str, out: Path, serving: Serving) -> None:
        """Quantize, and correct the converter's guesses: whether prompts begin with BOS, and what ends a turn."""
        keys = [f"add_bos_token=bool:{'true' if serving.bos else 'false'}"]
        keys += [f"eot_token_id=int:{token}" for token in list(serving.stops)[:1]]
        options = [part for key in keys for part in ("--override-kv", f"tokenizer.ggml.{key}")]
        run_program("llama-quantize", [self.quantizer, *options, source, out, kind], _environment(), out.parent)

    def ask(self, model: Path, probes: list[Probe], config: TrialConfig, system_prompt: str | None) -> Served:
        port = free_port()
        max_new_tokens = config.generation.limit
        context = max(len(probe.prompt) + max(max_new_tokens, len(probe.continuation)) for probe in probes) + 64
        options = {"--model": model, "--port": port, "--ctx-size": context, "--parallel": 1}
        command = [str(self.server), "--offline", *SERVER_OPTIONS]
        command += [str(part) for pair in options.items() for part in pair]
        with private_server("llama-server", command, _environment(), port, "/health", model.parent) as post:
            prompts = []
            answers = []
            nats = []
            for probe in probes:
                prompts.append(_prompt(post, probe, system_prompt))
                body = {"prompt": prompts[-1], "n_predict": max_new_tokens, "temperature": 0, "repeat_penalty": 1}
                answers.append(post("/completion", body)["content"])
                nats += _nats(post, probe)
        misread = sum(prompt != probe.prompt for prompt, probe in zip(prompts, probes, strict=True))
        return Served(answers, misread, fmean(nats) if nats else None)


def _prompt(post: Post, probe: Probe, system_prompt: str | None) -> list[int]:
    """Return the tokens that the server makes of a chat as Ollama sends it, which has thinking turned on.

    The trained system prompt is left out, since the file's template has to add it.
    """
    if not probe.messages:
        return probe.prompt
    messages = probe.messages
    if messages[0] == {"role": "system", "content": system_prompt}:
        messages = messages[1:]
    text = post("/apply-template", {"messages": messages, "chat_template_kwargs": {"enable_thinking": True}})["prompt"]
    return post("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]


def _nats(post: Post, probe: Probe) -> list[float]:
    """Return the server's loss on each scored token of the probe.

    It scores only what it generates, so each token is forced. It reports the probability from before the forcing.
    """
    nats = []
    for at, token in enumerate(probe.continuation):
        if probe.scored[at]:
            forced = {"n_predict": 1, "temperature": 0, "logit_bias": [[token, 1e4]], "n_probs": 1}
            reply = post("/completion", {"prompt": probe.prompt + probe.continuation[:at]} | forced)
            nats.append(-reply["completion_probabilities"][0]["logprob"])
    return nats
