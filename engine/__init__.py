"""Runs trials. Never imports the orchestrator, Optuna or MLflow."""

QUIET = {
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "USE_HUB_KERNELS": "NO",
}
"""The environment that turns the libraries' telemetry and stray requests off. Every process of ours starts with it."""

AS_INHERITED = "FINESWEEP_AS_INHERITED"
"""In a worker's environment: as JSON, what the user had in each variable that was changed for the engine."""
