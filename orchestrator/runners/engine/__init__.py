"""Trials that our own engine trains."""
