"""What a worker process has while it runs: its device, its channel, and what it keeps warm."""
