"""Measurements. Run each from the repository's root, as `python -m benchmarks.NAME`."""

import engine  # noqa: F401  (turns the libraries' telemetry off)
