"""An MLflow plug-in for a made-up managed service, whose addresses end in the port of a server on 127.0.0.1."""

import os
import re
from functools import partial

import mlflow
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
from mlflow.store.model_registry.rest_store import RestStore as RegistryStore
from mlflow.store.tracking.rest_store import RestStore
from mlflow.utils.rest_utils import MlflowHostCreds


def _server(uri):
    port = re.search(r"/(\d+)$", uri)
    if not port:
        raise ValueError("the address names no workspace")
    return f"http://127.0.0.1:{port[1]}"


def _credentials(uri):
    # SageMaker's plug-in signs for the global address too, and not for the client's.
    if mlflow.get_tracking_uri() != uri:
        raise ValueError("signed for another address")
    if "MANAGED_TOKEN" not in os.environ:
        raise ValueError("you are not signed in")
    return MlflowHostCreds(_server(uri), token=os.environ["MANAGED_TOKEN"])


def tracking_store(store_uri, artifact_uri):
    _server(store_uri)
    return RestStore(partial(_credentials, store_uri))


def registry_store(store_uri):
    return RegistryStore(partial(_credentials, store_uri))


class Artifacts(MlflowArtifactsRepository):
    def __init__(self, artifact_uri, tracking_uri=None, registry_uri=None):
        super().__init__(artifact_uri, _server(tracking_uri or mlflow.get_tracking_uri()), registry_uri)
