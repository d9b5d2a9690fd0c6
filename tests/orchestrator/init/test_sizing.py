"""What `init` tells the model, and how large a sweep it writes for the data and the machine."""

import json
import re

import pytest

import finesweep
from engine.config import FileSource
from engine.data.sources import read_sources
from orchestrator.init.machine import Machine
from orchestrator.init.sizing import BUDGET_SECONDS, Cost, Needs, size_within
from orchestrator.init.starter import starter
from orchestrator.spec.loading import read_spec
from tests.support import use_pool, write_jsonl

CPU = Machine("cpu", "a CPU", 16)
NEEDS = Needs(batch_size=8, fewest_steps=40, ample_steps=300, held_out=100, prefers=False)


@pytest.fixture
def drafted(tmp_path):
    def drafted(rows, machine=CPU):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return starter(FileSource(path=str(data)), tmp_path, {"data.train": str(data)}, machine)

    return drafted


@pytest.fixture
def system_prompt(drafted, tmp_path):
    """Return what the model is told, after the spec has been written and read again."""

    def system_prompt(rows):
        return next(read_sources(read_spec(drafted(rows).text(), tmp_path / "a.yaml").data)).system_prompt

    return system_prompt


def labelled(labels, count=400, text="Text"):
    return [{"text": f"{text} {n}", "label": labels[n % len(labels)]} for n in range(count)]


def answered(answer, count=400):
    return [{"prompt": f"Item {n}?", "completion": answer(n)} for n in range(count)]


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        (labelled(["spam", "Ham"]), "Answer with one of these labels: Ham, spam."),
        (labelled(["体育", "财经"]), "Answer with one of these labels: 体育, 财经."),
        (labelled(["{text}", "a, b", "#c: '${D}'"]), "Answer with one of these labels:\n#c: '${D}'\na, b\n{text}"),
        (labelled(["{{x}}", "}"]), "Answer with one of these labels: {{x}}, }."),
        (
            labelled(["wants us to call back at once", "wants us to write back at once"]),
            "Answer with one of these labels:\nwants us to call back at once\nwants us to write back at once",
        ),
        (labelled([f"kind_of_request_{n}" for n in range(77)]), "Answer with only the label."),
        (labelled([f"kind{n}" for n in range(300)], 1500), "Answer with only the label."),
        (
            answered(lambda n: json.dumps({"id": n, "{a}": 1} | ({"rare": 1} if n == 7 else {}))),
            "Answer with a JSON object. Its possible fields are: id, {a}, rare.",
        ),
        (answered(lambda n: json.dumps({f"Person {n}": n})), "Answer with only JSON."),
        (
            answered(lambda n: json.dumps([{"x": n, "y": 0}])),
            "Answer with a JSON list of objects. Their possible fields are: x, y.",
        ),
        (
            answered(lambda n: json.dumps(["b", "a"][n % 2 :])),
            "Answer with a JSON list of all of these labels that apply: a, b.",
        ),
        (
            answered(lambda n: ["Red, big", "Red", "old, big", "old, Red"][n % 4]),
            "Answer with all of these labels that apply: big, old, Red.",
        ),
        (answered(str), "Answer with only a number."),
        (answered(lambda n: f"So.\n#### {n}"), None),
        (answered(lambda n: f"It is the one with the number {n} on it."), None),
        (answered(lambda n: f"Please write to our office number {n % 8}, who will help."), None),
    ],
)
def test_the_model_is_told_its_task(system_prompt, rows, told):
    assert system_prompt(rows) == told


def test_a_system_prompt_in_any_row_is_left_alone(drafted):
    rows = answered(lambda n: "ab"[n % 2])
    rows[-1]["system"] = "Mine."
    settings = drafted(rows).settings
    assert settings["search.objective"] == "f1" and "data.system" not in settings


def test_the_cutoff_has_room_for_the_labels(drafted):
    assert drafted(labelled([f"kind_of_request_{n}" for n in range(30)])).settings["data.cutoff_len"] == 256


def test_more_classes_need_a_longer_trial_and_more_held_out_examples(drafted):
    few, many = (drafted(labelled([f"k{n}" for n in range(count)], 2000)).needs for count in (3, 60))
    assert (few.fewest_steps * few.batch_size, few.held_out) == (320, 100)
    assert many.fewest_steps * many.batch_size >= 50 * 60 and many.held_out == 180


def test_a_small_file_is_not_trained_on_without_end(drafted):
    needs = drafted(labelled(["a", "b"], 40)).needs
    assert needs.ample_steps * needs.batch_size == 6 * 32


def test_long_texts_need_as_many_examples_as_short_ones(drafted):
    short, long = (drafted(labelled(["a", "b"], text=text)).needs for text in ("Text", "Some words. " * 120))
    assert long.batch_size < short.batch_size
    assert long.fewest_steps * long.batch_size == short.fewest_steps * short.batch_size


def test_a_long_prefix_that_all_examples_share_does_not_shrink_the_batch(drafted):
    rows = answered(lambda n: f"It is number {n}.")
    shared = drafted([row | {"system": "Be brief. " * 100} for row in rows]).needs
    own = drafted([row | {"system": f"{n}: " + "Be brief. " * 100} for n, row in enumerate(rows)]).needs
    assert (shared.batch_size, own.batch_size) == (4, 2)


def test_repeated_prompts_need_more_held_out_rows(drafted):
    once, thrice = (
        drafted([{"prompt": f"Item {n // times}?", "completion": f"It is number {n}."} for n in range(600)]).needs
        for times in (1, 3)
    )
    assert thrice.held_out == 3 * once.held_out


def costing(step_seconds):
    """A machine on which scoring 32 examples takes as long as a step."""

    def cost_of(size):
        training = size.steps * step_seconds
        evaluation = size.held_out / 32 * step_seconds
        trainings = (size.trials or 5) + 6 * size.confirms
        return Cost(trainings * (training + size.evaluations * evaluation) + 4 * evaluation, training, evaluation)

    return cost_of


@pytest.mark.parametrize(
    ("backend", "step_seconds", "trials", "held_out", "confirms"),
    [
        ("cpu", 0.01, None, 256, False),
        ("cpu", 0.21, None, 100, False),
        ("cpu", 1.5, 3, 100, False),
        ("cpu", 3, 2, 100, False),
        ("cpu", 7, 1, 100, False),
        ("cuda", 0.5, None, 256, True),
        ("cuda", 1.2, None, 256, False),
        ("cuda", 8, 3, 100, False),
    ],
)
def test_a_slower_machine_gets_fewer_trials_that_fill_its_time(backend, step_seconds, trials, held_out, confirms):
    cost_of = costing(step_seconds)
    size = size_within(NEEDS, backend, cost_of)
    assert (size.trials, size.held_out, size.confirms) == (trials, held_out, confirms)
    assert size.steps >= NEEDS.fewest_steps and cost_of(size).sweep <= BUDGET_SECONDS[backend]
    assert size.steps == NEEDS.ample_steps or cost_of(size).sweep > 0.9 * BUDGET_SECONDS[backend]


def test_a_machine_that_is_too_slow_still_gets_a_trial_that_can_learn():
    size = size_within(NEEDS, "cpu", costing(100))
    assert (size.trials, size.steps) == (1, NEEDS.fewest_steps)


def test_init_states_the_time_that_plan_predicts(tmp_path, tiny, warm_pool, monkeypatch):
    """The model is so large that no machine's speed changes the answer. Neither command needs its weights."""
    use_pool(monkeypatch, warm_pool)
    large = tmp_path / "large"
    large.mkdir()
    for file in set(tiny.iterdir()) - set(tiny.glob("*.safetensors")):
        (large / file.name).write_bytes(file.read_bytes())
    config = json.loads((tiny / "config.json").read_text()) | {"hidden_size": 1024, "intermediate_size": 2**23}
    (large / "config.json").write_text(json.dumps(config))
    data = write_jsonl(tmp_path / "rows.jsonl", labelled(["a", "b"]))
    monkeypatch.setattr("orchestrator.init.measuring.device_speed", lambda _: lambda _: 1.5e14 / 1000)
    monkeypatch.setattr("orchestrator.runners.engine.plan.device_speed", lambda _: lambda _: 1.5e14 / 1000)

    notices = " ".join(finesweep.init(tmp_path / "a.yaml", data=data, model=str(large))["notices"])
    hours, minutes = re.search(r"takes about (\d+)h(\d+)m on .*1 trial of 40 steps", notices).groups()
    assert "A shorter run is unlikely to learn" in notices and "does not fit" in notices
    assert finesweep.load_spec(tmp_path / "a.yaml").search.time is None
    with pytest.raises(finesweep.FinesweepError, match="no configuration fits") as refused:
        finesweep.plan(tmp_path / "a.yaml", tmp_path / "store")
    assert 3600 * int(hours) + 60 * int(minutes) == pytest.approx(
        refused.value.result["time"]["sweep_seconds"], abs=400
    )


def test_the_predicted_time_includes_the_baselines_and_the_confirming_seeds(sweeps, basics):
    def seconds(settings):
        spec = basics | {"search.objective": "rouge_l", "space.optimizer.lr": [0.01, 0.02], "search.pruner": "none"}
        time = finesweep.plan(spec | settings, sweeps.store.root, memory="24GiB")["time"]
        return time["sweep_seconds"], time["trial_seconds"]

    (whole, trial), (no_shots, _) = seconds({}), seconds({"baseline.examples": 0})
    assert whole > no_shots > 2 * trial
    assert seconds({"search.confirm": 3})[0] == pytest.approx(whole + 6 * trial)
