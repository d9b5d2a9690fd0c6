"""MLflow's model registry."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.store.records import Trial
from orchestrator.tracking.connection import Tracking, import_mlflow
from orchestrator.tracking.sharing import shared_export


def _write_flavour(
    folder: Path, loader: Path, requirements: list[str], max_new_tokens: int, columns: Sequence[str]
) -> None:
    """Write the files that make a folder an MLflow model."""
    os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")  # it would take the working folder's project along
    mlflow = import_mlflow()
    types = mlflow.types
    # Unity Catalog takes no model without inputs. Elsewhere they are left open, so that chats and bare texts serve too.
    in_unity_catalog = os.environ.get("MLFLOW_REGISTRY_URI", "").startswith("databricks-uc")
    signature = mlflow.models.ModelSignature(
        inputs=types.Schema([types.ColSpec("string", name) for name in columns]) if in_unity_catalog else None,
        outputs=types.Schema([types.ColSpec("string")]),
        params=types.ParamSchema([types.ParamSpec("max_new_tokens", "long", max_new_tokens)]),
    )
    mlflow.pyfunc.save_model(
        folder, loader_module=loader.stem, code_paths=[str(loader)], signature=signature, pip_requirements=requirements
    )


def register_version(
    tracking: Tracking,
    name: str,
    trial: Trial,
    *,
    folder: Path,
    files: Sequence[Path],
    loader_source: str,
    requirements: list[str],
    max_new_tokens: int,
    columns: Sequence[str],
) -> str:
    """Register these files of a folder, and return the new version. It has its own copy, which `clean` leaves alone."""
    key = uuid.uuid4().hex[:8]
    artifact = f"exports/{key}"
    with tracking.errors(), TemporaryDirectory() as scratch:
        client = tracking.client
        if tracking.address:
            with shared_export(trial, folder, files) as copy:
                client.log_artifacts(trial.run_id, str(copy), artifact)
        else:
            for file in files:
                client.log_artifact(trial.run_id, str(folder / file), (artifact / file.parent).as_posix())
        loader = Path(scratch, f"finesweep_model_{key}.py")  # its own name, since one process may load several versions
        loader.write_text(loader_source, encoding="utf-8")
        _write_flavour(Path(scratch, "flavour"), loader, requirements, max_new_tokens, columns)
        client.log_artifacts(trial.run_id, str(Path(scratch, "flavour")), artifact)
        try:
            client.create_registered_model(name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        tags = {"trial.number": str(trial.number), "config.digest": trial.config_digest}
        source = f"runs:/{trial.run_id}/{artifact}"
        return str(client.create_model_version(name, source, trial.run_id, tags).version)
