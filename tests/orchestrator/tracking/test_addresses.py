"""Which tracking addresses are taken, and how early the others are refused."""

import sys

import pytest

import finesweep
from engine.errors import InputError
from orchestrator.store.store import Store
from orchestrator.tracking.addresses import refuse_no_registry
from orchestrator.tracking.connection import Tracking
from tests.plugins import ARN
from tests.support import write_spec


def assert_refused_before_any_work(folder, uri, reason):
    settings = {"command.run": [sys.executable, "-c", "pass"], "tracking.uri": uri}
    for command in (finesweep.plan, finesweep.run):
        with pytest.raises(InputError, match=reason) as refusal:
            command(write_spec(folder / "spec.yaml", settings), folder / "mlruns")
        assert "sesame" not in str(refusal.value)
    assert not (folder / "mlruns").exists()


@pytest.mark.parametrize(
    ("uri", "reason"),
    [
        ("azureml://127.0.0.1/mlflow/v1.0/workspaces/1", "Install the package azureml-mlflow"),
        (f"{ARN}/1", "Install the package sagemaker-mlflow"),
        ("arn:aws-cn:sagemaker:nowhere-1:0:mlflow-app/1?token=sesame", "Install the package sagemaker-mlflow"),
        ("hosted://team:sesame@127.0.0.1/1", "Install the plug-in for hosted://"),
        ("htp://127.0.0.1:1", "such as http://HOST:5000"),
        ("127.0.0.1:1", "not a tracking address"),
        ("./runs", "not a tracking address"),
        ("file:///runs", "not a tracking address"),
        ("databricks-uc", "not a tracking address"),
        ("http://", "host or port"),
        ("http://127.0.0.1:port", "host or port"),
        ("mysql+nodriver://team:sesame@127.0.0.1:1/runs", "nodriver"),
    ],
)
def test_an_address_that_nothing_serves_is_refused_by_plan_and_run(uri, reason, tmp_path):
    assert_refused_before_any_work(tmp_path, uri, reason)


@pytest.mark.parametrize(
    ("uri", "reason"), [(f"{ARN}/", "names no workspace"), ("broken://127.0.0.1/1", "could not be imported")]
)
def test_so_is_one_that_its_plug_in_cannot_take(uri, reason, plugin, tmp_path):
    assert_refused_before_any_work(tmp_path, uri, reason)


@pytest.mark.parametrize(
    ("uri", "backend"),
    [
        ("databricks", "databricks"),
        ("databricks://profile", "databricks"),
        ("https://127.0.0.1/mlflow/", "server"),
        ("postgresql+psycopg2://127.0.0.1/runs", "database"),
        ("httpish://127.0.0.1", "plugin"),
        (f"{ARN}/1", "plugin"),
    ],
)
def test_every_address_but_the_stores_own_is_shared(uri, backend, tmp_path):
    tracking = Tracking(Store(tmp_path), uri)
    assert (tracking.backend, tracking.address) == (backend, uri.rstrip("/"))


def test_a_plug_in_need_not_have_a_model_registry(plugin):
    for uri in (f"{ARN}/1", "databricks-uc", "databricks-uc://profile", "http://127.0.0.1:1"):
        refuse_no_registry(uri)
    with pytest.raises(InputError, match="MLFLOW_REGISTRY_URI"):
        refuse_no_registry("azureml://127.0.0.1/1")
