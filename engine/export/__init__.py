"""Turning a trained adapter into a folder that other programs load."""
