"""Measuring and predicting memory, and choosing execution plans."""
