"""Sweeps of the user's own program."""

import json
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

import finesweep
from engine.errors import InputError, OutsideError
from orchestrator.report.progress import SweepProgress
from orchestrator.store.ledger import read_trials
from tests.orchestrator.clusters import Cluster
from tests.programs import TRANSFORMERS_4, needs_programs
from tests.support import COMMAND, ROOT, wait_for, write_jsonl, write_spec

PROGRAMS = ROOT / "tests" / "commands"
PLAIN = {"command.run": [sys.executable, str(PROGRAMS / "plain.py"), "{args}"]}
GRID = {"search.sampler": "grid"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node={devices}", "--master_addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def no_model_or_data(sweeps):
    sweeps.basics = {}


@pytest.fixture
def trainer(tiny):
    args = {"model": str(tiny), "max_steps": 8, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    args |= {"eval_strategy": "steps", "eval_steps": 100, "use_cpu": True, "report_to": "none"}
    return {"command.run": [sys.executable, str(PROGRAMS / "train.py"), "{args}"]} | {
        f"args.{name}": value for name, value in args.items()
    }


def running(marker):
    return [one for one in psutil.process_iter(["cmdline"]) if marker in (one.info["cmdline"] or ())]


def seen(sweeps, trial):
    return json.loads((sweeps.adapter(trial) / "seen.json").read_text())


def test_a_program_with_no_trainer_is_ranked_stopped_replayed_and_exported(sweeps, command):
    space = {
        "space.args.lr": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6],
        "search.objective": {"name": "my/score", "direction": "maximize"},
    }
    settings = PLAIN | GRID | space | {"args.steps": 16, "args.sleep": 0.04, "command.env": {"PLACE": "{output}"}}
    trials = sweeps.run(settings)
    assert [trial.state for trial in trials] == ["complete"] * 2 + ["pruned"] * 4
    assert trials[0].metrics["my/score"] == -1 / 16 and "cannot resume" in sweeps.output
    found = seen(sweeps, trials[0])
    assert found["folder"] == str(sweeps.folder) and found["env"]["PLACE"] == found["env"]["FINESWEEP_OUTPUT"]
    assert "TQDM_DISABLE" not in found["env"]
    run = sweeps.mlflow.get_run(trials[0].run_id)
    assert run.data.params["args.lr"] == "0.1" and "optimizer.lr" not in run.data.params

    assert finesweep.best("sweep")["params"] == {"args.lr": 0.1}
    assert "Widen it" in command("best", "sweep") and "my/score" in command("trials", "sweep")
    (replay,) = finesweep.replay("sweep", trials=[5], overrides={"args.steps": 4})
    assert (replay["metrics"]["my/score"], replay["changes"]) == (-0.75, {"args.steps": 4})
    assert "with args.steps=4" in command("compare", "sweep")
    command("report", "sweep", "--out", "report.html")
    assert "my/score" in Path("report.html").read_text()
    for force in ((), ("--force",)):
        assert "was not checked" in command("export", "sweep", "--out", "out", *force)
    assert json.loads(Path("out/seen.json").read_text()) == found
    with pytest.raises(InputError, match="`model` and `data`"):
        finesweep.evaluate("sweep", "any.csv")
    with pytest.raises(InputError, match=r"args\.steps: 16 before, 8 now"):
        sweeps.run(settings | {"args.steps": 8})


def test_the_first_trial_has_the_values_of_the_users_own_config(sweeps, command):
    (sweeps.folder / "own.yaml").write_text("learning_rate: 3e-4\nrank: 16\nscheduler: linear\nlora: {dora: true}\n")
    space = {"learning_rate": {"low": 1e-5, "high": 1e-2, "log": True}, "rank": [4, 16]}
    space |= {"scheduler": ["cosine", "linear"], "lora.dora": [False, True]}
    settings = {"command.run": "train {config}", "command.config": "own.yaml"}
    write_spec(sweeps.folder / "s.yaml", settings | {f"space.args.{name}": values for name, values in space.items()})
    first = json.loads(command("plan", "s.yaml", "--json"))["params"]
    assert first == {"args.learning_rate": 3e-4, "args.rank": 16, "args.scheduler": "linear", "args.lora.dora": True}


def test_two_values_that_score_alike_do_not_stop_the_sweep_once_a_third_has_differed(sweeps):
    trials = sweeps.run(PLAIN | GRID | {"space.args.lr": [0.1, 0.0, 0.2], "search.pruner": "none"})
    assert trials[0].metrics["eval_loss"] < trials[1].metrics["eval_loss"] == trials[2].metrics["eval_loss"]


def test_printed_losses_are_read(sweeps):
    (trial,) = sweeps.run(PLAIN | {"args.prints": True})
    assert (trial.metrics["eval_loss"], trial.metrics["steps"]) == (1.125, 8)
    assert sweeps.curve(trial, "train_loss")[4] == 0.25


def test_a_broken_environment_costs_no_trial_and_the_command_can_be_corrected(sweeps):
    for broken, words in (
        ({"command.run": "no-such-program {args}"}, "cannot be run"),
        ({"args.error": "ModuleNotFoundError: No module named 'x'"}, "has no x"),
    ):
        with pytest.raises(OutsideError, match=words):
            sweeps.run(PLAIN | broken)
    assert [(trial.number, trial.state) for trial in sweeps.run(PLAIN)] == [(0, "complete")]


def test_a_failure_has_a_remedy_in_the_programs_own_words(sweeps):
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
    (trial,) = sweeps.run(PLAIN | {"args.error": error, "args.per_device_train_batch_size": 8})
    assert trial.failure.mode == "oom_device" and "`per_device_train_batch_size`, now 8" in trial.failure.remedy
    assert "execution." not in trial.failure.remedy and "model." not in trial.failure.remedy


def test_with_no_objective_the_sweep_stops_after_one_trial(sweeps):
    (trial,) = sweeps.run(PLAIN | GRID | {"search.objective": "eval_accuracy", "space.args.lr": [0.1, 0.2]})
    assert "without reporting eval_accuracy" in trial.failure.evidence and "FINESWEEP_METRICS" in trial.failure.remedy


def test_a_command_from_a_server_is_never_run(sweeps, tmp_path):
    settings = PLAIN | GRID | {"space.args.lr": [0.1, 0.2]}
    sweeps.run(settings)
    server = {"tracking": f"sqlite:///{sweeps.store.mlflow_db}", "store": tmp_path / "empty"}
    with pytest.raises(InputError, match="never run"):
        finesweep.replay("sweep", **server)
    for changed, words in (
        ({"args.steps": 3}, r"differs.*args\.steps"),
        ({"space.args.lr": [0.3]}, "not in your spec"),
    ):
        with pytest.raises(InputError, match=words):
            finesweep.replay(write_spec(tmp_path / "sweep.yaml", settings | changed), **server)
    assert finesweep.replay(write_spec(tmp_path / "sweep.yaml", settings), **server)[0]["state"] == "complete"


@pytest.mark.parametrize("ending", ["done", "stall", signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(sweeps, ending):
    marker = uuid.uuid4().hex
    settings = PLAIN | {"args.child": marker, "args.sleep": 0.05 if ending == "done" else 3600}
    if isinstance(ending, str):
        (trial,) = sweeps.run(settings | {"limits.stall_time": "3s"})
        assert (trial.failure and trial.failure.mode) == ("timeout" if ending == "stall" else None)
    else:
        spec = write_spec(sweeps.folder / "sweep.yaml", settings)
        with subprocess.Popen([*COMMAND, "run", spec], cwd=sweeps.folder, stdout=subprocess.DEVNULL) as sweep:
            wait_for(lambda: len(running(marker)) == 2)
            sweep.send_signal(ending)
    wait_for(lambda: not running(marker), seconds=10)


def test_it_runs_on_dask(sweeps, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add("one")
        trials = sweeps.run(PLAIN | GRID | {"space.args.lr": [0.2, 0.1]}, cluster=cluster.address)
    assert trials[1].metrics["eval_loss"] == 1.125 and seen(sweeps, trials[1])["words"] == ["--lr", "0.1"]


def test_a_trainer_pauses_survives_a_kill_and_ends_with_the_unbroken_loss(sweeps, trainer, monkeypatch):
    settings = trainer | {
        "args.max_steps": 16,
        "args.hub_token": "hidden-token",
        "command.env": {"MY_SECRET": "hidden-env"},
    }
    (unbroken,) = sweeps.run(settings, name="unbroken")
    stepped = SweepProgress.stepped
    marker = uuid.uuid4().hex
    killed = []

    def kill_once(progress, trial, step, loss):
        if (trial.number, step) == (1, 12) and not killed:
            killed.extend(running(marker))
            killed[0].kill()
        stepped(progress, trial, step, loss)

    monkeypatch.setattr(SweepProgress, "stepped", kill_once)
    monkeypatch.setattr("orchestrator.runners.command.run.CommandRun._is_worth_pausing", lambda *_: True)
    slow = {"args.note": marker, "args.sleep": 0.1, "execution.save_every": 0.01}
    other, winner = sweeps.run(settings | GRID | slow | {"space.args.max_grad_norm": [1e-12, 1.0]})
    assert "Trial 1 paused at step 2" in sweeps.output and "killed from outside" in sweeps.output
    assert sweeps.output.count("Trial 1: continuing from its checkpoint") == 2
    assert winner.metrics["eval_loss"] == unbroken.metrics["eval_loss"] < other.metrics["eval_loss"]
    assert sweeps.curve(winner, "train_loss") == sweeps.curve(unbroken, "train_loss")
    assert winner.versions.keys() >= {"torch", "transformers", "peft"} and winner.metrics["peak_memory_gib"] > 0.1
    assert (sweeps.adapter(winner) / "adapter_model.safetensors").exists()
    assert not list(sweeps.folder.rglob("checkpoint-*")) and not (sweeps.folder / "my-own-output").exists()
    assert "token *** ***" in (sweeps.adapter(winner).parent / "program.log").read_text()
    kept = (path for path in sweeps.store.root.rglob("*") if path.is_file() and path.name != "training_args.bin")
    assert not [path for path in kept if b"hidden-" in path.read_bytes()]


def test_a_trainers_faults_are_named_and_none_is_complete(sweeps, trainer):
    nan, left = sweeps.run(trainer | GRID | {"space.args.fault": ["nan", "exit"], "search.pruner": "none"})
    assert (nan.failure.mode, nan.failure.step) == (
        "nonfinite",
        4,
    ) and "`learning_rate`, now 0.01" in nan.failure.remedy
    assert "status 0 at step 3 of 8" in left.failure.evidence


def test_an_argument_that_the_program_ignores_stops_the_sweep(sweeps, trainer):
    with pytest.raises(InputError, match=r"args\.unused has no effect"):
        sweeps.run(trainer | GRID | {"space.args.unused": [1, 2, 3]})
    assert len(read_trials(sweeps.store, "sweep")) == 2


def test_two_ranks_pause_together_and_a_stuck_one_is_a_timeout(sweeps, trainer, monkeypatch):
    monkeypatch.setattr("orchestrator.runners.command.run.CommandRun._is_worth_pausing", lambda *_: True)
    marker = uuid.uuid4().hex
    settings = trainer | GRID | {"command.run": [*TORCHRUN, *trainer["command.run"][1:]], "args.note": marker}
    settings |= {
        "execution.devices_per_trial": 2,
        "args.ddp_backend": "gloo",
        "command.env": {"GLOO_SOCKET_IFNAME": "lo"},
    }
    settings |= {"space.args.fault": ["none", "stuck"], "limits.stall_time": "8s", "args.max_steps": 5}
    done, stuck = sweeps.run(settings | {"command.check_effect": False})
    assert (done.state, stuck.failure.mode) == (
        "complete",
        "timeout",
    ) and "continuing from its checkpoint" in sweeps.output
    wait_for(lambda: not running(marker), seconds=10)


@needs_programs
def test_transformers_4_is_watched_and_its_own_sitecustomize_still_runs(sweeps, trainer):
    (sweeps.folder / "site").mkdir()
    # The installed `datasets` needs a newer huggingface_hub than transformers 4 has.
    own = "import sys; sys.modules['datasets'] = None; print('the own one ran')"
    (sweeps.folder / "site" / "sitecustomize.py").write_text(own)
    env = {"PYTHONPATH": f"{TRANSFORMERS_4}:{sweeps.folder / 'site'}"}
    (trial,) = sweeps.run(trainer | {"command.env": env})
    assert trial.state == "complete" and trial.versions["transformers"].startswith("4.57")
    assert len(sweeps.curve(trial, "grad_norm")) == 8
    assert "the own one ran" in (sweeps.adapter(trial).parent / "program.log").read_text()


def test_trls_adapter_is_evaluated_and_exported_as_ours_are(sweeps, command, tiny, data):
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    Path("rows").mkdir()
    for split, part in (("train", rows[:32]), ("test", rows[32:])):
        write_jsonl(Path("rows", f"{split}.jsonl"), part)
    Path("sft.yaml").write_text(
        f"model_name_or_path: {tiny}\ndataset_name: rows\nuse_peft: true\nlora_r: 4\n"
        "learning_rate: 1.0e-2\nmax_steps: 4\n"
        "output_dir: mine\nuse_cpu: true\nbf16: false\nreport_to: none\n"
    )
    command("init", "--command", "trl sft --config sft.yaml", "--out", "sweep.yaml", "--model", tiny, "--data", data)
    (trial,) = finesweep.run("sweep.yaml", overrides={"search.trials": 1})
    assert trial["params"] == {"args.learning_rate": 0.01, "args.lora_r": 4} and not Path("mine").exists()
    assert trial["metrics"].keys() >= {"eval_loss", "eval_mean_token_accuracy", "train_loss"}
    loss = finesweep.evaluate("sweep", "rows/test.jsonl")["metrics"]["eval_loss"]
    assert loss["adapter"] < loss["base"]
    short = {"generation.max_new_tokens": 2}
    assert finesweep.predict("sweep", "rows/test.jsonl", "out.csv", overrides=short)["rows"] == 8
    assert "Reloaded with peft" in command("export", "sweep", "--out", "out", "--merged")
    assert "Another program trained it" in Path("out/README.md").read_text()
