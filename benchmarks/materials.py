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
FINESWEEP = [sys.executable, "-P", "-m", "finesweep"]
GRID = {"search.sampler": "grid", "search.pruner": "none"}
E2E = {"data.prompt": "{mr}", "data.response": "{ref}"}
INSTRUCTION = (
    "You write short entries for a city guide to places that serve food. Each request lists what is known about one "
    "place, as attributes with their values in square brackets. Turn that list into one or two plain sentences that a "
    "visitor could read on a phone while walking. Begin with the name of the place whenever that sounds natural. "
    "Mention every attribute that is listed, exactly once, and add nothing that is not listed. Keep names of places "
    "and landmarks exactly as they are spelled. Give a price range in the words or figures that were supplied, and "
    "never convert a currency. Report a customer rating as the opinion of customers, not as your own. If a place is "
    "marked as friendly to families, say that children are welcome; if it is marked otherwise, say so politely. Treat "
    "a nearby landmark as a way to find the place, not as a recommendation. Use British spelling and the present "
    "tense. Avoid exclamation marks, questions, lists, headings and quotation marks. Do not greet the reader, do not "
    "explain these rules, and do not apologise when little is known. Answer with the finished entry alone, as a "
    "single paragraph, and stop there."
)
"""A system prompt of 200 words."""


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
    """Save a random model whose tokens are bytes. Another process makes it, so that this one's memory stays low."""
    if not (folder / shape).exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(_save_model, folder / shape, shape).result()
    return str(folder / shape)


def _words(size: int, chance: random.Random) -> str:
    return " ".join(chance.choices(_WORDS, k=size))[:size]


def pairs(
    path: Path,
    count: int,
    prompt: tuple[int, int] = (30, 90),
    answer: tuple[int, int] = (40, 180),
    long_share: float = 0,
) -> str:
    """Write prompts and answers with these ranges of bytes. With the defaults an example has about 190 byte tokens."""
    chance = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            asked = f"{number} {_words(chance.randint(*prompt), chance)}"
            size = chance.randint(*answer) * (10 if long_share and chance.random() < long_share else 1)
            file.write(json.dumps({"prompt": asked, "completion": _words(size, chance)}) + "\n")
    return str(path)


def one_sequence(folder: Path, tokens: int) -> dict[str, Any]:
    """Return the settings for one optimizer step on one sequence of exactly this length, nearly all of it trained."""
    data = pairs(folder / f"{tokens}.jsonl", 1, (1, 1), (tokens, tokens))
    return {"data.train": data, "data.eval": "none", "data.cutoff_len": tokens, "train.steps": 1, "train.batch_size": 1}


def write_spec(folder: Path, name: str, settings: Mapping[str, Any]) -> Path:
    path = folder / f"{name}.yaml"
    # No sample answers at the end of a run, which the other side of a comparison would not give.
    quiet = {} if "command.run" in settings else {"generation.examples": 0}
    path.write_text(dump_yaml(nest(quiet | dict(settings))), encoding="utf-8")
    return path


def sweep(folder: Path, name: str, settings: Mapping[str, Any]) -> tuple[list[Trial], float]:
    """Run the command as a user would. Return the trials, and the seconds from its start to its exit."""
    command = [*FINESWEEP, "run", str(write_spec(folder, name, settings))]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, capture_output=True)
    seconds = time.perf_counter() - began
    trials = read_trials(Store(folder / "mlruns"), name)
    if not trials:
        sys.exit((done.stdout + done.stderr).decode())
    return trials, seconds


def forecast(folder: Path, name: str) -> dict[str, Any]:
    """Return what `plan` says of a sweep that has been run."""
    done = subprocess.run([*FINESWEEP, "plan", f"{name}.yaml", "--json"], cwd=folder, capture_output=True, check=True)
    return dict(json.loads(done.stdout))


@dataclass
class Usage:
    peak_bytes: int = 0
    cpu_seconds: float = 0.0


@contextmanager
def usage() -> Iterator[Usage]:
    """Measure the usage of all the processes that are started inside, together.

    Resident memory is sampled 20 times a second.
    """
    used = Usage()
    ended = threading.Event()
    before = os.times()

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
    """Return when each trial was taken up and when it had ended, in seconds since the epoch."""
    from orchestrator.store.trial_files import TrialFiles

    store = Store(folder / "mlruns")
    times = ([e.time / 1000 for e, _ in TrialFiles(store.trial(name, t.number)).journal.events()] for t in trials)
    return [(found[0], found[-1]) for found in times]


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))
