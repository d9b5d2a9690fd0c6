"""The worker process: its entry point, its line to the orchestrator, and its jobs."""
