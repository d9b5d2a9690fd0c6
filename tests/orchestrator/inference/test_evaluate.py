"""`evaluate`, `predict`, `final` and the end of a sweep, against plain `transformers`, `peft` and scikit-learn."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from typer.testing import CliRunner

import finesweep
from engine import protocol
from engine.errors import InputError
from engine.failures.modes import Finding
from engine.model.libraries import peft, transformers
from engine.model.tiny import save_random_model
from finesweep.cli import app
from orchestrator.inference.answer_file import JsonLines, Table
from orchestrator.results.stored import StoredSweep
from orchestrator.store.store import Store
from orchestrator.tracking.connection import Tracking
from tests.support import use_pool, write_data, write_spec

COLOURS = ("rrrrrr", "gggggg", "rrrrrr", "bbbbbb")
SYSTEM, PROMPT = "Sort.", "Is {} "


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def colours(numbers):
    return [(f"{n} {COLOURS[n % 4]}", COLOURS[n % 4][0]) for n in numbers]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


class Stock:
    """One example at a time, with nothing of ours."""

    def __init__(self, base, adapter=None):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(base)
        self.model = peft.PeftModel.from_pretrained(self.model, adapter) if adapter else self.model

    def prompt(self, text, raw):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PROMPT.format(text)}]
        messages = [{"role": "user", "content": text}] if raw else messages
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def answer(self, text, raw=False, most=3):
        ids = torch.tensor([self.prompt(text, raw)])
        output = self.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=most)
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    @torch.no_grad()
    def loss(self, rows, raw=False):
        nats = tokens = 0
        for text, label in rows:
            prompt, answer = self.prompt(text, raw), self.tokenizer(f"{label}<end>")["input_ids"]
            ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
            nats += self.model(input_ids=ids, labels=labels).loss.item() * len(answer)
            tokens += len(answer)
        return nats / tokens


TEST_ROWS = [*colours(range(100, 121)), *colours([0]), ("7 gggggg", "b"), ("9 gggggg", "r")]


@pytest.fixture(scope="module")
def swept(tmp_path_factory, tiny, warm_pool, empty_store):
    """A folder with a sweep of two classifiers, of which the second has learned. Also what `run` printed."""
    folder = tmp_path_factory.mktemp("judged")
    shutil.copytree(empty_store, folder / "mlruns")
    for name, rows in {"train": colours(range(64)), "dev": colours(range(70, 86)), "test": TEST_ROWS}.items():
        write_rows(folder / f"{name}.csv", [("thing", "kind"), *rows])
    write_data(folder / "general.jsonl", 6)
    settings = {"model.name": str(tiny), "data.train": "train.csv", "data.eval": "dev.csv", "data.test": "test.csv"}
    settings |= {"data.prompt": PROMPT.format("{thing}"), "data.response": "{kind}", "data.system": SYSTEM}
    settings |= {"data.retain": "general.jsonl", "data.max_eval_examples": 12, "generation.max_new_tokens": 3}
    settings |= {"train.steps": 70, "space.optimizer.lr": [1e-6, 0.01], "search.sampler": "grid"}
    write_spec(folder / "sort.yaml", settings | {"search.objective": ["f1", "retain_loss"]})
    with pytest.MonkeyPatch.context() as patch:
        use_pool(patch, warm_pool)
        patch.chdir(folder)
        return folder, command("run", "sort.yaml").stdout


@pytest.fixture
def stored(swept, tmp_path, warm_pool, monkeypatch):
    """A copy of that sweep, in the working folder."""
    use_pool(monkeypatch, warm_pool)
    monkeypatch.chdir(shutil.copytree(swept[0], tmp_path / "copy"))
    return StoredSweep("sort", Store("mlruns"))


@pytest.fixture(scope="module")
def stock(swept, tiny):
    stored = StoredSweep("sort", Store(swept[0] / "mlruns"))
    return Stock(tiny, stored.files(stored.winner()).adapter), Stock(tiny)


def test_a_sweep_ends_with_its_objective_its_classes_the_test_and_what_it_forgot(swept, stored, stock):
    (folder, printed), best, (tuned, base) = swept, stored.winner(), stock
    held_out, test, retain = stored.eval_results(best)
    assert f"Best: trial {best.number}, f1 {best.metrics['f1']:.4f}, against " in printed
    assert "the best baseline, a constant answer: f1" in printed
    assert best.metrics["f1"] == held_out.metrics["f1"].adapter > best.metrics["majority_f1"] > 0
    assert "does not beat" not in printed

    references, answers = [label for _, label in TEST_ROWS], [tuned.answer(text) for text, _ in TEST_ROWS]
    assert (test.examples, test.overlap) == (24, 2)
    assert "data.test overlaps the training data: the prompt of 2 of 24" in printed.partition("Trial 0")[0]
    assert [exchange.answer for exchange in test.answers] == answers
    assert [exchange.base for exchange in test.answers[:4]] == [base.answer(text) for text, _ in TEST_ROWS[:4]]
    assert test.metrics["f1"].adapter == pytest.approx(metrics.f1_score(references, answers, average="macro"))
    assert test.metrics["accuracy"].majority == references.count("r") / 24
    assert [row[:3] for row in test.classification.confusion] == metrics.confusion_matrix(references, answers).tolist()
    assert (test.classification.no_label, test.classification.base_no_label) == (0, 24)
    assert {exchange.prompt for exchange in test.worst} == {"Is 7 gggggg ", "Is 9 gggggg "}
    loss = test.metrics["eval_loss"]
    assert (loss.adapter, loss.base) == pytest.approx((tuned.loss(TEST_ROWS), base.loss(TEST_ROWS)), abs=1e-4)

    general = [(row["prompt"], row["completion"]) for row in read_lines(folder / "general.jsonl")]
    expected = tuned.loss(general, raw=True), base.loss(general, raw=True)
    assert (best.metrics["retain_loss"], best.metrics["base_retain_loss"]) == pytest.approx(expected, abs=1e-4)
    assert [e.answer for e in retain.answers] == [tuned.answer(prompt, True, 32) for prompt, _ in general[:4]]
    assert general[0][0] in printed

    runs = {t.number: Tracking(stored.store).client.get_run(t.run_id).data.metrics for t in stored.trials}
    assert runs[best.number]["test/f1"] == test.metrics["f1"].adapter
    assert not [key for key in (*runs[1 - best.number], *best.metrics) if "test" in key]
    from_mlflow = StoredSweep("sort", Store("elsewhere"), f"sqlite:///{stored.store.mlflow_db}")
    assert from_mlflow.eval_results(from_mlflow.winner()) == [held_out, test, retain]


def test_moved_data_resumes_and_only_a_changed_test_is_scored_again(stored):
    journal = stored.files(stored.winner()).journal.path
    before = journal.read_bytes()
    command("run", "sort.yaml")
    assert journal.read_bytes() == before
    write_rows(Path("test.csv"), [("thing", "kind"), *colours([200, 201])])
    assert "on data.test, 2 examples" in command("run", "sort.yaml").stdout
    write_data(Path("general.jsonl"), 7)
    with pytest.raises(InputError, match=r"the content of data\.retain"):
        command("run", "sort.yaml")


@pytest.mark.parametrize("objective", ["eval_loss", "exact_match"])
def test_a_classifier_that_always_says_yes_is_called_that_and_a_test_can_be_added_later(stored, tiny, objective):
    write_rows(Path("skewed.csv"), [("text", "label"), *((f"{n:03}", "n" if n % 5 == 0 else "y") for n in range(60))])
    settings = {"model.name": str(tiny), "data.train": "skewed.csv", "data.eval": "skewed.csv", "optimizer.lr": 0.02}
    settings |= {"train.steps": 20, "generation.max_new_tokens": 3, "search.objective": objective}
    printed = command("run", write_spec(Path("skewed.yaml"), settings)).stdout
    assert f"Best: trial 0, {objective}" in printed
    assert "Trial 0 does not beat always answering 'y'" in printed
    assert ("the winner does not beat a constant answer" in printed) == (objective == "exact_match")
    assert "Next step: The winner does not beat a constant answer" in printed
    with pytest.raises(InputError, match=r"data\.test: .*no such file"):
        command("run", "skewed.yaml", "--set", "data.test=missing.csv")
    printed = command("run", "skewed.yaml", "--set", "data.test=general.jsonl").stdout
    assert "Resuming skewed: 1 of 1" in printed and "on data.test, 6 examples" in printed


def test_evaluate_scores_a_whole_file_with_any_metric_outside_the_ranking(stored, stock):
    before, best = finesweep.trials("sort"), stored.winner()
    Path("own.py").write_text("def reds(answers, references):\n    return answers.count('r')\n")
    asked = ("--metric", "own:reds", "--metric", "exact_match", "--metric", "eval_bits_per_byte")
    found = json.loads(command("evaluate", "sort", "--data", "dev.csv", *asked, "--json").stdout)
    rows, loss = colours(range(70, 86)), found["metrics"]["eval_loss"]
    assert (found["examples"], found["overlap"]) == (16, 0)
    assert (loss["adapter"], loss["base"]) == pytest.approx([model.loss(rows) for model in stock], abs=1e-4)
    assert loss["interval"][0] < loss["adapter"] < loss["interval"][1]
    assert found["metrics"]["eval_bits_per_byte"]["adapter"] == pytest.approx(loss["adapter"] * 2 / 0.693147)
    assert found["metrics"]["own:reds"]["adapter"] == [stock[0].answer(text) for text, _ in rows].count("r")
    logged = Tracking(stored.store).client.get_run(best.run_id).data.metrics
    assert logged[f"evaluate/dev-{found['data_digest'][:8]}/eval_loss"] == loss["adapter"]
    assert logged["eval_loss"] == best.metrics["eval_loss"] and finesweep.trials("sort") == before

    elsewhere = {"store": "elsewhere", "tracking": f"sqlite:///{stored.store.mlflow_db}"}
    found = finesweep.evaluate("sort", "general.jsonl", metrics=[lambda answers, _: len(answers)], **elsewhere)
    assert found["metrics"]["<lambda>"]["adapter"] == 6
    assert found["metrics"]["eval_loss"]["adapter"] == pytest.approx(best.metrics["retain_loss"], abs=1e-5)
    assert "read by its own shape" in found["notices"][0]
    logged = Tracking(stored.store).client.get_run(best.run_id).data.metrics
    assert logged[f"evaluate/general-{found['data_digest'][:8]}/lambda"] == 6


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter.method": "prefix", "model.quantization": "int8"},
        {"adapter.method": "dora", "model.quantization": "nf4", "data.cutoff_len": 32},
        {"adapter.train_tokens": ["<end>"], "adapter.rslora": True},
        {"data.train": "story.txt", "data.eval": "story.txt", "data.cutoff_len": 32, "search.objective": "eval_loss"},
    ],
)
def test_evaluating_the_held_out_file_gives_what_the_trial_scored(stored, tiny, settings):
    Path("story.txt").write_text("".join(f"Chapter {n}. And then there were {n * n}.\n\n" for n in range(6)))
    given = {"model.name": str(tiny), "data.train": "general.jsonl", "data.eval": "general.jsonl", "train.steps": 2}
    given |= {"optimizer.lr": 0.01, "generation.max_new_tokens": 2, "search.objective": "bleu"} | settings
    (trial,) = finesweep.run(write_spec(Path("kinds.yaml"), given))
    for name, score in finesweep.evaluate("kinds", given["data.eval"])["metrics"].items():
        recorded = trial["metrics"][name], trial["metrics"][f"base_{name}"]
        assert (score["adapter"], score["base"]) == pytest.approx(recorded, abs=1e-4)
        assert score["interval"][0] <= score["adapter"] <= score["interval"][1]
    kinds = StoredSweep("kinds", stored.store)
    if ranked_by := kinds.answers(kinds.winner()):
        assert [e.answer for e in kinds.eval_results(kinds.winner())[0].answers] == [a.answer for a in ranked_by]


def test_with_only_the_loss_the_worst_answers_are_those_of_the_hardest_rows(stored, stock):
    printed = command("evaluate", "sort", "--data", "test.csv", "--metric", "eval_loss").stdout
    assert "prompt   Is 7 gggggg \n  right    b\n  adapter  g" in printed
    mislabelled = [(text, label) for (text, _), label in zip(colours(range(9)), "gbxryzbrw", strict=True)]
    write_rows(Path("wrong.csv"), [("thing", "kind"), *mislabelled])
    worst = finesweep.evaluate("sort", "wrong.csv", metrics=["eval_loss"])["worst"]
    hardest = sorted(mislabelled, key=lambda row: -stock[0].loss([row]))[:5]
    assert [(one["prompt"], one["reference"]) for one in worst] == [(PROMPT.format(t), label) for t, label in hardest]


def test_evaluate_gives_the_preference_accuracy_that_training_did(stored, tiny):
    pairs = ({"prompt": f"Say {n}", "chosen": "abc"[n % 3] * 2, "rejected": "cba"[n % 2] * 3} for n in range(20))
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
    data = {"train": "pairs.jsonl", "eval": "pairs.jsonl"}
    spec = {"name": "pairs", "model": {"name": str(tiny)}, "data": data, "train": {"loss": "dpo", "steps": 3}}
    (trial,) = finesweep.run(spec | {"generation": {"max_new_tokens": 2}})
    found = finesweep.evaluate("pairs", "pairs.jsonl")["metrics"]
    for name in ("preference_accuracy", "eval_loss"):
        assert found[name]["adapter"] == pytest.approx(trial["metrics"][name], abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "sort", "--data", "tset.csv"], "Did you mean 'test.csv'"),
        (["evaluate", "sort", "--data", "test.csv", "--metric", "acuracy"], "accuracy"),
        (["evaluate", "sort", "--data", "test.csv", "--metric", "tokens_per_second"], "measured in training"),
        (["evaluate", "sort", "--data", "test.csv", "--metric", "preference_accuracy"], "has none"),
        (["evaluate", "sort", "--data", "other.csv"], "lacks the templates' 'thing', 'kind'"),
        (["predict", "sort", "other.csv", "--out", "a.csv"], "no row can be answered"),
        (["predict", "sort", "test.csv", "--out", "a.xlsx"], "must end in"),
        (["predict", "sort", "test.csv", "--out", "test.csv", "--force"], "is the file to answer"),
        (["predict", "sort", "test.csv", "--out", "dev.csv"], "--force"),
        (["generate", "sort", "--raw", "--field", "thing=x"], "no --field"),
        (["final", "sort", "--set", "search.trials=3"], "searches nothing"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(stored, arguments, message):
    write_rows(Path("other.csv"), [("left", "right"), ("a", "b")])
    before = {path: path.read_bytes() for path in Path().glob("*.csv")}
    with pytest.raises(InputError, match=message):
        command(*arguments)
    assert before == {path: path.read_bytes() for path in Path().glob("*.csv")}


def test_generate_raw_skips_the_templates_and_the_system_prompt(stored, stock):
    found = json.loads(command("generate", "sort", "Hello", "--raw", "--json").stdout)
    assert found["messages"] == [{"role": "user", "content": "Hello"}]
    assert [found["adapter"], found["base"]] == [model.answer("Hello", raw=True) for model in stock]


@pytest.fixture
def memory_runs_out_once(warm_pool, monkeypatch):
    """The worker's first job ends so, after its first replies. Returns the batch size of each job."""
    worker, sizes = warm_pool.first(), []
    submit = worker.submit

    def failing(job):
        sizes.append(job.batch_size)
        messages = list(submit(job))
        if len(sizes) > 1:
            return messages
        failed = protocol.Failed(finding=Finding("oom_device", "full"), phase="eval", step=0, cause="error")
        return [next(message for message in messages if isinstance(message, protocol.Replied)), failed]

    monkeypatch.setattr(worker, "submit", failing)
    return sizes


def test_predict_answers_in_order_and_a_bad_row_costs_no_other(stored, stock, memory_runs_out_once):
    rows = [
        {"id": n, "thing": f"{'9' * (n % 7)} {COLOURS[n % 4]}", "answer": "mine", "system": "No"} for n in range(70)
    ]
    lines = list(map(json.dumps, rows))
    bad = {0: '{"thing": "cut', 9: '{"id": 9}', 30: json.dumps({"thing": "x" * 40_000}), 69: "oops"}
    Path("in.jsonl").write_text("".join(f"{bad.get(at, line)}\n" for at, line in enumerate(lines)))
    done = finesweep.predict("sort", "in.jsonl", "out.jsonl")
    written, answers = read_lines("out.jsonl"), {t: stock[0].answer(t) for t in {row["thing"] for row in rows}}
    assert (done["rows"], done["failed"], len(written)) == (70, 4, 70)
    assert memory_runs_out_once == [16, 4]
    for at, row in enumerate(written):
        if at in bad:
            assert row["answer"] is None and f"line {at + 1}: {row['error']}" in "".join(done["problems"])
        else:
            thing = rows[at]["thing"]
            assert row == {"id": at, "thing": thing, "given_answer": "mine", "system": "No", "answer": answers[thing]}


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_predict_goes_on_from_a_torn_row_but_not_from_another_job_or_an_edit(stored, out):
    rows = [(text, "=1+1" if at % 2 else '007\r\n"x"') for at, (text, _) in enumerate(colours(range(9)))]
    write_rows(Path("in.csv"), [("thing", "note"), *rows])
    out = Path(out)
    finesweep.predict("sort", "in.csv", out)
    whole = out.read_bytes()
    if out.suffix == ".csv":
        cells = list(csv.reader(io.StringIO(whole.decode(), newline="")))
        assert [row[1] for row in cells[:3]] == ["note", '007\n"x"', "'=1+1"]
    out.write_bytes(whole[: whole.index(b"4 rrrrrr") + 15])
    Path("in.csv").rename("moved.csv")
    assert finesweep.predict("sort", "moved.csv", out)["kept"] == 4 and out.read_bytes() == whole
    assert finesweep.predict("sort", "moved.csv", out)["kept"] == 9 and out.read_bytes() == whole
    with pytest.raises(InputError, match="not this trial's answers"):
        finesweep.predict("sort", "moved.csv", out, trial=1 - stored.winner().number)
    out.write_bytes(whole.replace(b"2 rrrrrr", b"2 edited"))
    with pytest.raises(InputError, match="row 3 differs"):
        finesweep.predict("sort", "moved.csv", out)


@given(st.sampled_from([Table, JsonLines]), st.lists(st.tuples(*[st.text('a"\r\n,=\u2028')] * 2)), st.data())
def test_whatever_is_left_of_an_output_splits_into_its_whole_rows(kind, cells, data):
    layout = kind(["text"])
    rows = [layout.opening({"text": text}) + layout.ending(answer, None) for text, answer in cells]
    left = b"".join(rows)[: data.draw(st.integers(0, sum(map(len, rows))))]
    expected = [row for at, row in enumerate(rows) if sum(map(len, rows[: at + 1])) <= len(left)]
    assert list(layout.rows(io.BytesIO(left))) == expected


def test_a_prompt_near_the_last_position_shortens_no_other_answer(stored):
    model = save_random_model(Path("short").absolute(), "gpt2", max_position_embeddings=64)
    spec = {"name": "short", "model": {"name": str(model)}, "data": {"train": "general.jsonl", "cutoff_len": 60}}
    finesweep.run(spec | {"train": {"steps": 1}, "generation": {"max_new_tokens": 8}})
    Path("both.txt").write_text(f"Hi\n{'x' * 41}\n")
    Path("one.txt").write_text("Hi\n")
    for name in ("both", "one"):
        assert finesweep.predict("short", f"{name}.txt", f"{name}.jsonl")["failed"] == 0
    assert read_lines("both.jsonl")[0] == read_lines("one.jsonl")[0]


def test_final_trains_the_winning_settings_on_everything_and_can_add_data(stored):
    (trial,) = finesweep.final("sort", overrides=["data.train=[train.csv, dev.csv]", "train.epochs=0.5"])
    final = StoredSweep("sort-final", stored.store)
    assert (final.winner().counts.examples, trial["metrics"]["steps"]) == (80, 5)
    assert final.winner().config.optimizer == stored.winner().config.optimizer
    assert "f1" in next(found for found in final.eval_results(final.winner()) if found.kind == "test").metrics
    with pytest.raises(InputError, match="--restart"):
        command("final", "sort", "--set", "train.steps=1")
    assert "Export the adapter" in command("final", "sort", "--set", "train.steps=1", "--restart").stdout
