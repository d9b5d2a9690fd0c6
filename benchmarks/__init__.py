"""Measurements. Run each from the repository's root, as `python -m benchmarks.NAME`."""

from orchestrator.base.hosting import own_this_process

own_this_process()
