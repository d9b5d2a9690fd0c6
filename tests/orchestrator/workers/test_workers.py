"""One contract for local and Dask workers."""

import os
import random
import signal
from pathlib import Path

import pytest

from engine import protocol
from engine.errors import InputError
from orchestrator.workers.dask.files import CHUNK_BYTES
from orchestrator.workers.dask.pool import ClusterPool
from orchestrator.workers.local import LocalWorker
from tests.orchestrator.clusters import Cluster, engines, has_ended
from tests.support import wait_for

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.e2e]


@pytest.fixture(scope="module", params=["local", "dask"])
def place(request, tmp_path_factory):
    """A worker, and the process that its engine runs under."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "local":
        worker = LocalWorker("cpu", folder / "scratch", folder / "cache")
        yield worker, os.getpid()
        worker.close()
        return
    with Cluster(folder) as cluster:
        cluster.add("only", nanny=True)
        with ClusterPool(cluster.address) as pool:
            yield pool.first(), cluster.processes["only"].pid


@pytest.fixture
def worker(place):
    return place[0]


def new_engine(place):
    """Not waited for, since a process can die at any moment, and getting ready takes seconds."""
    worker, parent = place
    worker.stop()
    others = engines(parent)
    worker.launch()
    (engine,) = wait_for(lambda: [process for process in engines(parent) if process not in others])
    return engine


def content(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_a_folder_crosses_in_both_directions(worker, tmp_path):
    folder = tmp_path / "模型 one"
    (folder / "inner").mkdir(parents=True)
    (folder / "empty").touch()
    (folder / "inner" / "large").write_bytes(random.Random(0).randbytes(2 * CHUNK_BYTES + 5))
    sent = content(folder)
    there = worker.put(folder)
    assert content(Path(there)) == sent
    worker.fetch(there, tmp_path / "back")
    assert content(tmp_path / "back") == sent
    assert not Path(there).exists()


def test_a_file_that_changes_under_its_path_is_sent_again(worker, tmp_path):
    checkpoint, back = tmp_path / "checkpoint.pt", tmp_path / "back.pt"
    checkpoint.write_bytes(b"step 1")
    first = Path(worker.put(checkpoint))
    written = first.stat().st_mtime_ns
    assert (Path(worker.put(checkpoint)), first.stat().st_mtime_ns) == (first, written)
    checkpoint.write_bytes(b"step 2")
    back.write_bytes(b"an older checkpoint")
    worker.fetch(worker.put(checkpoint), back)
    assert back.read_bytes() == b"step 2"


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "lost"), (signal.SIGSEGV, "signal")])
def test_a_dead_engine_is_reported_and_the_worker_stays(place, worker, number, cause):
    new_engine(place).send_signal(number)
    failed = wait_for(lambda: worker.receive(0.1))
    assert (failed.cause, failed.finding.mode) == (cause, "crash")
    assert number.name in failed.finding.evidence
    assert not worker.gone


def test_stopping_ends_the_engine(place, worker):
    engine = new_engine(place)
    worker.stop()
    assert has_ended(engine)


def test_jobs_and_the_log(place, worker, tmp_path, data):
    engine = new_engine(place)
    made = worker.ask(protocol.MakeTinyModel(), protocol.Made)
    worker.fetch(made.path, tmp_path / "model")
    assert (tmp_path / "model" / "model.safetensors").stat().st_size
    assert worker.device.backend == "cpu"

    file = worker.put_data(protocol.DataFile(path=str(data), digest="unread"))
    job = protocol.Inspect(
        model={"name": str(tmp_path / "absent")}, train=file, held_out=None, cutoffs=[8], eval_cutoff=8
    )
    with pytest.raises(InputError, match="no such folder"):
        worker.ask(job, protocol.Inspected)

    worker.take_log()
    engine.send_signal(signal.SIGSEGV)
    assert wait_for(lambda: worker.receive(0.1)).cause == "signal"
    assert "Fatal Python error: Segmentation fault" in worker.take_log()
    assert worker.take_log() == ""
