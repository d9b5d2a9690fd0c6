"""Programs with no Trainer: what is ranked is what ran, and nothing of the user's is changed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import finesweep
from engine.errors import FinesweepError, InputError
from tests.support import write_spec

READS = """
    import helper
    rows = open("data/rows.txt").read()
    report(step=1, eval_loss=float(args["lr"]) * helper.SCALE * len(rows))
"""


def users_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "mlruns" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.suffix not in (".yaml", ".pyc")}


def give(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("scores", "result"),
    [
        ({4: 1.0, 8: None, 12: None}, "nonfinite"),
        ({4: 1.0, 8: "nan"}, "nonfinite"),
        ({0: 1.0}, "bad_config"),
        ({2: 2.0, 4: 1.0}, "bad_config"),
        ({1: None, 4: 1.0, 5: None, 8: None, 12: None}, "bad_config"),
        ({1: None, 5: 2.0, 6: None, 10: 1.5, 12: None}, 1.5),
        ({6: 2.0, 12: "0.5000"}, 0.5),
    ],
)
def test_a_stale_or_untrained_score_never_ranks(sweeps, script, scores, result):
    settings = script(f"""
        scores = {scores}
        for step in range(13):
            if step:
                report(step=step, loss=1 / step)
            if step in scores:
                report(step=step, eval_loss=scores[step])
    """)
    (trial,) = sweeps.run(settings)
    assert (trial.failure.mode if trial.failure else trial.metrics["eval_loss"]) == result
    assert trial.state == "complete" or "eval_loss" not in trial.metrics


def test_a_rewritten_metrics_file_ranks_by_its_last_value_under_any_name(sweeps, script):
    settings = script("""
        for step, score in enumerate([0.9, 0.8, 0.25], 1):
            with open(os.environ["FINESWEEP_METRICS"], "w") as file:
                json.dump({"step": step, "eval_ndcg@10": score}, file)
            time.sleep(0.15)
    """)
    (trial,) = sweeps.run(settings | {"search.objective": {"name": "eval_ndcg@10", "direction": "maximize"}})
    assert trial.metrics["eval_ndcg@10"] == 0.25


def test_equal_losses_with_other_scores_are_an_effect(sweeps, script):
    settings = script("""
        for step in range(1, 5):
            report(step=step, loss=1 / step)
        report(step=4, accuracy=float(args["threshold"]))
    """)
    settings |= {"search.objective": "accuracy", "args.threshold": 0.5}
    trials = sweeps.run(settings | {"args.threshold": None, "space.args.threshold": [0.75, 0.3]})
    assert [trial.metrics["accuracy"] for trial in trials] == [0.75, 0.3]
    with pytest.raises(InputError, match=r"args\.unused has no effect"):
        sweeps.run(settings | {"space.args.unused": [1, 2]}, name="other")


def test_a_trial_is_not_taken_for_as_long_as_one_with_another_batch_size(sweeps, script):
    settings = script("""
        for step in range(1, 64 // int(args["batch_size"]) + 1):
            time.sleep(0.01)
            report(step=step, loss=1 / step, eval_loss=1 / step + 0.1 / int(args["batch_size"]) ** 2)
    """)
    trials = sweeps.run(settings | {"space.args.batch_size": [8, 4, 2]})
    assert [(trial.state, trial.total_steps) for trial in trials] == [("complete", steps) for steps in (8, 16, 32)]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"helper.py": "SCALE = 2"}, "helper.py"),
        ({"data/rows.txt": "abd"}, "data/rows.txt"),
        ({"MODE": "other"}, "MODE in command.env"),
    ],
)
def test_trials_from_before_and_after_an_edit_are_not_ranked_together(sweeps, script, command, edit, named):
    give(sweeps.folder, {"helper.py": "SCALE = 1", "data/rows.txt": "abc"})
    env = {"MODE": "first-value", "MY_TOKEN": "old-token", "OMP_NUM_THREADS": "1"}
    settings = script(READS) | {"command.env": env}
    sweeps.run(settings | {"space.args.lr": [0.1]})

    give(sweeps.folder, {"helper.py": "# A comment changes nothing.\nSCALE  =  1"})
    settings["command.env"] = env | {"MY_TOKEN": "new-token", "OMP_NUM_THREADS": "2"}
    assert len(sweeps.run(settings | {"space.args.lr": [0.1, 0.2]})) == 2

    if "MODE" in edit:
        settings["command.env"] = env | edit
    else:
        give(sweeps.folder, edit)
    settings["space.args.lr"] = [0.1, 0.2, 0.3]
    with pytest.raises(InputError, match=f"{named} has changed since trial 0 ran"):
        sweeps.run(settings)
    with pytest.raises(InputError, match=f"cannot be replayed, since {named}"):
        finesweep.replay("sweep.yaml")
    assert len(sweeps.run(settings | {"command.check_comparable": False})) == 3


def test_an_edit_during_the_sweep_stops_it(sweeps, script):
    settings = script("""
        report(step=1, eval_loss=float(args["lr"]))
        os.system("echo pass >> train.py")
    """)
    with pytest.raises(InputError, match=r"train\.py has changed since trial 0 ran"):
        sweeps.run(settings | {"space.args.lr": [0.1, 0.2]})


@pytest.mark.parametrize("name", ["label_smoothing_factor", "dpo_beta", "loss.label-smoothing"])
def test_a_loss_is_not_ranked_across_its_own_formula(sweeps, script, name):
    settings = script("") | {f"space.args.{name}": [0.0, 0.1]}
    with pytest.raises(InputError, match="eval_loss does not compare across"):
        finesweep.plan(write_spec(sweeps.folder / "plan.yaml", settings), store=sweeps.store.root)
    with pytest.raises(InputError, match="eval_loss does not compare across"):
        sweeps.run(settings)
    by_accuracy = write_spec(sweeps.folder / "plan.yaml", settings | {"search.objective": "eval_accuracy"})
    assert finesweep.plan(by_accuracy, store=sweeps.store.root)["warnings"] == []


def test_the_users_files_stay_and_the_program_reads_back_what_it_wrote(sweeps, script, command):
    give(sweeps.folder, {"model/weights.pt": "mine", "model/notes.txt": "mine", "results.csv": "mine\n", "a.json": "0"})
    settings = script("""
        Path("model/weights.pt").write_text(args["lr"])
        with open("results.csv", "a") as file:
            file.write(args["lr"])
        (output / "new.json").write_text("1")
        os.replace(output / "new.json", "a.json")
        shutil.copytree("model", output / "copied")
        assert (output / "copied/weights.pt").read_text() == args["lr"] and (output / "copied/notes.txt").exists()
        assert open("results.csv").read() == "mine\\n" + args["lr"] and json.load(open("a.json")) == 1
        shutil.rmtree(output / "copied")
        report(step=1, eval_loss=float(args["lr"]))
    """)
    before = users_files(sweeps.folder)
    assert [trial.state for trial in sweeps.run(settings | {"space.args.lr": [0.1, 0.2]})] == ["complete"] * 2
    assert users_files(sweeps.folder) == before
    finesweep.export("sweep", "out")
    assert users_files(Path("out")).keys() == {"README.md", "train_again.sh", "model/weights.pt"}
    assert Path("out/model/weights.pt").read_text() == "0.1"


@pytest.mark.parametrize(
    "line", ["shutil.rmtree('old', ignore_errors=True)", "Path('old/a.txt').unlink()", "os.rename('old', 'older')"]
)
def test_a_program_that_removes_the_users_files_is_stopped_first(sweeps, script, line):
    give(sweeps.folder, {"old/a.txt": "mine"})
    with pytest.raises(InputError, match=r"old.*which was there before the sweep.*\{output\}"):
        sweeps.run(script(line))
    assert (sweeps.folder / "old" / "a.txt").read_text() == "mine"


def test_a_file_that_an_earlier_run_made_is_still_the_programs_own(sweeps, script):
    settings = script("""
        with open(args["log"], "a") as file:
            print(args["lr"], file=file)
        report(step=1, eval_loss=len(open(args["log"]).readlines()))
    """)
    for rates in ([0.1], [0.1, 0.2, 0.3]):
        sweeps.run(settings | {"args.log": "calls.txt", "space.args.lr": rates})
    assert (sweeps.folder / "calls.txt").read_text().split() == ["0.1", "0.2", "0.3"]


def test_a_second_attempt_finds_what_the_first_left(sweeps, script):
    settings = script("""
        state = output / "state"
        first = int(state.read_text()) + 1 if state.exists() else 1
        for step in range(first, 7):
            report(step=step, loss=1 / step, eval_loss=first)
            state.write_text(str(step))
            if step == 3:
                os.kill(os.getpid(), 9)
    """)
    (trial,) = sweeps.run(settings)
    assert (trial.state, trial.metrics["eval_loss"], trial.metrics["steps"]) == ("complete", 4, 6)


def test_a_program_that_wrote_nothing_has_no_export(sweeps, script, command):
    sweeps.run(script("report(step=1, eval_loss=1)"))
    with pytest.raises(FinesweepError, match="has no weights, so nothing was exported"):
        finesweep.export("sweep", "out")
    assert not Path("out").exists()


@pytest.mark.parametrize("through_shell", [False, True])
def test_a_program_in_another_environment_calls_that_ones_launcher(sweeps, script, through_shell):
    home = sweeps.folder / "env" / "bin"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home.parent], check=True)
    (home / "torchrun").write_text("#!/bin/sh\n")
    (home / "torchrun").chmod(0o755)
    settings = script("(output / 'found').write_text(shutil.which('torchrun')); report(step=1, eval_loss=1)")
    run = ["sh", "-c", "env/bin/python train.py"] if through_shell else ["env/bin/python", "train.py"]
    activated = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    (trial,) = sweeps.run(settings | {"command.run": run, "command.env": activated})
    assert (sweeps.adapter(trial) / "found").read_text() == str(home / "torchrun")
