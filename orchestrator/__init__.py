"""Decides and records. Never imports torch."""

import engine  # noqa: F401  (turns the libraries' telemetry off)
