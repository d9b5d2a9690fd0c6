"""Handing over a sweep's results."""
