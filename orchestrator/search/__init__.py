"""The sweep loop, sampling, pruning and resuming."""
