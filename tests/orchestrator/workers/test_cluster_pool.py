"""Connecting to a cluster, and holding its workers. No test here waits for an engine to be ready."""

import os
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import dask
import pytest
from distributed import LocalCluster, Security

from engine.errors import InputError
from engine.facts import Device
from orchestrator.workers.dask import files, scheduler
from orchestrator.workers.dask.host import engine_environment
from orchestrator.workers.dask.pool import ClusterPool
from orchestrator.workers.interface import WorkerLostError
from tests.orchestrator.clusters import Cluster, has_ended
from tests.support import ROOT, wait_for

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.e2e]

HOLDER = """
import sys, time
from orchestrator.workers.dask.pool import ClusterPool
ClusterPool(sys.argv[1]).first().launch()
time.sleep(600)
"""


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Without workers."""
    yield shared_cluster
    shared_cluster.end(shared_cluster.processes.keys() - {"scheduler"})


@pytest.mark.parametrize(
    "given", ["", "node", "tcp://", "node:port", "node:99999", "http://node:80", "tcp://[::1:80", "u:secret@node:80"]
)
def test_a_malformed_address_is_refused(given):
    with pytest.raises(InputError, match="tls://HOST:PORT") as raised:
        scheduler.full_address(given)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("given", "exposed"),
    [
        ("127.0.0.1:8786", False),
        ("tcp://localhost:8786", False),
        ("tcp://[::1]:8786/", False),
        ("tls://node.example:8786", False),
        ("node.example:8786", True),
        ("tcp://192.0.2.1:8786", True),
        ("tcp://127.0.0.1.example:8786", True),
    ],
)
def test_plain_tcp_is_exposed_anywhere_but_on_loopback(given, exposed):
    assert scheduler.is_exposed(scheduler.full_address(given)) == exposed


def test_an_unreachable_scheduler_is_bad_input(monkeypatch):
    monkeypatch.setattr(scheduler, "_CONNECT_SECONDS", 1)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=f"cannot connect to tcp://{address}"):
            ClusterPool(address)
        with pytest.raises(InputError, match=r"TLS needs distributed\.comm\.tls\.ca-file"):
            ClusterPool(f"tls://{address}")
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(InputError, match=r"finesweep\[cluster\]"):
            ClusterPool(address)


def test_the_engine_does_not_inherit_a_nannys_settings():
    nanny = {name: str(value) for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items()}
    assert engine_environment(nanny, True, 8) == {"OMP_NUM_THREADS": "8"}
    assert engine_environment(nanny | {"OMP_NUM_THREADS": "3"}, True, 8) == {"OMP_NUM_THREADS": "3"}
    assert engine_environment(nanny, False, 8) == nanny


def test_a_worker_without_this_finesweep_is_named(cluster, tmp_path):
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "finesweep" not in entry.name:
            (tmp_path / entry.name).symlink_to(entry)
    cluster.add("bare", python=["-S"], environment={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(InputError, match="bare does not have finesweep"), ClusterPool(cluster.address) as pool:
        pool.first()

    (tmp_path / "finesweep-0.0.1.dist-info").mkdir()
    (tmp_path / "finesweep-0.0.1.dist-info" / "METADATA").write_text("Name: finesweep\nVersion: 0.0.1\n")
    cluster.add("good")
    notes = []
    with ClusterPool(cluster.address, notes.append) as pool:
        assert wait_for(lambda: [worker.name for worker in pool.workers()]) == ["good"]
        wait_for(lambda: pool.workers() and any("bare has finesweep 0.0.1" in note for note in notes))


def test_a_worker_whose_engine_cannot_start_is_set_aside(cluster, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart is missing')")
    cluster.add("broken", environment={"PYTHONPATH": str(tmp_path)})
    with ClusterPool(cluster.address) as pool:
        with pytest.raises(WorkerLostError):
            pool.first().ready()
        with pytest.raises(InputError, match=r"broken did not start.*libcudart"):
            pool.workers()


def test_two_workers_on_one_gpu_get_a_notice(cluster):
    cluster.add("one")
    cluster.add("two")
    notes, card = [], Device(backend="cuda", name="L4", memory=1, host_memory=1, host="node", uuid="a1")
    with ClusterPool(cluster.address, notes.append) as pool:
        first, second = wait_for(lambda: len(pool.workers()) == 2 and pool.workers())
        for both, own in [
            ({}, {"uuid": "b2"}),
            ({}, {"host": "other"}),
            ({"backend": "cpu", "uuid": ""}, {}),
            ({}, {}),
        ]:
            assert not notes
            first.device, second.device = card.model_copy(update=both), card.model_copy(update=both | own)
            pool.workers()
    assert "the workers one and two share one L4 on node" in notes[0]


def test_a_killed_sweep_holds_its_worker_only_until_its_lease_runs_out(cluster):
    cluster.add("held", nanny=True, threads=2)
    environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__LOCKS__LEASE_TIMEOUT": "5s"}
    holder = subprocess.Popen([sys.executable, "-c", HOLDER, cluster.address], cwd=ROOT, env=environment)
    try:
        (engine,) = wait_for(lambda: cluster.engines("held"))
        (folder,) = cluster.leases("held")
        assert engine.environ()["OMP_NUM_THREADS"] == "2"
        notes = []
        with ClusterPool(cluster.address, notes.append) as pool:
            assert "another sweep holds the worker held" in wait_for(lambda: notes)[0]
            assert not pool.workers()
            engine.suspend()  # it need not use the processor meanwhile
            holder.kill()
            wait_for(pool.workers)
            assert has_ended(engine)
            assert not folder.exists()
        wait_for(lambda: not cluster.leases("held"), 20)  # sooner than a lease runs out
    finally:
        holder.kill()
        holder.wait()
    assert "call_lease" not in cluster.log("held")


def test_a_worker_that_dies_in_a_transfer_leaves_nothing_half_done(cluster, tmp_path, monkeypatch):
    cluster.add("doomed")
    source, destination = tmp_path / "new", tmp_path / "checkpoint.pt"
    source.write_bytes(bytes(files.CHUNK_BYTES + 1))
    destination.write_bytes(b"the last checkpoint")
    write = files.write_chunk
    with ClusterPool(cluster.address) as pool:
        worker = pool.first()
        there = worker.put(source)
        monkeypatch.setattr(files, "write_chunk", lambda *chunk: (write(*chunk), cluster.kill("doomed")))
        with pytest.raises(WorkerLostError, match="doomed left the cluster"):
            worker.fetch(there, destination)
        assert destination.read_bytes() == b"the last checkpoint"
        assert set(tmp_path.iterdir()) == {source, destination}
        assert worker.gone
        assert worker.receive(0).cause == "lost"
        for call in (worker.ready, lambda: worker.put(source)):
            with pytest.raises(WorkerLostError):
                call()
        assert not pool.workers()


def test_tls(tmp_path, monkeypatch):
    ours, theirs = tmp_path / "ours.pem", tmp_path / "theirs.pem"
    for path in (ours, theirs):
        made = Security.temporary()
        path.write_text(made.tls_client_cert + made.tls_client_key)
    for setting in ("CA_FILE", "SCHEDULER__CERT", "WORKER__CERT"):
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{setting}", str(ours))

    def settings(path):
        return dask.config.set({f"distributed.comm.tls.{key}": str(path) for key in ("ca-file", "client.cert")})

    with Cluster(tmp_path, "tls") as cluster:
        cluster.add("secure")
        assert cluster.address.startswith("tls://127.0.0.1")
        with settings(ours), ClusterPool(cluster.address) as pool:
            assert Path(pool.first().put(theirs)).read_text() == theirs.read_text()
        with settings(theirs), pytest.raises(InputError, match=r"certificate.*Check distributed\.comm\.tls"):
            ClusterPool(cluster.address)


def test_an_adaptive_cluster_grows_for_a_sweep_and_shrinks_only_after_it(tmp_path):
    settings = {"distributed.scheduler.idle-timeout": "3s", "temporary-directory": str(tmp_path)}
    options = {"n_workers": 0, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set(settings), LocalCluster(**options) as adaptive:
        adaptive.adapt(minimum=0, maximum=2, interval="200ms", wait_count=2)
        with ClusterPool(adaptive.scheduler_address) as pool:
            (worker,) = wait_for(pool.workers)
            time.sleep(8)
            assert pool.workers() == [worker]
        wait_for(lambda: not adaptive.scheduler.workers)
