"""Trials that the user's own program trains."""
