"""`compare` on sweeps, adapters, models and files of answers, against plain `transformers` and `peft`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import finesweep
from engine.errors import InputError, RequirementError
from engine.model.libraries import peft, transformers
from orchestrator.inference import compare
from orchestrator.results.stored import StoredSweep
from tests.support import read_jsonl, write_jsonl

PROMPT = "Is {thing} "
SETTINGS = {"data.prompt": PROMPT, "data.response": "{kind}", "search.objective": "accuracy", "train.steps": 80}
SETTINGS |= {"generation.max_new_tokens": 3, "train.eval_every": 80, "train.batch_size": 8}


def things(numbers):
    return [{"thing": f"{n} {'rgb'[n % 3] * 6}", "kind": "rgb"[n % 3]} for n in numbers]


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def stock_loss(base, adapter, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    losses = []
    for row in rows:
        messages = [{"role": "user", "content": PROMPT.format(**row)}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(
            text + row["kind"] + tokenizer.eos_token, add_special_tokens=False, return_tensors="pt"
        ).input_ids
        with torch.no_grad():
            losses.append(torch.nn.functional.cross_entropy(model(ids).logits[0, -3:-1], ids[0, -2:]).item())
    return sum(losses) / len(losses)


@pytest.fixture
def mine(sweeps, command):
    settings = SETTINGS | {"data.train": str(write_jsonl(sweeps.folder / "train.jsonl", things(range(60))))}
    sweeps.run(settings, name="mine")
    return settings


@pytest.fixture
def asked(monkeypatch):
    """The name and the number of rows of each file that a model was given."""
    jobs = []
    ask_about = compare.ask_about

    def counting(model, sample, *arguments, **options):
        jobs.append((sample.name, len(read_jsonl(sample.file.path))))
        return ask_about(model, sample, *arguments, **options)

    monkeypatch.setattr(compare, "ask_about", counting)
    return jobs


def by_name(found):
    return {one["name"]: one for one in found["sweeps"]}


def test_outside_adapters_and_models_score_as_in_stock_peft(sweeps, mine, tiny, asked):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny), settings).save_pretrained("outside")
    shutil.copytree("outside", "moved")
    saved = json.loads(Path("moved/adapter_config.json").read_text()) | {"base_model_name_or_path": "/gone/model"}
    Path("moved/adapter_config.json").write_text(json.dumps(saved))
    new = things(range(100, 112))
    test = write_jsonl(sweeps.folder / "test.jsonl", new + things(range(60)))

    found = finesweep.compare(["mine", "outside", "./moved", tiny, "mine:0"], data=test, metrics="eval_loss")
    entries = by_name(found)
    assert (found["rows"], found["left_out"]["trained_on"], entries["mine"]["trained_on"]) == (24, 48, 48)
    assert [entries[name]["kind"] for name in ("mine:0", "outside", str(tiny))] == ["trial", "adapter", "model"]
    assert entries["outside"]["trained_on"] is None and "not known whether" in found["reasons"][-1]
    # The sweep has scored its 12 held-out rows, and a copy is the same candidate.
    assert asked == [("mine", 12), ("outside", 24), (str(tiny), 24)]

    found = finesweep.compare(["mine", "outside", tiny], data=new, metrics="eval_loss")
    assert len(asked) == 3
    own = sweeps.store.trial("mine", 0) / "artifacts" / "adapter"
    for name, adapter in {"mine": own, "outside": "outside", str(tiny): None}.items():
        assert by_name(found)[name]["metrics"]["eval_loss"] == pytest.approx(stock_loss(tiny, adapter, new), rel=1e-4)
    assert [lead["verdict"] for lead in found["leads"]] == ["clear", "clear"]

    templates = {"data.prompt": PROMPT, "data.response": "{kind}"}
    alone = finesweep.compare(["outside", tiny], data=new, metrics="eval_loss", overrides=templates)
    assert by_name(alone)["outside"]["metrics"] == pytest.approx(by_name(found)["outside"]["metrics"])


def test_a_file_of_answers_is_paired_row_by_row_and_gates(sweeps, mine, command, asked):
    rows = things(range(100, 130))
    test = write_csv("test.csv", rows)
    finesweep.predict("mine", test, "own.csv")
    own = [row["answer"] for row in csv.DictReader(Path("own.csv").read_text().splitlines())]
    same = finesweep.compare(["mine", "own.csv"], data=test)
    assert same["leads"][0]["size"] == 0 and same["leads"][0]["verdict"] == "tied"
    assert (same["changes"][0]["fixed"], same["changes"][0]["broke"]) == (0, 0)

    # It is right only on one class, lacks three rows, and is in another order.
    theirs = [{"thing": row["thing"], "answer": "r" if row["kind"] == "r" else "<b>no</b>"} for row in rows[3:]]
    write_csv("vendor.csv", theirs[::-1])
    found = json.loads(command("compare", "mine", "vendor.csv", "--data", test, "--json", "--out", "page.html"))
    right = [(answer == row["kind"], row["kind"] == "r") for answer, row in zip(own[3:], rows[3:], strict=True)]
    entries = by_name(found)
    assert entries["mine"]["metrics"]["accuracy"] == pytest.approx(sum(ours for ours, _ in right) / 27)
    assert entries["vendor.csv"]["metrics"]["accuracy"] == pytest.approx(1 / 3)
    assert (found["rows"], found["left_out"]["unanswered"], entries["vendor.csv"]["unanswered"]) == (27, 3, 3)
    (changes,) = found["changes"]
    assert (changes["fixed"], changes["broke"]) == (right.count((True, False)), right.count((False, True)))
    assert changes["fixed"] == sum(part["fixed"] for part in changes["parts"] if part["name"] != "r") > 0
    page = Path("page.html").read_text()
    assert "&lt;b&gt;no&lt;/b&gt;" in page and "<b>no" not in page
    assert "Against vendor.csv, mine fixed" in command("compare", "mine", "vendor.csv", "--data", test)
    assert asked == [("mine", 30)]

    assert finesweep.compare(["mine", "vendor.csv"], data=test, require=["lead_low>0", "accuracy>0.4"])["comparable"]
    with pytest.raises(RequirementError, match=r"vendor.csv misses lead>=0") as missed:
        finesweep.compare(["vendor.csv", "mine"], data=test, require="lead>=0")
    assert missed.value.result["sweeps"][0]["name"] == "mine"
    with pytest.raises(InputError, match="csv holds answers"):
        finesweep.compare(["mine", "vendor.csv"], data=test, metrics="eval_loss")

    # With no file, the rows are the held-out ones, which the sweep has answered.
    write_jsonl(Path("all.jsonl"), [row | {"answer": row["kind"]} for row in things(range(60))])
    found = finesweep.compare(["mine", "all.jsonl"])
    winner = StoredSweep("mine", sweeps.store).winner()
    assert found["rows"] == 12 and by_name(found)["mine"]["metrics"]["accuracy"] == winner.metrics["accuracy"]
    assert len(asked) == 1


def test_sweeps_with_other_prompts_or_splits_compare_on_rows_that_neither_trained_on(sweeps, mine, asked):
    quick = mine | {"train.steps": 2}
    (reworded,) = sweeps.run(quick | {"data.prompt": "Colour of {thing}?", "data.system": "Sort."}, name="reworded")
    found = finesweep.compare(["mine", "reworded"])
    assert found["comparable"] and found["rows"] == 12 and found["leads"][0]["sample_margin"] is not None
    assert by_name(found)["reworded"]["metrics"]["accuracy"] == reworded.metrics["accuracy"] and not asked

    more = write_jsonl(sweeps.folder / "more.jsonl", things(range(100)))
    sweeps.run(quick | {"data.train": str(more), "data.seed": 1}, name="more")
    held_out = [
        {row["messages"][0]["content"] for row in read_jsonl(sweeps.store.sweep(name) / "held_out.jsonl")}
        for name in ("mine", "more")
    ]
    new_to_both = {text for text in held_out[1] if text in held_out[0] or int(text.split()[1]) >= 60}
    found = finesweep.compare(["mine", "more"])
    assert found["rows"] == len(new_to_both)
    assert found["left_out"]["trained_on"] == len((held_out[0] | held_out[1]) - new_to_both)
    assert asked == [("mine", len(new_to_both - held_out[0]))]

    test = str(write_jsonl(sweeps.folder / "test.jsonl", things(range(200, 209))))
    for seed, name in enumerate(("one", "two")):
        sweeps.run(quick | {"data.test": test, "seed": seed}, name=name)
    found = finesweep.compare(["one", "two"])
    assert (found["source"], found["rows"], len(asked)) == ("data.test", 9, 1)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["./nowhere", "a.csv"], "no such file or folder"),
        (["empty", "a.csv"], "neither a peft adapter nor a model"),
        (["a.csv", "a.csv"], "name each candidate once"),
        (["a.csv"], "name another candidate"),
        (["a.csv", "b.csv"], "Give --data FILE"),
    ],
)
def test_candidates_that_cannot_be_compared_are_refused(sweeps, command, names, message):
    Path("empty").mkdir()
    for name in ("a.csv", "b.csv"):
        write_csv(name, [{"prompt": "Hi", "answer": "Hello"}])
    with pytest.raises(InputError, match=message):
        finesweep.compare(names)
