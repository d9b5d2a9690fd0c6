"""Scoring an adapter and its base model on a file."""
