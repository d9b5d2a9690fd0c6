"""Handing over a trial's adapter."""
