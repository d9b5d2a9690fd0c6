"""Each call of finesweep has a process of its own. Tests share one, and so have to clear what MLflow remembers."""

import pytest

from orchestrator.tracking.connection import Tracking, import_mlflow


@pytest.fixture(scope="session", autouse=True)
def forgetful_mlflow():
    connect = Tracking.client.func

    def connect_afresh(tracking):
        # MLflow remembers where each run's files are by its id alone, which a copy of a store shares.
        import_mlflow().tracking._tracking_service.utils._artifact_repos_cache.clear()
        client = connect(tracking)
        if not tracking.address:  # it also keeps connections to a file that a test may have replaced
            client._tracking_client.store.engine.dispose()
        return client

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tracking.client, "func", connect_afresh)
        yield
