"""A report shows what the record holds, and leaves out the rest."""

import html
import re
import sys
from typing import get_args

import finesweep
from engine.failures.modes import Mode
from orchestrator.report.cards import cards
from orchestrator.report.words import MODES
from orchestrator.results.significance import Lead
from orchestrator.results.verdict import Verdict, _tied_in_order
from orchestrator.spec.objectives import Objective
from orchestrator.store.records import Trial
from tests.orchestrator.made_up import CONFIG
from tests.support import write_jsonl, write_spec

PROGRAM = """
import json, os, sys
with open(os.environ["FINESWEEP_METRICS"], "a") as file:
    print(json.dumps({"my_score": float(sys.argv[-1])}), file=file)
"""


def report_text(sweeps):
    finesweep.report("sweep", sweeps.folder / "report.html", sweeps.store.root)
    body = (sweeps.folder / "report.html").read_text().partition("</head>")[2].replace("<wbr>", "")
    return " ".join(html.unescape(re.sub("<.*?>", " ", re.sub("<svg.*?</svg>", "", body, flags=re.S))).split())


def test_a_program_that_reports_one_score_gets_nothing_of_the_engines(sweeps):
    (sweeps.folder / "train.py").write_text(PROGRAM)
    sweeps.basics = {"command.run": [sys.executable, "train.py", "{args}"], "search.sampler": "grid"}
    sweeps.run({"space.args.x": [0.2, 0.4, 0.6], "search.objective": {"name": "my_score", "direction": "maximize"}})
    text = report_text(sweeps)
    assert "my_score 0.6000 higher is better" in text
    for foreign in ("base model", "baseline", "generation.", "complete trials with", "Sample answers", "eval_loss"):
        assert foreign not in text
    tags = sweeps.mlflow.get_experiment_by_name("sweep").tags
    assert "Read the report" in tags["mlflow.note.content"] and "adapter" not in tags["mlflow.note.content"]
    views = " ".join(text for key, text in tags.items() if "sharedViewState" in key)
    assert "my_score" in views and not re.search("eval_loss|train_loss|tokens_per_second", views)
    assert finesweep.best("sweep", sweeps.store.root)["baselines"] == {}


def test_the_report_has_what_run_printed_and_no_idle_setting(sweeps, command):
    sentences = [f"It is the sentence that has the number {n}, and no other." for n in range(4)]
    rows = [{"prompt": f"Say {n}.", "completion": sentences[n % 4]} for n in range(40)]
    settings = {"data.train": str(write_jsonl(sweeps.folder / "rows.jsonl", rows)), "generation.max_new_tokens": 4}
    printed = command("run", write_spec(sweeps.folder / "sweep.yaml", sweeps.basics | settings))
    text = report_text(sweeps)
    prompts = re.findall(r"Say \d+\.", printed.partition("Sample answers")[2])
    assert len(prompts) == 3 and all(prompt in text for prompt in prompts)
    assert "Most held-out answers (8 of them) also occur in training" in text.partition("Ranking")[0]
    assert "adapter.rank" in text and not re.search(r"prefix_len|int8_threshold|train\.beta|optimizer\.gamma", text)
    tags = " ".join(sweeps.mlflow.get_experiment_by_name("sweep").tags.values())
    assert "Get the adapter" in tags and "train_loss" in tags and "It beats the base model" in tags


def test_no_rival_is_tied_while_a_nearer_one_is_not_and_the_card_names_the_headlines():
    settled = Lead(1, 0.02, 0.001, 0.001, seeds=3)
    gaps = {2: (0.03, 0.01), 3: (0.04, 0.05), 4: (0.09, 0.05)}
    found = _tied_in_order([settled, *(Lead(rival, *gap, None, seeds=1) for rival, gap in gaps.items())])
    assert [lead.standing for lead in found] == ["clear", "tied", "tied", "unconfirmed"]
    winner = Trial(number=0, params={}, config=CONFIG, config_digest="", data_digest="", metrics={"f1": 0.9})
    verdict = Verdict(winner, "f1", found)
    assert verdict.headline.endswith("trials 2 and 3") and "no further than trial 3" in next(verdict.reasons())
    assert "Lead over trial 2" in [card.title for card in cards(winner, [Objective(name="f1")], verdict, [])]


def test_every_failure_mode_is_explained():
    assert set(MODES) == set(get_args(Mode))
