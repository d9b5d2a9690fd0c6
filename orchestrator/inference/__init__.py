"""Using a trial's adapter: `evaluate`, `compare`, `generate`, `predict` and `final`."""
