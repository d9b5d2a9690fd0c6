"""Scoring a model on examples, and generating its answers."""
