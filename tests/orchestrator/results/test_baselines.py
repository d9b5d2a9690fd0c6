"""Baselines, several models and the data curve: on simulated rows, and on real sweeps of the tiny model."""

import json
import shutil
from itertools import chain

import numpy as np
import pytest
import torch

import finesweep
from engine import protocol
from engine.data.conversation import Conversation
from engine.errors import InputError, RequirementError
from engine.model.libraries import transformers
from engine.scores import ratio
from orchestrator.evaluation.baselines import choose_shots
from orchestrator.metrics.table import METRICS
from orchestrator.results.baselines import Baselines, Difference, difference
from orchestrator.results.commands import Advice
from orchestrator.results.next_steps import against_baselines
from orchestrator.results.significance import Run
from orchestrator.results.stored import StoredSweep
from orchestrator.runners.engine.baselines import SHOTS
from orchestrator.spec.objectives import Objective
from orchestrator.store.baselines import BASELINE_SCORES, private_file, read_baseline_answers
from orchestrator.tracking.sharing import shared_copy
from orchestrator.workers.interface import Worker
from tests.support import write_jsonl

GRID = {"search.sampler": "grid", "search.pruner": "none", "optimizer.lr": None}
KINDS = ("rrr", "ggg", "rrr", "bbb", "rrr", "yyy", "rrr", "www")


def run_of(values):
    return Run(values.mean(), ratio(values, np.ones(len(values))), list(map(str, range(len(values)))))


@pytest.mark.parametrize(("rows", "accuracy"), [(30, 0.7), (100, 0.9)])
def test_equal_candidates_are_rarely_called_different_and_a_better_one_is(rows, accuracy):
    draw = np.random.default_rng(0)

    def share_called_different(other, times):
        pairs = ([run_of(1.0 * (draw.random(rows) < p)) for p in (accuracy, other)] for _ in range(times))
        return np.mean([difference(*pair, Objective(name="exact_match"), tried=1).is_beyond_luck for pair in pairs])

    assert share_called_different(accuracy, 150) < 0.05
    assert share_called_different(accuracy - 0.5, 10) >= 0.9


def chat(prompt, answer, system=None):
    turns = [("system", system), ("user", prompt), ("assistant", answer)]
    return Conversation([{"role": role, "content": text} for role, text in turns if text])


def test_the_examples_cover_every_class_and_have_no_held_out_prompt():
    training = [chat(f"q{n}", "common", "Sort.") for n in range(200)] + [chat(f"r{n}", f"rare{n}") for n in range(6)]
    held_out = [chat("r5", "rare5")]

    def labels(count, **options):
        shots = choose_shots(training, held_out, count=count, are_labels=True, seed=0, **options)
        assert all([turn["role"] for turn in shot] == ["user", "assistant"] for shot in shots)
        return [shot[-1]["content"] for shot in shots]

    assert sorted(labels(None)) == ["common", *(f"rare{n}" for n in range(5))]
    assert len(set(labels(3))) == 3 and labels(8).count("common") == 3 and labels(0) == []
    free = choose_shots(training[:200], [], count=None, are_labels=False, seed=0, system_varies=True)
    assert len(free) == 4 and all(shot[0]["content"].startswith("Sort.\n\nq") for shot in free)


@pytest.mark.parametrize(
    ("score", "margin", "verdict", "says", "advises"),
    [
        (0.9, 0.1, "clear", "It beats the best baseline, the base model with 4 examples", "Export it"),
        (0.55, 0.1, "tied", "(interval -0.0500 to +0.1500). That may be luck.", "Its gain over the base model with"),
        (0.4, 0.2, "none", "It does not beat the best baseline", "The winner does not beat the base model with"),
        (0.9, None, "unconfirmed", "a gain of +0.4000 (not tested against luck)", "Export it"),
    ],
)
def test_the_gain_is_against_the_best_baseline(score, margin, verdict, says, advises):
    scores = {"base": {"f1": 0.0}, "few_shot": {"f1": 0.5}, "constant": {"f1": 0.36}}
    found = Baselines(scores, {"f1": score}, shots=4, gain=Difference(METRICS["f1"], score, 0.5, margin))
    gain = found.public()["gain"]
    assert (gain["baseline"], gain["verdict"]) == ("few_shot", verdict) and says in gain["text"]
    assert against_baselines([Advice("take", "Export it")], found)[0].text.startswith(advises)


@pytest.fixture
def colours(sweeps):
    rows = [{"prompt": f"{n} {KINDS[n % 8]}", "completion": KINDS[n % 8][0]} for n in range(96)]
    files = {"data.train": rows[:64], "data.eval": rows[64:]}
    settings = {key: str(write_jsonl(sweeps.folder / f"{key}.jsonl", part)) for key, part in files.items()}
    return settings | {"data.system": "Sort.", "generation.max_new_tokens": 3, "train.batch_size": 8}


@pytest.fixture
def baseline_jobs(monkeypatch):
    jobs = []
    ask = Worker.ask

    def counting(self, job, *arguments, **options):
        if isinstance(job, protocol.AssessBaselines):
            jobs.append(job)
        return ask(self, job, *arguments, **options)

    monkeypatch.setattr(Worker, "ask", counting)
    return jobs


def test_baselines_are_scored_once_follow_the_winner_and_match_plain_transformers(
    sweeps, command, colours, tiny, baseline_jobs
):
    settings = colours | GRID | {"search.objective": "accuracy", "train.steps": 80}
    sweeps.run(settings | {"space.optimizer.lr": [1e-6]})
    found = finesweep.best("sweep")
    assert list(found["baselines"]) == ["base", "few_shot", "constant"]
    assert found["baselines"]["constant"]["accuracy"] == 0.5
    assert (found["gain"]["baseline"], found["gain"]["verdict"]) == ("constant", "none")
    assert found["advice"][0].startswith("The winner does not beat a constant answer, so do not ship it.")
    assert "It does not beat a constant answer." in command("best", "sweep")

    _, winner = sweeps.run(settings | {"space.optimizer.lr": [1e-6, 0.01]})
    assert len(baseline_jobs) == 1
    stored = StoredSweep("sweep", sweeps.store)
    files = stored.files(winner)
    shots = json.loads(private_file(files, SHOTS).read_bytes())
    assert sorted(shot[1]["content"] for shot in shots) == list("bgrwy")
    assert all(int(shot[0]["content"].split()[0]) < 64 for shot in shots)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    answers = read_baseline_answers(files, "few_shot")
    assert [one.prompt for one in answers] == [one.prompt for one in stored.answers(winner)]
    for one in answers[:6]:
        turns = [{"role": "system", "content": "Sort."}, *chain(*shots), {"role": "user", "content": one.prompt}]
        ids = torch.tensor([tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]])
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)
        assert one.answer.strip() == tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True).strip()

    found = finesweep.best("sweep")
    gain = found["gain"]
    assert (found["trial"], gain["verdict"]) == (1, "clear")
    assert 0 < gain["interval"][0] < gain["size"] == winner.metrics["accuracy"] - 0.5 < gain["interval"][1]
    with shared_copy(files) as copy:
        assert [path.name for path in (copy / "baselines").iterdir()] == ["scores.json"]
        assert "rrr" not in (copy / BASELINE_SCORES).read_text()
    assert sweeps.mlflow.get_run(winner.run_id).data.metrics["baselines/constant/accuracy"] == 0.5
    assert finesweep.best("sweep", "empty", tracking=f"sqlite:///{sweeps.store.mlflow_db}")["gain"] == gain
    command("export", "sweep", "--out", "adapter")
    assert gain["text"] in (sweeps.folder / "adapter" / "README.md").read_text()

    # A trial that takes the lead with no `run` to end it has the earlier winner's baselines.
    (files.artifacts / BASELINE_SCORES).unlink()
    assert finesweep.best("sweep")["gain"] == gain
    shutil.rmtree(stored.files(stored.trial(0)).artifacts / "baselines")
    without = finesweep.best("sweep")
    assert list(without["baselines"]) == ["base", "constant"] and without["gain"]["interval"] is None


def test_a_continued_adapter_has_to_beat_its_start_and_labels_are_judged_by_accuracy(sweeps, command, colours):
    (first,) = sweeps.run(colours | {"train.steps": 80, "baseline.examples": 0}, name="first")
    before = finesweep.best("first")
    assert list(before["baselines"]) == ["base", "constant"]
    assert (before["gain"]["metric"], before["gain"]["verdict"]) == ("accuracy", "clear")

    start = {"adapter.init_from": str(sweeps.adapter(first, "first")), "optimizer.lr": 1e-9, "baseline.examples": 2}
    sweeps.run(colours | start)
    found = finesweep.best("sweep")
    assert found["baselines"]["start"]["eval_loss"] == pytest.approx(first.metrics["eval_loss"], abs=1e-4)
    assert (found["gain"]["baseline"], found["gain"]["size"]) == ("start", 0)
    assert "does not beat the adapter that training started from" in found["advice"][0]
    assert "the base model with 2 examples in its prompt" in command("best", "sweep")


def test_the_smallest_model_that_is_good_enough_is_named(sweeps, command, tiny):
    config = transformers.AutoConfig.from_pretrained(tiny)
    config.intermediate_size *= 2
    large = shutil.copytree(tiny, sweeps.folder / "large")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(large)
    rates = [{"when": {"model.name": str(name)}, "choices": [lr]} for name, lr in ((tiny, 1e-5), (large, 0.01))]
    space = {"model.name": None, "space.model.name": [str(large), str(tiny)], "space.optimizer.lr": rates}
    trials = sweeps.run(GRID | space | {"search.objective": "eval_bits_per_byte"})
    found = finesweep.best("sweep")
    small, big = found["models"]
    assert (small["name"], big["name"], found["smallest_model"]) == (str(tiny), str(large), str(large))
    assert small["parameters"] < big["parameters"] and small["gain"]["interval"] and big["gain"]["verdict"] == "clear"
    for model in (small, big):
        own = trials[model["trial"]].metrics["base_eval_bits_per_byte"]
        assert model["baselines"]["base"]["eval_bits_per_byte"] == own

    printed = command("best", "sweep", "--require", "eval_bits_per_byte<100")
    assert f"The smallest model that meets eval_bits_per_byte<100 is {tiny} (trial {small['trial']}: " in printed
    assert "tokens a second" in printed
    with pytest.raises(RequirementError) as raised:
        finesweep.best("sweep", require="eval_bits_per_byte<0")
    assert raised.value.result["smallest_model"] is None


def test_a_data_curve_trains_nested_subsets_for_the_same_steps(sweeps, command):
    (winner,) = sweeps.run({"train.steps": None, "train.epochs": 1})
    assert finesweep.best("sweep")["data_curve"] == []
    for options in ({"seeds": 2}, {"overrides": ["optimizer.lr=1"]}):
        with pytest.raises(InputError, match="--data-curve trains the winner"):
            finesweep.replay("sweep", data_curve=True, **options)
    printed = command("replay", "sweep", "--data-curve")
    found = finesweep.best("sweep")
    curve = found["data_curve"]
    assert [(point["examples"], point["metrics"]["steps"]) for point in curve] == [(8, 8), (16, 8), (32, 8)]
    assert curve[-1]["metrics"] == winner.public_metrics() and found["trial"] == 0
    assert all(point["interval"][0] < point["metrics"]["eval_loss"] < point["interval"][1] for point in curve)
    sentence = found["findings"][-1]
    assert sentence.startswith("Going from 16 to 32 training examples") and "interval" in sentence
    command("report", "sweep", "--out", "report.html")
    page = (sweeps.folder / "report.html").read_text()
    assert sentence in printed and sentence in page and "training examples</text>" in page

    files = [set(path.read_text().splitlines()) for path in sweeps.store.cache.rglob("*.jsonl")]
    (half,) = (lines for lines in files if len(lines) == 16)
    assert any(len(lines) == 8 and lines < half for lines in files)


def test_a_users_metric_is_tested_too_and_examples_that_do_not_fit_are_dropped(sweeps, command):
    (sweeps.folder / "own.py").write_text("def size(answers, references): return sum(map(len, answers)) / len(answers)")
    rows = [{"prompt": f"{n:02} " + "x" * 1400, "completion": f"Row {n}."} for n in range(12)]
    data = {"data.train": str(write_jsonl(sweeps.folder / "long.jsonl", rows)), "data.eval": 0.5}
    short = {"train.steps": 1, "train.batch_size": 1, "data.cutoff_len": 1500, "generation.max_new_tokens": 2}
    sweeps.run(data | short | {"search.objective": "own:size"})
    assert "the few-shot baseline has 2 examples, and not 4" in sweeps.output
    found = finesweep.best("sweep")
    assert list(found["baselines"]) == ["base", "few_shot"] and found["gain"]["interval"]
