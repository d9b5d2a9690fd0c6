"""What a report's short labels mean, for a reader who has not seen the manual."""

from engine.failures.modes import Mode
from orchestrator.metrics.table import Direction
from orchestrator.results.significance import Standing

BETTER: dict[Direction, str] = {"maximize": "higher is better", "minimize": "lower is better"}

STANDINGS: dict[Standing, str] = {
    "clear": "clearly behind",
    "tied": "too close to tell",
    "unconfirmed": "behind, unconfirmed",
}

MODES: dict[Mode, str] = {
    "oom_device": "the GPU had too little memory",
    "oom_host": "the machine had too little RAM",
    "nonfinite": "the loss or a weight became infinite or not a number",
    "loss_collapse": "the loss dropped to exactly zero, which real learning does not do",
    "divergence": "the loss rose instead of falling",
    "no_gradient": "training did not change the model",
    "dtype_mismatch": "numbers of different precisions were mixed",
    "device_mismatch": "parts of the work were on different devices",
    "unsupported": "the hardware or a library cannot run these settings",
    "bad_config": "a setting or an argument was refused",
    "bad_data": "the data could not be used as it is",
    "bad_model": "a file of the model is damaged or missing",
    "environment": "a library or a driver is missing or does not match",
    "timeout": "it ran out of time, or stopped making progress",
    "crash": "the process died",
    "disk_full": "the disk was full",
    "unknown": "it ended in an error that finesweep does not recognize",
}
