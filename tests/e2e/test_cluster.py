"""Whole sweeps on a real Dask scheduler."""

import subprocess
from types import SimpleNamespace

import pytest

import finesweep
from orchestrator.store.store import Store
from orchestrator.store.trial_files import TrialFiles
from tests.orchestrator.clusters import Cluster, has_ended
from tests.support import COMMAND, wait_for, write_spec

pytestmark = pytest.mark.xdist_group("cluster")

TRIALS, STEPS = 3, 40


@pytest.fixture(scope="module")
def spec(basics, tmp_path_factory):
    settings = {key: value for key, value in basics.items() if key != "optimizer.lr"} | {
        "train.steps": STEPS,
        "train.batch_size": 2,
        "train.eval_every": 4,  # each waits for a verdict, so a trial outlasts our look at its folder
        "data.max_eval_examples": 2,
        "space.optimizer.lr": [0.001, 0.003, 0.01],
        "search.sampler": "grid",
        "search.pruner": "none",
    }
    return write_spec(tmp_path_factory.mktemp("spec") / "sweep.yaml", settings)


def trial_files(store, number):
    return TrialFiles(Store(store).trial("sweep", number))


def results(store):
    """Each trial's settings, training curve and adapter."""
    return [
        (
            trial["params"],
            trial["metrics"]["eval_loss"],
            [
                (e.step, e.metrics["train_loss"])
                for e, _ in trial_files(store, n).journal.events()
                if "train_loss" in e.metrics
            ],
            (trial_files(store, n).adapter / "adapter_model.safetensors").read_bytes(),
        )
        for n, trial in enumerate(finesweep.trials("sweep", store))
    ]


class Run:
    """The command, in the background."""

    def __init__(self, spec, cluster, *options):
        self.store, self._output = cluster.folder / "store", cluster.folder / "output.txt"
        with self._output.open("w") as output:
            command = [*COMMAND, "run", spec, "--store", self.store, "--cluster", cluster.address, *options]
            self.process = cluster.processes["run"] = subprocess.Popen(command, stdout=output, stderr=output)

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None, 300)
        assert condition(), self.output

    def finish(self, status):
        assert self.process.wait(300) == status, self.output
        assert "Traceback" not in self.output
        assert "distributed" not in self.output


def begin_on_a_small_worker(spec, cluster, *options, **other):
    """It is too small for any trial, and it takes the first while the other worker is still starting."""
    cluster.add("small", "--resources", "finesweep-memory-gib=0.05")
    run = Run(spec, cluster, *options)
    run.wait_for(lambda: cluster.engines("small"))
    (small,) = cluster.engines("small")
    small.suspend()
    cluster.add("other", **other)
    run.wait_for(lambda: cluster.leases("other"))
    small.resume()
    return run


@pytest.fixture(scope="module")
def mixed(spec, tmp_path_factory):
    """A sweep that nothing disturbs, on a worker that is too small for any trial and one that is not."""
    with Cluster(tmp_path_factory.mktemp("mixed")) as cluster:
        run = begin_on_a_small_worker(spec, cluster)
        run.finish(0)
        names = ("small", "other")
        left = [thing for name in names for thing in cluster.engines(name) + cluster.leases(name)]
        return SimpleNamespace(store=run.store, output=run.output, left=left)


def test_a_trial_that_one_device_cannot_run_goes_to_another(mixed):
    assert "oom_host on small; offering it to another device" in mixed.output
    trials = finesweep.trials("sweep", mixed.store)
    assert [(trial["state"], trial["failure"]) for trial in trials] == [("complete", None)] * TRIALS


def test_logs_come_back_and_nothing_stays_on_the_workers(mixed):
    for number in range(TRIALS):
        assert (trial_files(mixed.store, number).artifacts / "log.txt").read_text().count("'grad_norm'") == STEPS
    assert not mixed.left


def test_workers_and_the_scheduler_may_die_and_no_result_changes(spec, mixed, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add("first")
        run = Run(spec, cluster, "--set", "execution.save_every=0.02")
        run.wait_for(trial_files(run.store, 0).checkpoint.exists)
        (first,) = cluster.engines("first")
        first.suspend()  # holds trial 0 in its middle, however long the next worker takes

        cluster.add("late")
        run.wait_for(trial_files(run.store, 1).checkpoint.exists)
        (late,) = cluster.engines("late")
        late.suspend()
        cluster.kill("first")
        first.resume()
        wait_for(lambda: has_ended(first))
        run.wait_for(lambda: "Trial 0 interrupted" in run.output)
        assert "Trial 0: the worker first left the cluster; it will go on" in run.output
        late.resume()

        run.wait_for(trial_files(run.store, 2).checkpoint.exists)
        late.suspend()
        cluster.kill("scheduler")
        run.finish(1)
        assert "Trial 0: continuing from its checkpoint" in run.output
        assert "has stopped answering. Nothing that finished is lost" in run.output
    states = [trial["state"] for trial in finesweep.trials("sweep", run.store)]
    assert states == ["complete", "complete", "interrupted"]
    finesweep.run(spec, run.store, devices=["cpu"])
    assert results(run.store) == results(mixed.store)


def test_an_offer_that_nobody_is_left_to_take_fails_once(spec, tmp_path):
    # The other worker's engine never gets ready, so it may always turn out to be large enough.
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "torch.py").write_text("import time; time.sleep(600)")
    with Cluster(tmp_path) as cluster:
        slow = {"PYTHONPATH": str(tmp_path / "slow")}
        run = begin_on_a_small_worker(spec, cluster, "--set", "search.trials=1", environment=slow)
        run.wait_for(lambda: "offering it to another device" in run.output)
        cluster.kill("other")
        run.finish(1)
    (trial,) = finesweep.trials("sweep", run.store)
    assert trial["failure"]["mode"] == "oom_host"
    assert "51.2 MiB" in trial["failure"]["evidence"]
    assert (trial_files(run.store, 0).artifacts / "log.txt").read_text().count("Failed in") == 1
