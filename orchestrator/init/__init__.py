"""Starter specs, from a data file or from another tool's config."""
