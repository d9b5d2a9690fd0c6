"""The worker process: its entry point, and the jobs that neither train nor score."""
