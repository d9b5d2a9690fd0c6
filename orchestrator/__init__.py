"""Decides and records. It never imports torch. Users reach it through `finesweep`."""
