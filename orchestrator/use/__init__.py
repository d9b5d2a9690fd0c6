"""What is done with a finished sweep's winner: `evaluate`, `predict` and `final`."""
