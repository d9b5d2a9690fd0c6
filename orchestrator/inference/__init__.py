"""Using a trial's adapter: `evaluate`, `generate`, `predict` and `final`."""
