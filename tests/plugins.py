"""Installing the plug-in of `mlflow_plugin.py` for one test, through real entry points."""

import pytest

from orchestrator.tracking.connection import import_mlflow
from tests.servers import TOKEN

ARN = "arn:aws:sagemaker:nowhere-1:000000000000:mlflow-tracking-server"
ENTRY_POINTS = """
[mlflow.tracking_store]
arn = tests.mlflow_plugin:tracking_store
azureml = tests.mlflow_plugin:tracking_store
broken = tests.no_such_module:tracking_store

[mlflow.model_registry_store]
arn = tests.mlflow_plugin:registry_store

[mlflow.artifact_repository]
mlflow-artifacts = tests.mlflow_plugin:Artifacts
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    mlflow = import_mlflow()
    # MLflow reads entry points once, so this process has it read them again, into registries that are put back.
    registries = [
        mlflow.tracking._tracking_service.utils._tracking_store_registry,
        mlflow.tracking._model_registry.utils._get_store_registry(),
        mlflow.store.artifact.artifact_repository_registry._artifact_repository_registry,
    ]
    folder = tmp_path / "site" / "managed_mlflow-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: managed-mlflow\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setenv("MANAGED_TOKEN", TOKEN)
    for registry in registries:
        monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    with pytest.warns(UserWarning, match="broken"):
        for registry in registries:
            registry.register_entrypoints()
    return folder
