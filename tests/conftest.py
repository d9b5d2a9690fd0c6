import os
import signal

import pytest
from hypothesis import settings

from orchestrator.base.hosting import own_this_process
from tests.support import write_data

own_this_process()

pytest_plugins = ["tests.one_process", "tests.plugins", "tests.sweeps"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from threads, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# A background job ignores SIGINT, and so would the processes that tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a two-layer random Llama whose tokens are bytes."""
    from engine.model.tiny import save_random_model

    return save_random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data") / "pairs.jsonl")


@pytest.fixture(scope="session")
def basics(tiny, data):
    """The dotted keys of a spec whose trials take a fraction of a second."""
    return {
        "model.name": str(tiny),
        "data.train": str(data),
        "data.eval": 0.2,
        "optimizer.lr": 0.01,
        "train.steps": 4,
        "train.batch_size": 4,
    }


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "warm_pool" in item.fixturenames or item.path.parent.name == "e2e":
            item.add_marker(pytest.mark.e2e)
