"""Judging an adapter on a file: scores beside the base model's, how sure they are, and the worst answers."""
