"""Models, data and specs for the benchmarks, none of which needs a network."""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

from engine.config import nest
from orchestrator.spec.writing import dump_yaml
from orchestrator.store.ledger import read_trials
from orchestrator.store.records import Trial
from orchestrator.store.store import Store

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FINESWEEP = [sys.executable, "-P", "-m", "orchestrator"]
GRID = {"search.sampler": "grid", "search.pruner": "none"}


def _llama(hidden: int, mlp: int, layers: int, heads: int, groups: int, vocabulary: int, tied: bool) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": hidden // heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
    }


SHAPES = {
    "tiny": {},
    "wide-vocabulary": _llama(128, 512, 4, 2, 1, 128256, tied=True),  # 17M parameters
    "30M": _llama(512, 1536, 6, 8, 2, 16384, tied=True),
    "135M": _llama(576, 1536, 30, 9, 3, 49152, tied=True),  # SmolLM2-135M
    "360M": _llama(960, 2560, 32, 15, 5, 49152, tied=True),  # SmolLM2-360M
    "1B": _llama(2048, 8192, 16, 32, 8, 128256, tied=True),  # Llama-3.2-1B
    "8B": _llama(4096, 14336, 32, 32, 8, 128256, tied=False),  # Llama-3.1-8B
}
_WORDS = "the a one small old red boat town river bird sees finds leaves near under and then slowly".split()  # noqa: SIM905


@contextmanager
def workplace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="finesweep-benchmark-") as folder:
        yield Path(folder)


def _save_model(folder: Path, shape: str) -> None:
    import torch

    from engine.model.tiny import save_random_model

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        save_random_model(folder, dtype=torch.bfloat16, **SHAPES[shape])


def random_model(folder: Path, shape: str) -> str:
    """Its tokens are bytes. It is made in another process, which takes its memory with it."""
    if not (folder / shape).exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(_save_model, folder / shape, shape).result()
    return str(folder / shape)


def _words(size: int, chance: random.Random) -> str:
    return " ".join(chance.choices(_WORDS, k=size))[:size]


def pairs(path: Path, count: int, prompt: tuple[int, int] = (30, 90), answer: tuple[int, int] = (40, 180)) -> str:
    """Prompts and answers of these ranges of bytes. With the defaults an example has about 190 byte tokens."""
    chance = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            asked = f"{number} {_words(chance.randint(*prompt), chance)}"
            file.write(json.dumps({"prompt": asked, "completion": _words(chance.randint(*answer), chance)}) + "\n")
    return str(path)


def one_sequence(folder: Path, tokens: int) -> dict[str, Any]:
    """The settings for one optimizer step on one sequence of exactly this length, nearly all of it trained."""
    data = pairs(folder / f"{tokens}.jsonl", 1, (1, 1), (tokens, tokens))
    return {"data.train": data, "data.eval": "none", "data.cutoff_len": tokens, "train.steps": 1, "train.batch_size": 1}


def write_spec(folder: Path, name: str, settings: Mapping[str, Any]) -> Path:
    path = folder / f"{name}.yaml"
    path.write_text(dump_yaml(nest(settings)), encoding="utf-8")
    return path


def sweep(folder: Path, name: str, settings: Mapping[str, Any]) -> tuple[list[Trial], float]:
    """Runs the command as a user would. Returns the trials, and the seconds from its start to its exit."""
    began = time.perf_counter()
    done = subprocess.run([*FINESWEEP, "run", write_spec(folder, name, settings)], cwd=folder, capture_output=True)
    seconds = time.perf_counter() - began
    if not (trials := read_trials(Store(folder / "mlruns"), name)):
        sys.exit((done.stdout + done.stderr).decode())
    return trials, seconds


@dataclass
class Usage:
    peak_bytes: int = 0
    cpu_seconds: float = 0.0


@contextmanager
def usage() -> Iterator[Usage]:
    """Of all the processes that are started inside, together. Resident memory is sampled 20 times a second."""
    used, ended, before = Usage(), threading.Event(), os.times()

    def watch() -> None:
        while not ended.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                now = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
                used.peak_bytes = max(used.peak_bytes, now)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield used
    finally:
        ended.set()
        after = os.times()
        used.cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system


def spans(folder: Path, name: str, trials: list[Trial]) -> list[tuple[float, float]]:
    """When each trial was taken up and when it had ended, in seconds since the epoch."""
    from orchestrator.store.trial_files import TrialFiles

    store = Store(folder / "mlruns")
    times = ([e.time / 1000 for e, _ in TrialFiles(store.trial(name, t.number)).journal.events()] for t in trials)
    return [(found[0], found[-1]) for found in times]


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))
