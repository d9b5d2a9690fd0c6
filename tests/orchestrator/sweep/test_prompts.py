"""`data.prompt` and `data.system` in the space."""

import json

import pytest

import finesweep
from engine.errors import InputError
from orchestrator.results.stored import StoredSweep
from tests.support import read_jsonl, write_data, write_spec

PLAIN, POLITE, SYSTEM = "{prompt}", "Would you kindly: {prompt}", "You count."
FIXED = {"data.response": "{completion}", "search.sampler": "grid", "search.pruner": "none"}
FIXED |= {"generation.examples": 4, "generation.max_new_tokens": 4}


def test_each_trial_is_trained_scored_and_used_in_its_own_prompt(sweeps, command):
    test = write_data(sweeps.folder / "test.jsonl", 6, "Go up to {end} ({n}).")
    # The second prompt has the only learning rate that learns, and so wins.
    rates = [{"choices": [1e-9], "when": {"data.prompt": PLAIN}}, {"choices": [0.01], "when": {"data.prompt": POLITE}}]
    space = {"space.data.prompt": [PLAIN, POLITE], "space.optimizer.lr": rates, "optimizer.lr": None}
    space |= {"space.data.system": {"choices": [SYSTEM], "when": {"data.prompt": POLITE}}}
    settings = FIXED | space | {"data.test": str(test)}
    plain, polite = sweeps.run(settings)
    stored = StoredSweep("sweep", sweeps.store)
    assert stored.winner().number == polite.number and polite.config.data.system == SYSTEM
    asked = [[answer.prompt for answer in stored.answers(trial)] for trial in (plain, polite)]
    assert asked[1] == [POLITE.format(prompt=text) for text in asked[0]]
    assert finesweep.best("sweep")["leads"][0]["sample_margin"] > 0

    (alone,) = sweeps.run(FIXED | {"data.prompt": POLITE, "data.system": SYSTEM}, name="alone")
    assert alone.config_digest == polite.config_digest
    assert alone.metrics["eval_loss"] == pytest.approx(polite.metrics["eval_loss"])
    on_test = finesweep.evaluate("alone", test)["metrics"]["eval_loss"]["adapter"]
    assert stored.scores(polite)["test/eval_loss"] == pytest.approx(on_test)
    for result in finesweep.evaluate("sweep", top=2):
        own = stored.trial(result["trial"]).metrics["eval_loss"]
        assert result["metrics"]["eval_loss"]["adapter"] == pytest.approx(own, rel=1e-4)

    assert "loss on the held-out data is" in " ".join(command("export", "sweep", "--out", "out").split())
    exported = finesweep.load_spec("out/spec.yaml").data
    assert (exported.prompt, exported.system) == (POLITE, SYSTEM)
    for name in ("sweep", "alone"):
        finesweep.predict(name, test, f"{name}.jsonl")
    assert read_jsonl("sweep.jsonl") == read_jsonl("alone.jsonl")
    assert [turn["content"] for turn in finesweep.generate("sweep", "Hi")["messages"]] == [SYSTEM, POLITE[:-8] + "Hi"]
    command("final", "sweep")
    assert StoredSweep("sweep-final", sweeps.store).winner().config.data.prompt == POLITE

    command("replay", "sweep", "--trial", polite.number)
    runs = next(one for one in finesweep.compare("sweep") if one["trial"] == polite.number)["hardware"]
    assert next(iter(runs.values()))[1]["difference"] == pytest.approx(0, abs=1e-5)
    with pytest.raises(InputError, match="changes what is scored"):
        command("replay", "sweep", "--set", "data.system=Other")
    trials = json.loads(command("compare", "sweep:0", "sweep:1", "--data", test, "--json"))
    assert trials["sweeps"][0]["metrics"]["eval_loss"] == pytest.approx(on_test, rel=1e-4)


def test_a_sweep_is_extended_with_prompts_and_keeps_its_rows(sweeps, command):
    (first,) = sweeps.run(FIXED | {"data.prompt": POLITE, "data.cutoff_len": 200})
    settings = FIXED | {"space.data.prompt": [PLAIN, "Q: {prompt}"], "data.cutoff_len": 200}
    sweeps.run(settings)
    trials = sweeps.run(settings | {"space.data.prompt": ["Q: {prompt}", "Next: {prompt}"]})
    assert [trial.config.data.prompt for trial in trials] == [POLITE, PLAIN, "Q: {prompt}", "Next: {prompt}"]
    stored = StoredSweep("sweep", sweeps.store)
    assert len({tuple(answer.reference for answer in stored.answers(trial)) for trial in trials}) == 1
    found = finesweep.compare(["sweep:0", "sweep:1"])
    assert found["leads"][0]["size"] == pytest.approx(abs(first.metrics["eval_loss"] - trials[1].metrics["eval_loss"]))
    with pytest.raises(InputError, match="system: null before"):
        sweeps.run(settings | {"data.system": SYSTEM})


def test_a_longer_prompt_does_not_cut_the_held_out_answers(sweeps):
    space = {"space.data.system": [None, "Think it over. " * 4], "data.cutoff_len": 90, "train.steps": 1}
    trials = sweeps.run(space | {"search.sampler": "grid"})
    stored = StoredSweep("sweep", sweeps.store)
    one, other = (stored.row_scores(trial).held_out.tokens for trial in trials)
    assert one == other and trials[0].config.data.eval_cutoff_len > 90


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"space.data.prompt": [PLAIN, POLITE]}, "needs data.response too"),
        ({"space.data.prompt": [None, POLITE], "data.response": "{completion}"}, "needs data.prompt too"),
        ({"space.data.response": ["{a}", "{b}"], "data.prompt": PLAIN}, "cannot differ between trials"),
    ],
)
def test_a_space_that_cannot_be_read_is_refused(tmp_path, basics, settings, message):
    with pytest.raises(InputError, match=message):
        finesweep.load_spec(write_spec(tmp_path / "spec.yaml", basics | settings))
