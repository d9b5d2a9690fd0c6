"""The manual: the tutorial's commands run as they are written, on a tiny model, and every link leads somewhere."""

import os
import re
import shlex
import subprocess

from typer.testing import CliRunner

from engine.model.tiny import save_random_model
from finesweep.cli import app
from orchestrator.export import ollama
from tests.programs import BINS, LLAMA_CPP, needs_programs, save_sentencepiece_tokenizer
from tests.support import ROOT, use_pool


def steps():
    """Yield each command as a list of words."""
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    for text in re.findall(r"```console\n(.*?)```", page, re.DOTALL):
        yield from (shlex.split(line, comments=True) for line in re.findall(r"^\$ (.*)", text, re.MULTILINE))


@needs_programs
def test_the_tutorial_leads_from_a_file_to_a_served_model(tmp_path, warm_pool, monkeypatch):
    shape = {"vocab_size": 320, "bos_token_id": 1, "eos_token_id": 2, "hidden_size": 128, "head_dim": 32}
    shape["initializer_range"] = 0.1  # with smaller weights in its frozen head, it never learns to end an answer
    tiny = str(save_sentencepiece_tokenizer(save_random_model(tmp_path / "tiny", **shape)))
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    use_pool(monkeypatch, warm_pool)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.pathsep.join([*BINS, os.environ["PATH"]]))
    monkeypatch.setenv("LLAMA_CPP_DIR", str(LLAMA_CPP))
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    # A model that is this fast would get many long trials.
    smaller = {"init": ["--model", tiny], "run": ["--set", "search.trials=2", "--set", "train.steps=48"]}
    printed = {}
    with ollama.private(ollama.find(), tmp_path / "ollama") as server:
        for step in steps():
            if step[0] == "finesweep":
                arguments = [*step[1:], *smaller.get(step[1], ())]
                done = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert done.exit_code == 0, done.output
                printed[step[1]] = done.stdout
            else:
                options = {"env": server.env, "stdin": subprocess.DEVNULL, "timeout": 120}
                printed[step[0]] = subprocess.run(step, capture_output=True, text=True, check=True, **options).stdout
    assert "Next step: " in printed["run"] and "Exported trial" in printed["export"]
    assert re.fullmatch(r"[a-z]{3,20}", printed["ollama"].strip())  # it learns that a team is one word, if not which


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_manual_leads_to_a_page_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "experiments" / "README.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
